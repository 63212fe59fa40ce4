"""Imports Loop and Scan. A trip is one iteration, and the state is the loop-carried values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from compiler.frontend.control.branches import condition_of, known_truth
from compiler.frontend.control.carried import Irregular, Trip
from compiler.frontend.control.packing import extended
from compiler.frontend.control.pieces import Pieces, Tail
from compiler.frontend.control.repetition import add_loop
from compiler.frontend.control.sequences import concat_sequence
from compiler.frontend.control.trips import Count, Stacking, Trips
from compiler.frontend.importer import Importer, structured
from compiler.frontend.site import Items, Site, Value, flattened, lowest, tensor
from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, index, same
from compiler.ir.graph import Fate
from compiler.ir.sizes import Size, is_open
from compiler.ir.tensor import Malformed, Unsupported, compute
from compiler.limits import OPEN, RANK
from compiler.ops.stepping import slice_at
from compiler.transform.symbolic import as_size

_MOST_UNROLLED = 256


@structured("Loop")
def _loop(scope: Importer, site: Site) -> Sequence[Value]:
    """Imports a Loop as a loop, or unrolls it where that is possible and does more. Unrolling keeps the length of a
    sequence fixed, lets the state change its type, and can bound sizes that would otherwise be open.

    As in onnxruntime, the body's condition counts even if the node has none."""
    initial, body = site.arguments[2:], site.subgraph("body")
    if len(body.output) - 1 < max(len(initial), len(site.names)):
        raise Malformed(f"its body must give a condition and {max(len(initial), len(site.names))} more outputs")
    count = _trip_count(scope, site)
    condition = None if site.argument(1) is None else tensor(site.argument(1), "the condition")
    unroll = cache(partial(_unrolled, scope, site, count, condition))
    if not all(isinstance(value, Buffer) for value in initial) and (unrolled := unroll()) is not None:
        return unrolled
    try:
        results = _rolled(scope, site, count, condition)
    except Irregular as obstacle:
        if (unrolled := unroll()) is not None:
            return unrolled
        raise Unsupported(f"{obstacle}, and it cannot be unrolled to at most {_MOST_UNROLLED} trips") from None
    opens_library = any(x.type.is_open for x in flattened(results)) and not any(map(is_open, scope.model.input_dims))
    return (opens_library and unroll()) or results


def _rolled(scope: Importer, site: Site, count: Count, condition: Buffer | None) -> list[Value]:
    """Imports a Loop without unrolling. What it appends to a sequence of its state is collected like an output."""
    initial = site.arguments[2:]
    lists = {n: value for n, value in enumerate(initial) if isinstance(value, tuple | Pieces | Tail)}
    carried = [n for n in range(len(initial)) if n not in lists]
    collected = [*lists, *range(len(initial), len(site.names))]
    own = site.with_outputs(carried + collected)
    name_of = dict(zip(carried + collected, own.names))
    label = name_of[collected[0]] if collected else f"{own.names[0]}~loop"
    trips = Trips.of(label, count, condition, lowest(own.bounds[len(carried) :]))

    def trip(inner: Importer, state: Sequence[Buffer]) -> Trip:
        given: dict[int, Value] = {n: Tail(name_of[n]) for n in lists} | dict(zip(carried, state))
        flag, *values = _run_body(inner, site, trips.number, [given[n] for n in range(len(initial))])
        outputs = [_added(values[n], name_of[n]) if n in lists else _as_tensor(values[n]) for n in collected]
        return Trip([_as_tensor(values[n]) for n in carried], outputs, _as_tensor(flag))

    start = [_as_tensor(initial[n]) for n in carried]
    results = dict(zip(carried + collected, add_loop(scope, own, trips, start, trip, [Stacking()] * len(collected))))
    for n, first in lists.items():
        added = results[n]
        assert isinstance(added, tuple | Pieces)
        results[n] = extended(scope, first, added, name_of[n], site.origins)
    return [results[n] for n in range(len(results))]


def _added(value: Value, label: str) -> Items:
    if not (isinstance(value, Tail) and value.label == label):
        raise Irregular("it carries a sequence, and does something else than append to it")
    return value.added


def _as_tensor(value: Value) -> Buffer:
    if not isinstance(value, Buffer):
        raise Irregular("it carries an optional value, or gives a sequence in place of a tensor")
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
        if any(_is_of_open_length(new) and not _is_of_open_length(old) for old, new in zip(state, values)):
            return None  # Each further trip would copy the whole sequence in order to append to it.
        state = values[: len(state)]
        rows.append(values[len(state) :])
    if not rows and len(site.names) > len(state):
        return None
    scope.graph.fates.update(dict.fromkeys(site.origins, Fate("folded", f"Its {len(rows)} trips are unrolled.")))
    columns = ([tensor(part, "a scan output") for part in column] for column in zip(*rows))
    stacked = [concat_sequence(scope, site, xs, name, 0, True) for xs, name in zip(columns, site.names[len(state) :])]
    return [*state, *stacked]


def _is_of_open_length(value: Value) -> bool:
    return isinstance(value.added if isinstance(value, Tail) else value, Pieces)


@structured("Scan")
def _scan(scope: Importer, site: Site) -> Sequence[Value]:
    is_batched = scope.opsets[""] < 9
    inputs = [tensor(value, "an input") for value in (site.arguments[1:] if is_batched else site.arguments)]
    if not is_batched:
        return _unbatched_scan(scope, site, inputs)
    if site.argument(0):
        raise Unsupported("it has sequence_lens, which only opset 8 knows; export the model for a later opset")

    # In opset 8 every input and output has a batch axis in front.
    batch, inputs = _equally_long(scope, site, inputs, [0] * len(inputs))
    samples = Trips.of(f"{site.names[0]}~batch", batch)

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
    length, sources = _equally_long(scope, site, sources, [each.axis for each in reading])
    trips = Trips.of(f"{site.names[0]}~scan", length)

    def trip(inner: Importer, state: Sequence[Buffer]) -> Trip:
        values = inner.run_subgraph(site, "body", [*state, *_current_slices(inner, site, trips, sources, reading)])
        tensors = [tensor(value, "an output of its body") for value in values]
        return Trip(tensors[: len(state)], tensors[len(state) :])

    return add_loop(scope, site.with_outputs(range(max(len(site.names), len(initial)))), trips, initial, trip, writing)


def _equally_long(
    scope: Importer, site: Site, sources: Sequence[Buffer], axes: Sequence[int]
) -> tuple[Size, list[Buffer]]:
    """Returns the length of the scanned axes, and the sources once a run has checked that they all have it."""
    for x, axis in zip(sources, axes):
        if not -x.rank <= axis < x.rank:
            raise Malformed(f"it cannot scan axis {axis} of {x.type}")
    length = sources[0].shape[axes[0]]

    def checked(n: int, x: Buffer, axis: int) -> Buffer:
        message = f"the lengths of the scanned axes must be equal, but are {x.shape[axis]} and {length}"
        return scope.checked(x, {same(x.shape[axis], length): message}, f"{site.names[0]}~source{n}", site.origins)

    return length, list(map(checked, range(len(sources)), sources, axes))


def _current_slices(
    scope: Importer, site: Site, trips: Trips, sources: Sequence[Buffer], reading: Sequence[Stacking]
) -> list[Buffer]:
    """The slice of each scanned input that the current trip reads."""

    def part(how: Stacking, x: Buffer) -> Buffer:
        assert not (trips.count is None or isinstance(trips.count, Buffer))
        return slice_at(x, how.axis % x.rank, trips.count - 1 - trips.number if how.backwards else trips.number)

    return [
        scope.graph.define("ScanSlice", partial(part, how), [x], f"{site.names[0]}~slice{n}")[0]
        for n, (x, how) in enumerate(zip(sources, reading))
    ]
