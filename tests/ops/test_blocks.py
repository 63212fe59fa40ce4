import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_faults, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at

DEEP = np.arange(2 * 18 * 4 * 5).reshape(2, 18, 4, 5)
WIDE = {
    "DCR": DEEP.reshape(2, 3, 3, 2, 4, 5).transpose(0, 3, 4, 1, 5, 2).reshape(2, 2, 12, 15),
    "CRD": DEEP.reshape(2, 2, 3, 3, 4, 5).transpose(0, 1, 4, 2, 5, 3).reshape(2, 2, 12, 15),
}


@pytest.mark.parametrize("opset", [7, 13, 28])
def test_each_mode_in_the_opsets_that_have_it(opset):
    cases = Cases(opset)
    cases.expect(WIDE["DCR"], "DepthToSpace", [DEEP], blocksize=3)
    cases.expect(DEEP, "SpaceToDepth", [WIDE["DCR"]], blocksize=3)
    if opset >= 11:
        cases.expect(WIDE["CRD"], "DepthToSpace", [DEEP], blocksize=3, mode="CRD")
    if opset >= 28:
        cases.expect(DEEP, "SpaceToDepth", [WIDE["CRD"]], blocksize=3, mode="CRD")
    cases.check()


def test_ranged_images():
    graph = Graph(opset=13)
    x = graph.input(normal(2, 8, 6, 10), ["N", "C", "H", "W"])
    graph.node("SpaceToDepth", x, blocksize=2)
    for mode in WIDE:
        graph.node("DepthToSpace", x, blocksize=2, mode=mode)
    assert_right_at(graph, {"N": [1, 2], "C": [4, 8], "H": [2, 6], "W": [10, 4]})


def test_blocks_must_be_whole():
    assert_refused(InvalidModel, "channels must be a multiple of 4, but is 18", "DepthToSpace", [DEEP], blocksize=2)
    assert_refused(InvalidModel, "blocksize must be positive", "SpaceToDepth", [DEEP], blocksize=0)
    graph = Graph()
    x = graph.input(normal(1, 1, 2, 4), [1, 1, 2, "W"])
    graph.node("SpaceToDepth", x, blocksize=2)
    assert_faults(graph, ("width must be a multiple of 2", {x: normal(1, 1, 2, 3)}), dims={"W": {"min": 1, "max": 4}})
