from itertools import product

import numpy as np

from tests.support.expecting import Cases, assert_faults, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def test_slices_of_a_ranged_axis_with_open_ends_and_backward_steps():
    graph = Graph()
    x = graph.input(normal(5), ["N"])
    forward = product([LOWEST, -3, 2], [-1, 4, HIGHEST], [1, 3])
    backward = product([-2, 3, HIGHEST], [LOWEST, -4, 1], [-1, -2])
    for start, end, step in [*forward, *backward]:
        graph.node("Slice", x, ints(start), ints(end), ints(0), ints(step))
    others = [{x: normal(length)} for length in (0, 1, 2, 9)]
    assert_right(graph.model(), graph.feeds, *others, dims={"N": {"min": 0, "max": 9}})


def test_indices_count_from_the_end_and_may_be_scalar_or_empty():
    cases, x = Cases(), normal(3, 4)
    cases.expect(x[1:2], "Slice", [x], ints(1), ints(HIGHEST), None, ints(HIGHEST))
    cases.expect(x[:, 3:], "Slice", [x], ints(HIGHEST), ints(LOWEST), ints(-1), ints(LOWEST))
    cases.expect(x[1:], "Slice", [x], ints(1), ints(3), ints(), ints())
    cases.expect(x[:, -1], "Gather", [x], [np.int32(-1)], axis=-1)
    cases.expect(x[:0], "Gather", [x], [ints()])
    cases.expect(x[[0, 1], [-4, 3]][:, None], "GatherElements", [x], [ints(-4, 3)[:, None]], axis=1)
    cases.expect(x[[0, 1, 2], [-1, 0, -2]], "GatherND", [x], [ints(-1, 0, -2)[:, None]], batch_dims=1)

    backward = np.stack([x[0], x[1, [1, 0, 2, 3]], x[2, ::-1]])
    cases.expect(backward, "ReverseSequence", [x], [ints(0, 2, 4)], batch_axis=0, time_axis=1)
    cases.expect(backward.T, "ReverseSequence", [x.T.copy()], ints(1, 2, 4))

    hot = np.float16([[5, 5, 9], [5, 9, 5], [5, 5, 5], [5, 5, 5], [5, 5, 5]])
    cases.expect(hot, "OneHot", [ints(-1, 1, 3, -4, 2**32)], np.array(3), [np.float16([5, 9])])
    cases.expect(ints(0, 1)[:, None], "OneHot", [np.float32([1.7])], np.float32([2.5]), ints(0, 1), axis=0)
    cases.expect(np.array([False, True]), "OneHot", [np.uint8(1)], np.array(2), np.array([False, True]))
    cases.check()


def test_a_read_outside_the_data_ends_the_run():
    graph = Graph()
    x, rows, elements, pair, lengths = map(graph.input, [normal(2, 3), ints(1), ints(2)[None], ints(1, 2), ints(3, 0)])
    graph.node("Gather", x, rows)
    graph.node("GatherElements", x, elements, axis=1)
    graph.node("GatherND", x, pair)
    graph.node("ReverseSequence", x, lengths, batch_axis=0, time_axis=1)
    bad = [{rows: ints(2)}, {rows: ints(LOWEST)}, {rows: ints(2**32)}, {elements: ints(-4)[None]}, {pair: ints(0, 3)}]
    bad += [{lengths: ints(4, 0)}, {lengths: ints(0, -1)}]
    assert_faults(graph, *(("out of bounds", feeds) for feeds in bad))
