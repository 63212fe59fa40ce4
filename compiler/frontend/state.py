"""Infers types for a loop's state that hold before every trip, by iterating to a fixed point.

The body is imported for the types that the state starts with. A size that comes out different becomes a dimension of
its own, and the body is imported again, until each size that comes out lies in the range that went in. A size that
keeps growing never does. It is bounded by the spec, or else by the number of trips and the most that one can add.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.frontend.importer import Importer
from compiler.frontend.site import Site
from compiler.ir import sizes
from compiler.ir.expr import Buffer
from compiler.ir.sizes import Dim, Size, largest
from compiler.ir.tensor import Unbounded, Unsupported
from compiler.ir.types import TensorType
from compiler.limits import OPEN

_ROUNDS = 4  # One tensor of the state needs this many. A change can take one more round to reach each other tensor.


class Irregular(Unsupported):
    """No one type holds for the state in every trip."""


@dataclass(frozen=True)
class Trip:
    """What a loop's body gives: the next state, a slice of each stacked output, and whether to go on."""

    state: Sequence[Buffer]
    slices: Sequence[Buffer]
    condition: Buffer | None = None


Body = Callable[[Importer, Sequence[Buffer]], Trip]


def infer_state_types(
    scope: Importer, site: Site, initial: Sequence[Buffer], body: Body, most_trips: int
) -> tuple[Importer, list[Buffer], Trip]:
    """Returns the scope that the body was last imported in, the state that it took, and what it returned."""
    types = [x.type for x in initial]
    for _ in range(_ROUNDS + len(initial)):
        inner = scope.with_own_builder()
        state = [Buffer(f"{site.names[0]}~state{n}", each.dtype, each.shape) for n, each in enumerate(types)]
        trip = body(inner, state)
        tried = types
        types = [_widened(site, n, *buffers, most_trips) for n, buffers in enumerate(zip(initial, state, trip.state))]
        if types == tried:
            return inner, state, trip
    raise Unbounded(next(n for n, (wide, narrow) in enumerate(zip(types, tried)) if wide != narrow))


def _widened(site: Site, position: int, first: Buffer, now: Buffer, following: Buffer, most_trips: int) -> TensorType:
    """A type for the state's tensor at `position` that covers its value both `now` and in the `following` trip."""
    if (following.dtype, following.rank) != (now.dtype, now.rank):
        raise Irregular(f"its state must keep its type and rank, but goes from {now.type} to {following.type}")
    bound = site.bounds[position] if position < len(site.bounds) else None

    def widened(axis: int, start: Size, size: Size, after: Size) -> Size:
        if size == after:
            return size
        (low, high), (least, most) = sizes.bounds(size), sizes.bounds(after)
        if bound is not None:
            low, high = 0, bound
        elif size == start:
            low, high = max(min(low, least), 0), max(high, most)
        else:
            assert isinstance(size, Dim)
            low = low if least >= low else 0
            high = high if most <= high else max(high, largest(start) + most_trips * largest(after - size))
            if high >= OPEN // 64 or sizes.stride(after, size) not in (None, 0, 1):
                raise Unbounded(position)
        return Dim(f"{site.names[0]}#state{position}[{axis}]", low, high, high)

    return TensorType(now.dtype, tuple(map(widened, range(now.rank), first.shape, now.shape, following.shape)))
