import numpy as np

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_faults, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right

OUT_OF_BOUNDS = "an index is out of bounds"


def test_reductions_over_repeated_and_negative_indices_at_every_size():
    def feeds(rows):
        places = np.random.default_rng(rows).integers(-rows, rows, (2, 6, 2))
        return {"x0": normal(3, rows, 4), "x1": places, "x2": normal(2, 6, 2)}

    graph, given = Graph(), feeds(5)
    data, places, updates = graph.input(given["x0"], [3, "N", 4]), graph.input(given["x1"]), graph.input(given["x2"])
    for reduction in ("add", "mul", "max", "min"):
        graph.node("ScatterElements", data, places, updates, axis=-2, reduction=reduction)
        graph.node("ScatterND", data, ints(0, -1, 2, 0, 2, 0).reshape(3, 2), normal(3, 4), reduction=reduction)
    graph.node("ScatterND", data, ints(-1, 0, 3)[None], np.float32([9]))
    assert_right(graph.model(), given, feeds(1), feeds(12), dims={"N": {"min": 1, "max": 12}})


def test_types_and_edges():
    cases = Cases(opset=29)
    twice, top = ints(0, 0, 1), 2**63 - 1

    def scatter(want, data, updates, dtype, reduction):
        want, data, updates = (np.array(values, dtype) for values in (want, data, updates))
        cases.expect(want, "ScatterElements", [data], [twice], [updates], reduction=reduction)

    scatter([top - 1, -2, 5], [top, -3, 5], [top, top - 1, 0], np.int64, "mean")
    scatter([254, 127, 9], [255, 0, 9], [255, 254, 255], np.uint8, "mean")
    scatter([3e38, np.inf, 1], [3e38, 1, 1], [3e38, 3e38, np.inf], np.float32, "mean")
    scatter([np.nan, np.nan, 0], [1, np.nan, 0], [np.nan, 5, 2], np.float32, "max")
    scatter([6, 1, 0], [1, 0.5, 0], [2, 3, 0.5], np.float16, "add")
    scatter([True, False, True], [False, False, True], [True, True, False], bool, "add")
    x = normal(2, 3)
    cases.expect(x, "ScatterND", [x], [np.zeros((0, 1), np.int32)], [normal(0, 3)])
    cases.expect(3 * x, "ScatterND", [x], np.zeros((2, 0), np.int64), [np.stack([x, x])], reduction="add")
    cases.expect(ints(1, 7, 3), "ScatterND", ints(1, 2, 3), ints(-2), np.array(7))

    cache, update = normal(2, 4, 3), normal(2, 2, 3)
    for starts, mode in [((0, 0), None), ((2, 1), "linear"), ((2**63 - 1, -3), "circular")]:
        want = cache.copy()
        for sample, start in enumerate(starts):
            want[sample, [start % 4, (start + 1) % 4]] = update[sample]
        cases.expect(want, "TensorScatter", [cache], [update], mode and [ints(*starts)], mode=mode)
    cases.check()


def test_a_write_outside_the_data_ends_the_run():
    graph = Graph(opset=24)
    data, elements, rows, starts = map(graph.input, [normal(1, 3, 2), ints(2)[None, None], ints(0, -3), ints(1)])
    graph.node("ScatterElements", data, elements, normal(1, 1, 1), axis=1)
    graph.node("ScatterND", data, rows, normal(2))
    graph.node("TensorScatter", data, normal(1, 2, 2), starts)
    assert_faults(
        graph,
        *((OUT_OF_BOUNDS, {elements: ints(bad)[None, None]}) for bad in (3, -4, 2**32, -(2**63))),
        *((OUT_OF_BOUNDS, {rows: ints(*bad)}) for bad in [(1, 0), (0, 3)]),
        *(("outside the cache", {starts: ints(bad)}) for bad in (2, -1, 2**63 - 1)),
    )


def test_updates_must_match_the_indices():
    message = r"the updates must have shape \[1, 3\], but has \[1, 2\]"
    assert_refused(InvalidModel, message, "ScatterND", [normal(2, 3)], ints(0)[None], [normal(1, 2)])
