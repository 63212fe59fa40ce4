from itertools import product

import numpy as np

from tests.support.expecting import Cases, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right


def test_sums_along_ranged_axes():
    graph = Graph()
    x = graph.input(normal(2, 5, 3), ["B", "N", 3])
    for axis, exclusive, reverse in product([0, -2, 2], [0, 1], [0, 1]):
        graph.node("CumSum", x, np.int32(axis), exclusive=exclusive, reverse=reverse)
    dims = {"B": {"min": 1, "max": 3}, "N": {"min": 0, "max": 9}}
    assert_right(graph.model(), graph.feeds, {x: normal(1, 0, 3)}, {x: normal(3, 9, 3)}, dims=dims)


def test_totals_keep_their_precision_and_their_special_values():
    cases = Cases(opset=29)
    cases.expect(ints(2**60, 2**60 + 1, 2**60 + 2), "CumSum", [ints(2**60, 1, 1)], ints(0))
    cases.expect(np.arange(1, 2101).astype(np.float16), "CumSum", [np.ones(2100, np.float16)], np.array(0))
    cases.expect(ints(-12, 4, 1), "CumProd", [ints(2, -3, 4)], np.array(-1), exclusive=1, reverse=1)
    x = np.float32([[-np.inf, -np.inf, 900, 900], [1, np.inf, np.inf, 2], [-900, -901, np.nan, 0]])
    with np.errstate(invalid="ignore"):
        cases.expect(np.logaddexp.accumulate(x, 1), "LogCumSumExp", [x], axis=1)
    cases.check()
