"""The one call that a Loop or a Scan becomes: its body in a `Repeat`, with the state and the outputs around it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.frontend.branches import condition_of, decided
from compiler.frontend.importer import Importer
from compiler.frontend.known import OPEN
from compiler.frontend.site import Site
from compiler.frontend.state import Body, settle
from compiler.ir import sizes
from compiler.ir.expr import TRUE, Buffer, Expr, below, index, same
from compiler.ir.sizes import Dim, Size, largest
from compiler.ir.tensor import Unbounded, compute, copy, declare, inline, learn, repeat, require, trace
from compiler.ops.common import axis_of, scalar
from compiler.ops.registry import call_of
from compiler.ops.stepping import store_slice, trip_number, zeros


@dataclass(frozen=True)
class Trips:
    """How long a loop goes on: while its counter is below `count`, which may be data, and its condition holds."""

    counter: Dim
    count: Size | Buffer | None
    going: Buffer | None

    @classmethod
    def of(
        cls, label: str, count: Size | Buffer | None, going: Buffer | None = None, bound: int | None = None
    ) -> "Trips":
        size = OPEN if count is None or isinstance(count, Buffer) else count
        high = min(largest(size), OPEN if bound is None else bound, OPEN)
        typical = 1 if high == OPEN else min(sizes.typical(size), high)
        return cls(Dim(f"{label}#trips", 0, high, typical), count, going)

    @property
    def most(self) -> Size:
        high = self.counter.high
        return high if self.count is None or isinstance(self.count, Buffer) else sizes.least(self.count, high)

    @property
    def number(self) -> Size:
        return trip_number(self.counter, self.most)


@dataclass(frozen=True)
class Stacking:
    """Along which axis of an output the slices go, and whether from its end."""

    axis: int = 0
    backwards: bool = False


def repeated(
    scope: Importer, site: Site, trips: Trips, initial: Sequence[Buffer], body: Body, stackings: Sequence[Stacking]
) -> tuple[Buffer, ...]:
    """The last state, and then the stacked outputs."""
    if stackings and trips.counter.high == OPEN:
        raise Unbounded(len(initial))
    inner, carried, trip = settle(scope, site, initial, body, trips.counter.high)
    flags = [(scope, trips.going), (inner, trip.going)]
    watched = any(flag and not decided(condition_of(where.graph, flag)) for where, flag in flags)
    going = [trip.going] if watched and trip.going else []
    once = inner.definition(carried, [*going, *trip.state, *trip.slices[: len(stackings)]], site.names[0])
    captured = once.params[len(carried) :]
    operands = list(dict.fromkeys(x for x in (trips.count, trips.going, *initial, *captured) if isinstance(x, Buffer)))
    growing = [dim for x, y in zip(carried, initial) for dim in _differing(x, y)]
    unsteady = {trips.counter, *growing, *once.learns}
    ends_early = watched or trips.count != trips.most

    def define(*given: Buffer) -> list[Buffer]:
        own = dict(zip(operands, given))
        state = [_resized(own[x], like.shape, _differing(like, x)) for x, like in zip(initial, carried)]
        flag = [compute([], lambda _: scalar(own[trips.going]) if trips.going else TRUE)] if watched else []
        stacks = [
            _Stack(f"{site.names[0]}#output{n}", part, stacking, trips, unsteady)
            for n, (part, stacking) in enumerate(zip(trip.slices, stackings))
        ]

        def step() -> list[Buffer]:
            results = inline(once, [*state, *(own[x] for x in captured)])
            following, parts = results[len(flag) :][: len(state)], results[len(flag) + len(state) :]
            for stack, part in zip(stacks, parts):
                stack.store(part)
            return [*(compute([], lambda _: scalar(results[0])) for _ in flag), *_handed_on(following, state, growing)]

        condition = _below_count(trips, own) & (flag[0][()] if flag else TRUE)
        repeat(trips.counter, condition, flag + state, step)
        return [*state, *(stack.finished(trips.counter if ends_early else trips.most) for stack in stacks)]

    scope.graph.fates.update(inner.graph.fates)
    definition = trace(define, [x.type for x in operands])
    return scope.add(call_of(site.node.op_type, definition, operands, {}, site.names, site.origins), site)


def _below_count(trips: Trips, own: dict[Buffer, Buffer]) -> Expr:
    if isinstance(trips.count, Buffer):
        return index(trips.counter) < scalar(own[trips.count])
    return TRUE if trips.count is None else below(trips.counter, trips.count)


def _differing(x: Buffer, y: Buffer) -> list[Dim]:
    return [dim for dim, size in zip(x.shape, y.shape) if isinstance(dim, Dim) and dim != size]


def _resized(x: Buffer, shape: Sequence[Size], dims: Sequence[Dim]) -> Buffer:
    """A copy in another shape, whose dimensions `dims` learn the operand's sizes."""
    for dim in dims:
        learn(index(x.shape[shape.index(dim)]), dim)
    return copy(x, into=declare(x.dtype, shape))


def _handed_on(following: Sequence[Buffer], state: Sequence[Buffer], growing: Sequence[Dim]) -> list[Buffer]:
    """The next state's sizes are formulas over this one's, so it moves to sizes of its own before these change."""
    spare: dict[Size, Dim] = {dim: replace(dim, name=f"{dim.name}'") for dim in growing}

    def moved(new: Buffer, old: Buffer) -> Buffer:
        dims = [spare[size] for size in old.shape if size in spare]
        return _resized(new, [spare.get(size, size) for size in old.shape], dims) if dims else new

    results = list(map(moved, following, state))
    for dim in growing:
        learn(index(spare[dim]), dim)
    return results


class _Stack:
    """An output that gets one slice in each trip. A size that only the body knows must be the same in all of them."""

    def __init__(self, label: str, part: Buffer, stacking: Stacking, trips: Trips, unsteady: set[Dim]) -> None:
        self._axis, self._counter = axis_of(stacking.axis, part.rank + 1), trips.counter
        self._position = trips.most - 1 - trips.number if stacking.backwards else trips.number
        self._learnt = {
            axis: Dim(f"{label}[{axis}]", 0, largest(size), max(sizes.typical(size), 0))
            for axis, size in enumerate(part.shape)
            if not unsteady.isdisjoint(sizes.variables(size))
        }
        for dim in self._learnt.values():
            learn(index(0), dim)
        room = [largest(size) if axis in self._learnt else size for axis, size in enumerate(part.shape)]
        self._shape = [self._learnt.get(axis, size) for axis, size in enumerate(part.shape)]
        self._whole = zeros(part.dtype, self._with_trips(room, trips.most))

    def store(self, part: Buffer) -> None:
        store_slice(self._whole, self._axis, self._position, part)
        for axis, dim in self._learnt.items():
            require(same(self._counter, 0) | same(dim, part.shape[axis]), "a scan output changes its shape")
            learn(index(part.shape[axis]), dim)

    def finished(self, trips: Size) -> Buffer:
        shape = self._with_trips(self._shape, trips)
        return self._whole if shape == self._whole.shape else compute(shape, lambda i: self._whole[i])

    def _with_trips(self, shape: Sequence[Size], trips: Size) -> tuple[Size, ...]:
        return (*shape[: self._axis], trips, *shape[self._axis :])
