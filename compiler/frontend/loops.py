"""Loop and Scan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from compiler.frontend.branches import condition_of, decided
from compiler.frontend.importer import Importer, structured
from compiler.frontend.known import OPEN
from compiler.frontend.repetition import Stacking, Trips, repeated
from compiler.frontend.sequences import joined
from compiler.frontend.site import Site, Value, lowest, tensor
from compiler.frontend.state import Irregular, Trip
from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, index
from compiler.ir.graph import Fate
from compiler.ir.sizes import Size
from compiler.ir.tensor import Malformed, Unbounded, Unsupported, compute
from compiler.ops.common import require_equal
from compiler.ops.stepping import slice_at
from compiler.transform.symbolic import as_size

_MOST_UNROLLED = 256


@structured("Loop")
def _loop(scope: Importer, site: Site) -> Sequence[Value]:
    """As in onnxruntime, the body's condition counts even where the node has none of its own."""
    initial, body = site.arguments[2:], site.subgraph("body")
    stacked = len(site.names) - len(initial)
    if len(body.output) - 1 < max(len(initial), len(site.names)):
        raise Malformed(f"its body must give a condition and {max(len(initial), len(site.names))} more outputs")
    going = None if site.argument(1) is None else tensor(site.argument(1), "the condition")
    trips = Trips.of(site.names[0], _trip_count(scope, site), going, lowest(site.bounds[len(initial) :]))

    def trip(inner: Importer, state: Sequence[Buffer]) -> Trip:
        values = _run_body(inner, site, trips.number, state)
        flag, *tensors = (_regular(value) for value in values)
        return Trip(tensors[: len(state)], tensors[len(state) :], flag)

    try:
        return repeated(scope, site, trips, list(map(_regular, initial)), trip, [Stacking()] * stacked)
    except (Irregular, Unbounded) as obstacle:
        if (results := _unrolled(scope, site, trips)) is not None:
            return results
        if isinstance(obstacle, Unbounded):
            raise
        raise Unsupported(f"{obstacle}, and it cannot be unrolled to at most {_MOST_UNROLLED} trips") from None


def _regular(value: Value) -> Buffer:
    if not isinstance(value, Buffer):
        raise Irregular("it carries a sequence or an optional value")
    return value


def _trip_count(scope: Importer, site: Site) -> Size | Buffer | None:
    """Exporters spell "no limit" as a huge one."""
    if site.argument(0) is None:
        return None
    given = tensor(site.argument(0), "the trip count")
    if given.dtype != DType.INT64 or given.size != 1:
        raise Malformed(f"the trip count must be one int64, but is {given.type}")
    size = as_size(scope.graph.elements(given)[0])
    return given if size is None else None if sizes.bounds(size)[0] >= OPEN else sizes.greatest(size, 0)


def _run_body(scope: Importer, site: Site, number: Size, state: Sequence[Value], trip: str = "") -> list[Value]:
    """A body only runs while the condition holds, so it always finds it true."""
    declared = [len(value.type.tensor_type.shape.dim) for value in site.subgraph("body").input]
    number_rank, flag_rank, *_ = *declared, 0, 0
    name = f"{site.names[0]}~trip{trip}"
    (counted,) = scope.graph.define("Trip", lambda: compute([1] * number_rank, lambda _: index(number)), [], name)
    true = scope.graph.constant(f"{name}~true", np.ones([1] * flag_rank, bool))
    return scope.run_subgraph(site, "body", [counted, true, *state], trip)


def _unrolled(scope: Importer, site: Site, trips: Trips) -> list[Value] | None:
    """The trips one after another, if each is known at compile time to happen or not."""
    if not (trips.count is None or (isinstance(trips.count, int) and trips.count <= _MOST_UNROLLED)):
        return None
    going: Value = trips.going
    state = site.arguments[2:]
    rows: list[list[Value]] = []
    for number in count():
        goes_on = number != trips.count and (going is None or decided(condition_of(scope.graph, going)))
        if goes_on is False:
            break
        if goes_on is None or number == _MOST_UNROLLED:
            return None
        going, *values = _run_body(scope, site, number, state, str(number))
        state = values[: len(state)]
        rows.append(values[len(state) :])
    if not rows and len(site.names) > len(state):
        return None
    scope.graph.fates.update(dict.fromkeys(site.origins, Fate("folded", f"Its {len(rows)} trips are unrolled.")))
    columns = ([tensor(part, "a scan output") for part in column] for column in zip(*rows))
    return [
        *state,
        *(joined(scope, site, parts, name, 0, True) for parts, name in zip(columns, site.names[len(state) :])),
    ]


@structured("Scan")
def _scan(scope: Importer, site: Site) -> Sequence[Value]:
    inputs = [tensor(value, "an input") for value in site.arguments[scope.opsets[""] < 9 :]]
    if scope.opsets[""] >= 9:
        return _scan_over(scope, site, inputs)
    if site.argument(0):
        raise Unsupported("it has sequence_lens, which only opset 8 knows; export the model for a later opset")

    # In opset 8 every input and output has a batch axis in front.
    samples = Trips.of(f"{site.names[0]}~batch", _length(inputs, [0] * len(inputs)))

    def sample(inner: Importer, _: Sequence[Buffer]) -> Trip:
        own = replace(site, names=[f"{name}~sample" for name in site.names])
        return Trip([], _scan_over(inner, own, _slices(inner, site, samples, inputs, [Stacking()] * len(inputs))))

    return repeated(scope, site, samples, [], sample, [Stacking()] * len(site.names))


def _scan_over(scope: Importer, site: Site, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
    options = scope.attributes(site)
    scanned = options.get("num_scan_inputs")
    if not (isinstance(scanned, int) and 0 < scanned <= len(inputs)):
        raise Malformed(f"num_scan_inputs must be from 1 to {len(inputs)}, but is {scanned}")
    initial, sources = inputs[:-scanned], inputs[-scanned:]
    if (given := len(site.subgraph("body").output)) < max(len(initial), len(site.names)):
        raise Malformed(f"its body must give {max(len(initial), len(site.names))} outputs, but gives {given}")

    def stackings(kind: str, total: int) -> list[Stacking]:
        axes = options.get(f"scan_{kind}_axes", [0] * total)
        directions = options.get(
            "directions" if scope.opsets[""] < 9 and kind == "input" else f"scan_{kind}_directions"
        )
        if not len(axes) == len(directions or axes) == total:
            raise Malformed(f"it needs one axis and one direction for each of its {total} scan {kind}s")
        return list(map(Stacking, axes, map(bool, directions or [0] * total)))

    reading, writing = stackings("input", scanned), stackings("output", given - len(initial))
    trips = Trips.of(site.names[0], _length(sources, [each.axis for each in reading]))

    def trip(inner: Importer, state: Sequence[Buffer]) -> Trip:
        values = inner.run_subgraph(site, "body", [*state, *_slices(inner, site, trips, sources, reading)])
        tensors = [tensor(value, "an output of its body") for value in values]
        return Trip(tensors[: len(state)], tensors[len(state) :])

    return repeated(scope, site, trips, initial, trip, writing[: max(len(site.names) - len(initial), 0)])


def _length(sources: Sequence[Buffer], axes: Sequence[int]) -> Size:
    for x, axis in zip(sources, axes):
        if not -x.rank <= axis < x.rank:
            raise Malformed(f"it cannot scan axis {axis} of {x.type}")
    return sources[0].shape[axes[0]]


def _slices(
    scope: Importer, site: Site, trips: Trips, sources: Sequence[Buffer], reading: Sequence[Stacking]
) -> list[Buffer]:
    """Each input's part for the current trip."""

    def part(how: Stacking, x: Buffer) -> Buffer:
        assert not (trips.count is None or isinstance(trips.count, Buffer))
        require_equal(x.shape[how.axis], trips.count, "the lengths of the scanned axes")
        return slice_at(x, how.axis % x.rank, trips.count - 1 - trips.number if how.backwards else trips.number)

    return [
        scope.graph.define("ScanSlice", partial(part, how), [x], f"{site.names[0]}~slice{n}")[0]
        for n, (x, how) in enumerate(zip(sources, reading))
    ]
