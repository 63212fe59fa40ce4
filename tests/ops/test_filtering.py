import numpy as np

from tests.support.expecting import Cases, assert_faults, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right


def unique(x, axis=None, in_order=True):
    values, firsts, groups, counts = np.unique(x, True, True, True, axis=axis)
    order = np.arange(len(firsts)) if in_order else np.argsort(firsts)
    return values.take(order, axis or 0), firsts[order], np.argsort(order)[groups.ravel()], counts[order]


def test_non_zero_and_compress_of_every_rank():
    cases = Cases()
    odd = np.array([0.0, -0.0, np.nan, 6e-8, -1], np.float16)
    for x in [normal(3, 1, 4) > 0, odd, ints(0, 2**32, 0), np.zeros((2, 3), np.float32), normal(2, 0)]:
        cases.expect(np.array(np.nonzero(x), np.int64), "NonZero", [x])
    cases.expect(np.zeros((0, 1), np.int64), "NonZero", [np.float32(3)])
    cases.expect(ints(0, 2)[None], "NonZero", ints(5, 0, 5))
    x, wanted = normal(3, 4, 2), np.array([False, True, True])
    for axis in (None, 0, -2):
        cases.expect(np.compress(wanted, x, axis), "Compress", [x], [wanted], axis=axis)
    cases.expect(x[:, :0], "Compress", [x], [np.zeros(4, bool)], axis=1)
    cases.check()


def test_unique_elements_and_slices():
    cases = Cases()
    few = np.random.default_rng(0).integers(2, size=(2, 23, 2))
    holed = np.array([np.nan, 1, np.nan, -np.inf, 1], np.float32)
    for x, axis in [(np.round(normal(5, 9) * 2), None), (few, -2), (few > 0, 1), (holed, None), (normal(0), None)]:
        for in_order in (0, 1):
            cases.expect(unique(x, axis, in_order), "Unique", [x], axis=axis, sorted=in_order)
    cases.expect(ints(2**60, 2**60 + 1), "Unique", [ints(2**60 + 1, 2**60, 2**60 + 1)])
    cases.check()


def test_learnt_sizes_flow_on_at_every_input_size():
    graph = Graph()
    x = graph.input(np.round(normal(7, 3)), ["N", 3])
    places = graph.node("Transpose", graph.node("NonZero", x))
    graph.node("Unique", graph.node("GatherND", x, places), outputs=4)
    first_column = graph.node("Gather", x, np.array(0), axis=1, keep=False)
    graph.node("Compress", x, graph.node("Greater", first_column, np.float32(0), keep=False), axis=0)
    others = [{x: np.round(normal(rows, 3) * 3)} for rows in (1, 40)]
    assert_right(graph.model(), graph.feeds, *others, dims={"N": {"min": 1, "max": 40}})


def test_a_count_above_its_bound_ends_the_run():
    graph = Graph()
    x = graph.input(ints(1, 0, 0, 1))
    found = graph.node("NonZero", x)
    assert_faults(graph, (r"0\.\.2", {x: ints(1, 1, 0, 1)}), bounds={found: 2})
