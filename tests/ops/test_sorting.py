import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_faults, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right


def top(x, k, axis, largest):
    """By a stable sort, so that the lower index wins a tie."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


def test_top_k_breaks_ties_by_index_and_takes_nan_as_largest():
    cases = Cases()
    tied = np.round(normal(3, 37, 2) * 2)
    holed = np.array([1, np.nan, -np.inf, np.inf, np.nan, 0], np.float16)
    close = ints(2**62, 2**62 + 1, -(2**63), 2**63 - 1, 2**62)
    unsigned = np.array([[0, 255, 7], [128, 0, 7]], np.uint8)
    for x, k, axis in [(tied, 5, 1), (tied, 37, -2), (tied, 0, 1), (holed, 6, 0), (close, 3, 0), (unsigned, 1, 0)]:
        for largest in (0, 1):
            cases.expect(top(x, k, axis, largest), "TopK", [x], ints(k), axis=axis, largest=largest)
    constant = normal(9)
    cases.expect(top(constant, 4, 0, 1), "TopK", constant, ints(4))
    cases.check()


def test_top_k_takes_k_from_sizes_and_from_data():
    graph = Graph()
    x, k = graph.input(normal(2, 9), ["B", "N"]), graph.input(ints(3))
    length = graph.node("Shape", x, start=1, keep=False)
    graph.node("TopK", x, graph.node("Min", length, ints(4), keep=False), outputs=2)
    graph.node("TopK", x, k, outputs=2)
    dims = {"B": {"min": 1, "max": 3}, "N": {"min": 1, "max": 50}}
    others = [{x: normal(1, 1), k: ints(1)}, {x: normal(3, 50), k: ints(0)}, {x: normal(3, 50), k: ints(50)}]
    assert_right(graph.model(), graph.feeds, *others, dims=dims)
    assert_faults(graph, *(("k must lie in", {k: ints(bad)}) for bad in (10, -1, 2**40)), dims=dims)


@pytest.mark.parametrize("k", [-1, 4])
def test_a_fixed_k_outside_the_axis_is_refused(k):
    assert_refused(InvalidModel, f"k must lie in 0..3, but is {k}", "TopK", [normal(3)], ints(k), outputs=2)
