"""Imports Loop and Scan. A trip is one iteration, and the state is the loop-carried values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from compiler.frontend.branches import condition_of, known_truth
from compiler.frontend.importer import Importer, structured
from compiler.frontend.nodes import reads
from compiler.frontend.repetition import add_loop
from compiler.frontend.sequences import concat_sequence
from compiler.frontend.site import Site, Value, flattened, lowest, tensor
from compiler.frontend.state import Irregular, Trip
from compiler.frontend.trips import Count, Stacking, Trips
from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, index
from compiler.ir.graph import Fate
from compiler.ir.sizes import Size
from compiler.ir.tensor import Malformed, Unbounded, Unsupported, compute
from compiler.limits import OPEN, RANK
from compiler.ops.common import require_equal
from compiler.ops.stepping import slice_at
from compiler.transform.symbolic import as_size

_MOST_UNROLLED = 256


@structured("Loop")
def _loop(scope: Importer, site: Site) -> Sequence[Value]:
    """Imports a Loop as a loop if its state keeps one type, or else unrolls it. Failing both, it still takes a loop
    that only appends to its sequences. As in onnxruntime, the body's condition counts even if the node has none."""
    initial, body = site.arguments[2:], site.subgraph("body")
    if len(body.output) - 1 < max(len(initial), len(site.names)):
        raise Malformed(f"its body must give a condition and {max(len(initial), len(site.names))} more outputs")
    count = _trip_count(scope, site)
    condition = None if site.argument(1) is None else tensor(site.argument(1), "the condition")
    try:
        return _rolled(scope, site, count, condition, lists=[])
    except (Irregular, Unbounded) as obstacle:
        if (results := _unrolled(scope, site, count, condition)) is not None:
            return results
        if lists := [n for n, value in enumerate(initial) if value == () and _is_appended_to(body, n)]:
            return _rolled(scope, site, count, condition, lists)
        if isinstance(obstacle, Unbounded):
            raise
        raise Unsupported(f"{obstacle}, and it cannot be unrolled to at most {_MOST_UNROLLED} trips") from None


def _rolled(scope: Importer, site: Site, count: Count, condition: Buffer | None, lists: Sequence[int]) -> list[Value]:
    """Imports a Loop without unrolling. The sequences at the state's positions `lists` are collected as outputs."""
    initial = site.arguments[2:]
    carried = [n for n in range(len(initial)) if n not in lists]
    collected = [*lists, *range(len(initial), len(site.names))]
    order = carried + collected
    own = site.with_outputs(order)
    trips = Trips.of(own.names[0], count, condition, lowest(own.bounds[len(carried) :]))

    def trip(inner: Importer, state: Sequence[Buffer]) -> Trip:
        given = dict(zip(carried, state))
        flag, *values = _run_body(inner, site, trips.number, [given.get(n, ()) for n in range(len(initial))])
        parts = [flattened([values[n]])[0] if n in lists else _as_tensor(values[n]) for n in collected]
        return Trip([_as_tensor(values[n]) for n in carried], parts, _as_tensor(flag))

    stackings = [Stacking(listed=n in lists) for n in collected]
    try:
        results = add_loop(scope, own, trips, [_as_tensor(initial[n]) for n in carried], trip, stackings)
    except Unbounded as error:
        raise Unbounded(order[error.position]) from None
    return [results[order.index(n)] for n in range(len(order))]


def _is_appended_to(body: onnx.GraphProto, position: int) -> bool:
    """Whether the body does nothing with the sequence at `position` in its state but append one item."""
    before, after = body.input[2 + position].name, body.output[1 + position].name
    users = [node for node in body.node if not {before, after}.isdisjoint(reads(node))]
    if len(users) != 1 or [value.name in (before, after) for value in body.output].count(True) != 1:
        return False
    (node,) = users
    appends = node.op_type == "SequenceInsert" and not any(node.input[2:])
    return appends and (node.input[0], *node.output) == (before, after)


def _as_tensor(value: Value) -> Buffer:
    if not isinstance(value, Buffer):
        raise Irregular("it carries an optional value, or a sequence that it does more than fill by appending")
    return value


def _trip_count(scope: Importer, site: Site) -> Count:
    """The Loop's largest number of trips, or None if it has no limit, which exporters also write as a huge count."""
    if site.argument(0) is None:
        return None
    given = tensor(site.argument(0), "the trip count")
    if given.dtype != DType.INT64 or given.size != 1:
        raise Malformed(f"the trip count must be one int64, but is {given.type}")
    size = as_size(scope.graph.elements(given)[0])
    return given if size is None else None if sizes.bounds(size)[0] >= OPEN else sizes.greatest(size, 0)


def _run_body(scope: Importer, site: Site, number: Size, state: Sequence[Value], trip: str = "") -> list[Value]:
    """Imports the body for trip `number`. Its condition input is true, since it runs only while that holds."""
    declared = [len(value.type.tensor_type.shape.dim) for value in site.subgraph("body").input]
    number_rank, flag_rank, *_ = *declared, 0, 0
    RANK.require(max(number_rank, flag_rank), f"An input of the body of {site} has")
    name = f"{site.names[0]}~trip{trip}"
    (counted,) = scope.graph.define("Trip", lambda: compute([1] * number_rank, lambda _: index(number)), [], name)
    true = scope.graph.constant(f"{name}~true", np.ones([1] * flag_rank, bool))
    return scope.run_subgraph(site, "body", [counted, true, *state], trip)


def _unrolled(scope: Importer, site: Site, count: Count, condition: Value) -> list[Value] | None:
    """Imports the body once for each trip, or returns None unless a small number of trips is known now."""
    if not (count is None or (isinstance(count, int) and count <= _MOST_UNROLLED)):
        return None
    state = site.arguments[2:]
    rows: list[list[Value]] = []
    for number in range(_MOST_UNROLLED + 1):
        goes_on = number != count and (condition is None or known_truth(condition_of(scope.graph, condition)))
        if goes_on is False:
            break
        if goes_on is None or number == _MOST_UNROLLED:
            return None
        with scope.model.expansion.trip(to_come=0 if count is None else count - number - 1):
            condition, *values = _run_body(scope, site, number, state, str(number))
        state = values[: len(state)]
        rows.append(values[len(state) :])
    if not rows and len(site.names) > len(state):
        return None
    scope.graph.fates.update(dict.fromkeys(site.origins, Fate("folded", f"Its {len(rows)} trips are unrolled.")))
    columns = ([tensor(part, "a scan output") for part in column] for column in zip(*rows))
    stacked = [concat_sequence(scope, site, xs, name, 0, True) for xs, name in zip(columns, site.names[len(state) :])]
    return [*state, *stacked]


@structured("Scan")
def _scan(scope: Importer, site: Site) -> Sequence[Value]:
    is_batched = scope.opsets[""] < 9
    inputs = [tensor(value, "an input") for value in (site.arguments[1:] if is_batched else site.arguments)]
    if not is_batched:
        return _unbatched_scan(scope, site, inputs)
    if site.argument(0):
        raise Unsupported("it has sequence_lens, which only opset 8 knows; export the model for a later opset")

    # In opset 8 every input and output has a batch axis in front.
    samples = Trips.of(f"{site.names[0]}~batch", _scan_length(inputs, [0] * len(inputs)))

    def sample(inner: Importer, _: Sequence[Buffer]) -> Trip:
        own = replace(site, names=[f"{name}~sample" for name in site.names])
        parts = _current_slices(inner, site, samples, inputs, [Stacking()] * len(inputs))
        return Trip([], flattened(_unbatched_scan(inner, own, parts)))

    return add_loop(scope, site, samples, [], sample, [Stacking()] * len(site.names))


def _unbatched_scan(scope: Importer, site: Site, inputs: Sequence[Buffer]) -> Sequence[Value]:
    options = scope.attributes(site)
    scanned = options.get("num_scan_inputs")
    if not (isinstance(scanned, int) and 0 < scanned <= len(inputs)):
        raise Malformed(f"num_scan_inputs must be from 1 to {len(inputs)}, but is {scanned}")
    initial, sources = inputs[:-scanned], inputs[-scanned:]
    if (given := len(site.subgraph("body").output)) < max(len(initial), len(site.names)):
        raise Malformed(f"its body must give {max(len(initial), len(site.names))} outputs, but gives {given}")

    def stackings(kind: str, total: int) -> list[Stacking]:
        axes = options.get(f"scan_{kind}_axes", [0] * total)
        is_old_name = scope.opsets[""] < 9 and kind == "input"
        directions = options.get("directions" if is_old_name else f"scan_{kind}_directions")
        if not len(axes) == len(directions or axes) == total:
            raise Malformed(f"it needs one axis and one direction for each of its {total} scan {kind}s")
        return list(map(Stacking, axes, map(bool, directions or [0] * total)))

    reading, writing = stackings("input", scanned), stackings("output", given - len(initial))
    trips = Trips.of(site.names[0], _scan_length(sources, [each.axis for each in reading]))

    def trip(inner: Importer, state: Sequence[Buffer]) -> Trip:
        values = inner.run_subgraph(site, "body", [*state, *_current_slices(inner, site, trips, sources, reading)])
        tensors = [tensor(value, "an output of its body") for value in values]
        return Trip(tensors[: len(state)], tensors[len(state) :])

    return add_loop(scope, site, trips, initial, trip, writing[: max(len(site.names) - len(initial), 0)])


def _scan_length(sources: Sequence[Buffer], axes: Sequence[int]) -> Size:
    for x, axis in zip(sources, axes):
        if not -x.rank <= axis < x.rank:
            raise Malformed(f"it cannot scan axis {axis} of {x.type}")
    return sources[0].shape[axes[0]]


def _current_slices(
    scope: Importer, site: Site, trips: Trips, sources: Sequence[Buffer], reading: Sequence[Stacking]
) -> list[Buffer]:
    """The slice of each scanned input that the current trip reads."""

    def part(how: Stacking, x: Buffer) -> Buffer:
        assert not (trips.count is None or isinstance(trips.count, Buffer))
        require_equal(x.shape[how.axis], trips.count, "the lengths of the scanned axes")
        return slice_at(x, how.axis % x.rank, trips.count - 1 - trips.number if how.backwards else trips.number)

    return [
        scope.graph.define("ScanSlice", partial(part, how), [x], f"{site.names[0]}~slice{n}")[0]
        for n, (x, how) in enumerate(zip(sources, reading))
    ]
