"""The one call that a Loop or a Scan becomes: its body in a `Repeat`, with the state and the outputs around it."""

from collections.abc import Sequence

from compiler.frontend.branches import condition_of, decided
from compiler.frontend.importer import Importer
from compiler.frontend.site import Site, Value
from compiler.frontend.state import Body, settle
from compiler.frontend.trips import Collector, Stacking, Trips
from compiler.ir.expr import TRUE, Buffer, Expr, below, index
from compiler.ir.sizes import Dim, Size
from compiler.ir.tensor import Unbounded, compute, copy, declare, inline, read_size, repeat
from compiler.limits import OPEN, TRIPS
from compiler.ops.common import scalar


def repeated(
    scope: Importer, site: Site, trips: Trips, initial: Sequence[Buffer], body: Body, stackings: Sequence[Stacking]
) -> list[Value]:
    """The last state, and then the stacked outputs."""
    if stackings and trips.counter.high == OPEN:
        raise Unbounded(len(initial))
    inner, carried, trip = settle(scope, site, initial, body, trips.counter.high)
    flags = [(scope, trips.going), (inner, trip.going)]
    watched = any(flag and not decided(condition_of(where.graph, flag)) for where, flag in flags)
    if trips.count is None and trips.counter.high == OPEN and not watched:
        raise TRIPS.exceeded(f"{site} has a trip count that is too high or none, and its condition always holds")
    going = [trip.going] if watched and trip.going else []
    once = inner.definition(carried, [*going, *trip.state, *trip.slices[: len(stackings)]], site.names[0])
    captured = once.params[len(carried) :]
    operands = list(dict.fromkeys(x for x in (trips.count, trips.going, *initial, *captured) if isinstance(x, Buffer)))
    growing = [dim for x, y in zip(carried, initial) for dim in _differing(x, y)]
    unsteady = {trips.counter, *growing, *once.data_dims}
    ends_early = watched or trips.count != trips.most
    stacks = [
        Collector(f"{site.names[0]}#output{n}", part.type, stacking, trips, unsteady)
        for n, (part, stacking) in enumerate(zip(trip.slices, stackings))
    ]

    def define(*given: Buffer) -> list[Buffer]:
        own = dict(zip(operands, given))
        state = [_resized(own[x], like.shape, _differing(like, x)) for x, like in zip(initial, carried)]
        flag = [compute([], lambda _: scalar(own[trips.going]) if trips.going else TRUE)] if watched else []
        for stack in stacks:
            stack.start()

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
    results = scope.define(site, define, operands)
    return [*results[: len(initial)], *map(Collector.value, stacks, results[len(initial) :])]


def _below_count(trips: Trips, own: dict[Buffer, Buffer]) -> Expr:
    if isinstance(trips.count, Buffer):
        return index(trips.counter) < scalar(own[trips.count])
    return TRUE if trips.count is None else below(trips.counter, trips.count)


def _differing(x: Buffer, y: Buffer) -> list[Dim]:
    return [dim for dim, size in zip(x.shape, y.shape) if isinstance(dim, Dim) and dim != size]


def _resized(x: Buffer, shape: Sequence[Size], dims: Sequence[Dim]) -> Buffer:
    """A copy in another shape, whose dimensions `dims` learn the operand's sizes."""
    for dim in dims:
        read_size(index(x.shape[shape.index(dim)]), dim)
    return copy(x, into=declare(x.dtype, shape))


def _handed_on(following: Sequence[Buffer], state: Sequence[Buffer], growing: Sequence[Dim]) -> list[Buffer]:
    """The next state's sizes are formulas over this one's, so it moves to sizes of its own before these change."""
    spare: dict[Size, Dim] = {dim: Dim(f"{dim.name}'", *dim.bounds, dim.typical) for dim in growing}

    def moved(new: Buffer, old: Buffer) -> Buffer:
        dims = [spare[size] for size in old.shape if size in spare]
        return _resized(new, [spare.get(size, size) for size in old.shape], dims) if dims else new

    results = list(map(moved, following, state))
    for dim in growing:
        read_size(index(spare[dim]), dim)
    return results
