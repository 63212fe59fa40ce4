"""The one call that a Loop or a Scan becomes: its body in a `Repeat`, with the state and the outputs around it."""

from collections.abc import Mapping, Sequence, Set

from compiler.frontend.control.branches import condition_of, known_truth
from compiler.frontend.control.carried import Body, infer_state_types
from compiler.frontend.control.packing import packed, parts_of, ragged_axis
from compiler.frontend.control.pieces import Pieces
from compiler.frontend.control.trips import Collector, Stacking, Trips
from compiler.frontend.importer import Importer
from compiler.frontend.site import Items, Site, Value, flattened, names_for, regrouped
from compiler.ir.expr import TRUE, Buffer, Expr, below, index
from compiler.ir.sizes import Dim, Size, Var, is_open
from compiler.ir.tensor import compute, copy, declare, inline, read_size, repeat
from compiler.limits import TRIPS
from compiler.ops.common import scalar


def add_loop(
    scope: Importer, site: Site, trips: Trips, initial: Sequence[Buffer], body: Body, stackings: Sequence[Stacking]
) -> list[Value]:
    """Adds the loop's call, and returns its final state followed by what it has collected."""
    inner, carried, trip = infer_state_types(scope, site, initial, body, trips.counter)
    flags = [(scope, trips.condition), (inner, trip.condition)]
    tests_condition = any(flag and not known_truth(condition_of(where.graph, flag)) for where, flag in flags)
    if trips.count is None and is_open(trips.counter) and not tests_condition:
        raise TRIPS.exceeded(f"{site} has a trip count that is too high or none, and its condition always holds")
    growing = [dim for x, y in zip(carried, initial) for dim in _differing_dims(x, y)]
    per_trip_dims = {trips.counter, *growing, *inner.graph.data_dims}
    ends_early = tests_condition or trips.count != trips.most

    names = site.names[len(initial) :]
    # These have the structure of the values that the loop collects, but hold the tensors of one trip.
    outputs = [_packed_output(inner, x, name, per_trip_dims) for x, name in zip(trip.outputs, names)]
    parts = flattened(outputs)
    collectors = [
        Collector(f"{name}#output{n}", part.type, how, trips, per_trip_dims, ends_early)
        for output, name, stacking in zip(outputs, names, stackings)
        for n, (part, how) in enumerate(zip(flattened([output]), _stackings(output, stacking)))
    ]

    next_flag = trip.condition if tests_condition else None
    one_trip = inner.definition(carried, [*trip.state, *parts, *filter(None, [next_flag])], site.names[0])
    captured = one_trip.params[len(carried) :]
    controls = [x for x in (trips.count, trips.condition) if isinstance(x, Buffer)]
    operands = list(dict.fromkeys([*controls, *initial, *captured]))

    def define(*params: Buffer) -> list[Buffer]:
        param_of = dict(zip(operands, params))
        state = [_resized(param_of[x], like.shape, _differing_dims(like, x)) for x, like in zip(initial, carried)]
        first_flag = scalar(param_of[trips.condition]) if trips.condition else TRUE
        goes_on = compute([], lambda _: first_flag) if next_flag else None
        for collector in collectors:
            collector.start()

        def step() -> list[Buffer]:
            results = iter(inline(one_trip, [*state, *(param_of[x] for x in captured)]))
            following = [next(results) for _ in state]
            for collector in collectors:
                collector.store(next(results))
            if goes_on is None:
                return _next_state(following, state, growing)
            flag = scalar(next(results))
            return [compute([], lambda _: flag), *_next_state(following, state, growing)]

        if goes_on is None:
            repeat(trips.counter, _below_count(trips, param_of), state, step)
        else:
            repeat(trips.counter, _below_count(trips, param_of) & goes_on[()], [goes_on, *state], step)
        return [*state, *(collector.finished() for collector in collectors)]

    scope.graph.fates.update(inner.graph.fates)
    like: list[Value] = [*initial, *outputs]
    if not (initial or parts):
        return like
    return regrouped(scope.define(site, define, operands, names_for(like, site.names)), like)


def _packed_output(inner: Importer, output: Buffer | Items, name: str, per_trip: Set[Var]) -> Buffer | Items:
    """Packs the items that one trip appends to a sequence, if it appends any. A tensor stays as it is."""
    if isinstance(output, Buffer) or not output:
        return output
    return packed(inner, parts_of(output), ragged_axis(inner, parts_of(output), per_trip), f"{name}~added")


def _stackings(output: Buffer | Items, of_tensor: Stacking) -> list[Stacking]:
    """Returns how to collect each tensor of an output. A sequence has its items, and perhaps their sizes."""
    if isinstance(output, Pieces):
        return [Stacking(output.axis, is_new=False), Stacking(is_new=False)]
    return [of_tensor]


def _below_count(trips: Trips, param_of: Mapping[Buffer, Buffer]) -> Expr:
    if isinstance(trips.count, Buffer):
        return index(trips.counter) < scalar(param_of[trips.count])
    return TRUE if trips.count is None else below(trips.counter, trips.count)


def _differing_dims(x: Buffer, y: Buffer) -> list[Dim]:
    return [dim for dim, size in zip(x.shape, y.shape) if isinstance(dim, Dim) and dim != size]


def _resized(x: Buffer, shape: Sequence[Size], dims: Sequence[Dim]) -> Buffer:
    """A copy of `x` with the given shape. Each of `dims` in that shape is first set to the matching size of `x`."""
    for dim in dims:
        read_size(index(x.shape[shape.index(dim)]), dim)
    return copy(x, into=declare(x.dtype, shape))


def _next_state(following: Sequence[Buffer], state: Sequence[Buffer], growing: Sequence[Dim]) -> list[Buffer]:
    """Sets the `growing` dimensions to their next values, and returns the next state in a form that survives that.

    The sizes of `following` are written in terms of the growing dimensions, as in `length + 1`. Setting `length` would
    therefore change what they mean. So each tensor is first copied to one whose sizes are spare dimensions."""
    spare: dict[Size, Dim] = {dim: type(dim)(f"{dim.name}'", *dim.bounds, dim.typical) for dim in growing}

    def moved(new: Buffer, old: Buffer) -> Buffer:
        dims = [spare[size] for size in old.shape if size in spare]
        return _resized(new, [spare.get(size, size) for size in old.shape], dims) if dims else new

    results = list(map(moved, following, state))
    for dim in growing:
        read_size(index(spare[dim]), dim)
    return results
