import numpy as np

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right

NAN, INF = np.nan, np.inf


def test_reductions_over_ranged_axes():
    graph = Graph()
    x = graph.input(np.round(normal(2, 5, 3) * 2), ["B", "N", 3])
    for op in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"):
        graph.node(f"Reduce{op}", x, ints(-2), keepdims=0)
    for op in ("ArgMax", "ArgMin"):
        graph.node(op, x, axis=1, keepdims=0)
        graph.node(op, x, axis=-1, select_last_index=1)
    graph.node("Hardmax", x, axis=1)
    others = [{x: np.round(normal(*shape) * 2)} for shape in [(1, 1, 3), (3, 37, 3)]]
    assert_right(graph.model(), graph.feeds, *others, dims={"B": {"min": 1, "max": 3}, "N": {"min": 1, "max": 37}})


def test_nan_is_never_swallowed_and_integers_stay_exact():
    cases = Cases()
    x = np.tile(np.float32([[1], [1], [1], [-INF]]), 35)
    x[0, 0] = x[1, 17] = x[1, 20] = x[2, 34] = NAN
    for op in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):
        cases.expect(np.float32([NAN, NAN, NAN, -INF]), op, [x], ints(1), keepdims=0)
    cases.expect(x.max(0), "ReduceMax", [x], ints(0), keepdims=0)
    cases.expect(ints(0, 17, 34, 0), "ArgMax", [x], axis=1, keepdims=0)
    cases.expect(ints(0, 20, 34, 34), "ArgMin", [x], axis=1, keepdims=0, select_last_index=1)
    cases.expect(np.float32([1000 + np.log(2)]), "ReduceLogSumExp", [np.float32([1000, 1000])])

    close = ints(2**61, 2**61 + 1, 2**61 - 4)
    cases.expect(ints(3 * 2**61 - 3), "ReduceSum", [close])
    cases.expect(ints(2**61 - 1), "ReduceMean", [close])
    cases.expect(ints(2**61 + 1), "ReduceMax", [close])
    cases.expect(ints(1), "ArgMax", [close])
    cases.expect(np.float32([0]), "ReduceMean", [np.float32([])])
    cases.expect(np.int32([-2]), "ReduceMean", [np.int32([-2, -3])])
    cases.check()


def test_empty_axes_empty_tensors_and_scalars():
    cases, x, empty = Cases(), normal(2, 3), normal(2, 0)
    cases.expect(x.sum(keepdims=True), "ReduceSum", [x], ints())
    cases.expect(x, "ReduceSum", [x], ints(), noop_with_empty_axes=1)
    cases.expect(x * x, "ReduceSumSquare", [x], None, noop_with_empty_axes=1)
    for op, identity in {"Sum": 0, "Prod": 1, "Max": -INF, "Min": INF, "L2": 0, "LogSumExp": -INF}.items():
        cases.expect(np.full(2, identity, np.float32), f"Reduce{op}", [empty], ints(1), keepdims=0)
    cases.expect(np.array([[False], [False]]), "ReduceMax", [empty > 0], ints(1))
    cases.expect(ints(), "ArgMax", [empty], keepdims=0)
    cases.expect(empty, "Hardmax", [empty])
    cases.expect(np.float32(3), "ReduceL1", [np.float32(-3)])
    cases.check()


def test_there_is_no_position_along_an_empty_axis():
    assert_refused(InvalidModel, r"needs an element to choose, but the shape is \[0, 2\]", "ArgMin", [normal(0, 2)])
