"""The one call that a Loop or a Scan becomes: its body in a `Repeat`, with the state and the outputs around it."""

from collections.abc import Sequence

from compiler.frontend.branches import condition_of, known_truth
from compiler.frontend.importer import Importer
from compiler.frontend.site import Site, Value
from compiler.frontend.state import Body, infer_state_types
from compiler.frontend.trips import Collector, Stacking, Trips
from compiler.ir.expr import TRUE, Buffer, Expr, below, index
from compiler.ir.sizes import Dim, Size
from compiler.ir.tensor import Unbounded, compute, copy, declare, inline, read_size, repeat
from compiler.limits import OPEN, TRIPS
from compiler.ops.common import scalar


def add_loop(
    scope: Importer, site: Site, trips: Trips, initial: Sequence[Buffer], body: Body, stackings: Sequence[Stacking]
) -> list[Value]:
    """Adds the loop's call, and returns its final state followed by its stacked outputs."""
    if stackings and trips.counter.high == OPEN:
        raise Unbounded(len(initial))
    inner, carried, trip = infer_state_types(scope, site, initial, body, trips.counter.high)
    flags = [(scope, trips.condition), (inner, trip.condition)]
    tests_condition = any(flag and not known_truth(condition_of(where.graph, flag)) for where, flag in flags)
    if trips.count is None and trips.counter.high == OPEN and not tests_condition:
        raise TRIPS.exceeded(f"{site} has a trip count that is too high or none, and its condition always holds")
    next_flag = [trip.condition] if tests_condition and trip.condition else []
    one_trip = inner.definition(carried, [*next_flag, *trip.state, *trip.slices[: len(stackings)]], site.names[0])
    captured = one_trip.params[len(carried) :]
    controls = [x for x in (trips.count, trips.condition) if isinstance(x, Buffer)]
    operands = list(dict.fromkeys([*controls, *initial, *captured]))
    growing = [dim for x, y in zip(carried, initial) for dim in _differing_dims(x, y)]
    per_trip_dims = {trips.counter, *growing, *one_trip.data_dims}
    ends_early = tests_condition or trips.count != trips.most
    collectors = [
        Collector(f"{site.names[0]}#output{n}", part.type, stacking, trips, per_trip_dims)
        for n, (part, stacking) in enumerate(zip(trip.slices, stackings))
    ]

    def define(*given: Buffer) -> list[Buffer]:
        own = dict(zip(operands, given))
        state = [_resized(own[x], like.shape, _differing_dims(like, x)) for x, like in zip(initial, carried)]
        first_flag = scalar(own[trips.condition]) if trips.condition else TRUE
        flag = [compute([], lambda _: first_flag)] if tests_condition else []
        for stack in collectors:
            stack.start()

        def step() -> list[Buffer]:
            results = inline(one_trip, [*state, *(own[x] for x in captured)])
            following, parts = results[len(flag) :][: len(state)], results[len(flag) + len(state) :]
            for stack, part in zip(collectors, parts):
                stack.store(part)
            return [*(compute([], lambda _: scalar(results[0])) for _ in flag), *_next_state(following, state, growing)]

        condition = _below_count(trips, own) & (flag[0][()] if flag else TRUE)
        repeat(trips.counter, condition, flag + state, step)
        return [*state, *(stack.finished(trips.counter if ends_early else trips.most) for stack in collectors)]

    scope.graph.fates.update(inner.graph.fates)
    results = scope.define(site, define, operands)
    return [*results[: len(initial)], *map(Collector.value, collectors, results[len(initial) :])]


def _below_count(trips: Trips, own: dict[Buffer, Buffer]) -> Expr:
    if isinstance(trips.count, Buffer):
        return index(trips.counter) < scalar(own[trips.count])
    return TRUE if trips.count is None else below(trips.counter, trips.count)


def _differing_dims(x: Buffer, y: Buffer) -> list[Dim]:
    return [dim for dim, size in zip(x.shape, y.shape) if isinstance(dim, Dim) and dim != size]


def _resized(x: Buffer, shape: Sequence[Size], dims: Sequence[Dim]) -> Buffer:
    """A copy of `x` with the given shape. Each of `dims` in that shape is first set to the matching size of `x`."""
    for dim in dims:
        read_size(index(x.shape[shape.index(dim)]), dim)
    return copy(x, into=declare(x.dtype, shape))


def _next_state(following: Sequence[Buffer], state: Sequence[Buffer], growing: Sequence[Dim]) -> list[Buffer]:
    """Moves the next state to spare dimensions, and then updates the `growing` ones, on which its sizes depend."""
    spare: dict[Size, Dim] = {dim: Dim(f"{dim.name}'", *dim.bounds, dim.typical) for dim in growing}

    def moved(new: Buffer, old: Buffer) -> Buffer:
        dims = [spare[size] for size in old.shape if size in spare]
        return _resized(new, [spare.get(size, size) for size in old.shape], dims) if dims else new

    results = list(map(moved, following, state))
    for dim in growing:
        read_size(index(spare[dim]), dim)
    return results
