import numpy as np
from onnx import TensorProto

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right


def test_determinants_and_diagonals():
    cases = Cases()
    for x in [normal(2, 3, 5, 5), normal(1, 1), normal(7, 7, dtype=np.float64), normal(2, 0, 0)]:
        cases.expect(np.linalg.det(x), "Det", [x])
    needs_pivot, singular, holed = [[0, 2], [3, 1]], [[0, 1], [0, 5]], [[0, np.nan], [0, 1]]
    cases.expect(np.float16([-6, 0, np.nan]), "Det", [np.float16([needs_pivot, singular, holed])])

    x = normal(2, 3, 4, dtype=np.float16)
    cases.expect(np.tril(x, -1), "Trilu", [x], [np.array(-1)], upper=0)
    cases.expect(np.triu(x > 0), "Trilu", [x > 0], None)
    cases.expect(x, "Trilu", [x], [np.array(-(2**63))])
    cases.expect(x, "Trilu", [x], np.array(2**63 - 1), upper=0)
    cases.expect(np.eye(3, 4, 2, np.float32), "EyeLike", [x[0]], k=2, dtype=TensorProto.FLOAT)
    cases.expect(np.eye(3, 4, -1, bool), "EyeLike", [x[0] > 0], k=-1)
    cases.check()


def test_matrices_of_a_ranged_order():
    graph = Graph()
    x = graph.input(normal(4, 4), ["N", "N"])
    graph.node("Det", x)
    graph.node("Trilu", x, np.array(1))
    graph.node("EyeLike", x, k=-1)
    assert_right(graph.model(), graph.feeds, {x: normal(1, 1)}, {x: normal(9, 9)}, dims={"N": {"min": 1, "max": 9}})


def test_a_determinant_needs_a_square():
    assert_refused(InvalidModel, "rows and columns must be equal, but are 2 and 3", "Det", [normal(2, 3)])
