"""Infers types for a loop's state that hold before every trip, by iterating to a fixed point.

The body is imported for the types that the state starts with. A size that comes out different becomes a dimension of
its own, and the body is imported again, until each size that comes out lies in the range that went in. A size that
keeps growing never does. It is bounded by the spec, or else by the number of trips and the most that one can add. Where
neither limits it, it is open.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from compiler.frontend.importer import Importer
from compiler.frontend.site import Items, Site
from compiler.ir import sizes
from compiler.ir.expr import Buffer
from compiler.ir.sizes import Dim, OpenDim, Size, is_unbounded, largest
from compiler.ir.tensor import TYPICAL_DATA_SIZE, Unsupported
from compiler.ir.types import TensorType
from compiler.limits import OPEN

_ROUNDS = 4  # One tensor of the state needs this many. A change can take one more round to reach each other tensor.


class Irregular(Unsupported):
    """No one type holds for the state in every trip."""


@dataclass(frozen=True)
class Trip:
    """What a loop's body gives: the next state, its `outputs`, and whether to go on. An output is a slice of a stacked
    tensor, or the items to append to a sequence."""

    state: Sequence[Buffer]
    outputs: Sequence[Buffer | Items]
    condition: Buffer | None = None


Body = Callable[[Importer, Sequence[Buffer]], Trip]


def infer_state_types(
    scope: Importer, site: Site, initial: Sequence[Buffer], body: Body, counter: Dim
) -> tuple[Importer, list[Buffer], Trip]:
    """Returns the scope that the body was last imported in, the state that it took, and what it returned."""
    types, rounds = [x.type for x in initial], count(1)
    while True:
        inner = scope.with_own_builder()
        state = [Buffer(f"{site.names[0]}~state{n}", each.dtype, each.shape) for n, each in enumerate(types)]
        trip = body(inner, state)
        # A range that still widens after the usual rounds is not limited by the number of trips.
        most_trips = counter.high if next(rounds) <= _ROUNDS + len(initial) else OPEN
        tried = types
        types = [
            _widened(site.with_outputs([n]), *buffers, most_trips)
            for n, buffers in enumerate(zip(initial, state, trip.state))
        ]
        if types == tried:
            return inner, state, trip


def _widened(output: Site, first: Buffer, now: Buffer, following: Buffer, most_trips: int) -> TensorType:
    """A type for one tensor of the state that covers its value both `now` and in the `following` trip."""
    if (following.dtype, following.rank) != (now.dtype, now.rank):
        raise Irregular(f"its state must keep its type and rank, but goes from {now.type} to {following.type}")

    def widened(axis: int, start: Size, size: Size, after: Size) -> Size:
        if size == after:
            return size
        name = f"{output.names[0]}#state[{axis}]"
        if output.bound is not None:
            return Dim(name, 0, output.bound, output.bound)
        (low, high), (least, most) = sizes.bounds(size), sizes.bounds(after)
        if size == start:
            low, high = max(min(low, least), 0), max(high, most)
            is_limited = not (is_unbounded(start) or is_unbounded(after))
        else:
            assert isinstance(size, Dim)
            low = low if least >= low else 0
            if most <= high:
                is_limited = not isinstance(size, OpenDim)
            else:
                high = max(high, largest(start) + most_trips * largest(after - size))
                is_limited = high < OPEN // 64 and sizes.stride(after, size) in (None, 0, 1)
        if is_limited:
            return Dim(name, low, high, high)
        return OpenDim(name, low, OPEN - 1, min(max(sizes.typical(start), TYPICAL_DATA_SIZE, low), OPEN - 1))

    return TensorType(now.dtype, tuple(map(widened, range(now.rank), first.shape, now.shape, following.shape)))
