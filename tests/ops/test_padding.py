import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_faults, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right

MODES = ["constant", "edge", "reflect", "wrap"]


def test_every_mode_crops_before_it_pads():
    cases, x = Cases(), normal(4, 6)
    for mode in MODES:
        cases.expect(np.pad(x, [(3, 0), (1, 2)], mode), "Pad", [x], ints(3, 1, 0, 2), mode=mode)
        cases.expect(np.pad(x[:, 2:], [(0, 0), (0, 3)], mode), "Pad", [x], ints(-2, 3), None, ints(-1), mode=mode)
    cases.expect(np.pad(x, [(9, 10), (0, 0)], "wrap"), "Pad", [x], ints(9, 0, 10, 0), mode="wrap")
    cases.expect(np.full((2, 6), 7, np.float32), "Pad", [x], ints(-5, 0, 3, 0), [np.float32([7])])
    cases.expect(np.zeros((2, 1), np.float32), "Pad", [normal(2, 0)], ints(0, 1, 0, 0), normal(0))
    cases.expect(np.array([True, False]), "Pad", [np.array([False])], ints(1, 0), np.array(True))
    cases.expect(ints(1, 2**63 - 1), "Pad", [ints(1)], ints(0, 1), np.array(2**63 - 1))
    cases.expect(np.float16(3), "Pad", [np.float16(3)], ints())
    cases.check()


def test_padding_up_to_a_multiple_of_a_ranged_size():
    graph = Graph()
    x = graph.input(normal(2, 6), [2, "N"])
    missing = graph.node("Mod", graph.node("Neg", graph.node("Shape", x, start=1)), ints(4))
    pads = graph.node("Concat", ints(0, 2, 0), missing, axis=0)
    for mode in MODES:
        graph.node("Pad", x, pads, mode=mode)
    dims = {"N": {"min": 1, "max": 21}}
    assert_right(graph.model(), graph.feeds, {x: normal(2, 3)}, {x: normal(2, 8)}, {x: normal(2, 21)}, dims=dims)
    assert_faults(graph, ("a reflection must be shorter", {x: normal(2, 2)}), dims=dims)


@pytest.mark.parametrize(
    ("pads", "mode", "message"),
    [
        ((1,), "edge", "two entries for each of 1 axes"),
        ((3, 0), "reflect", "shorter than the 3 elements that it mirrors, but has 3"),
        ((-3, 1), "edge", "needs an element to repeat, but there are 0"),
        ((-2, -2), "constant", "negative size -1"),
        ((1, 1), "mirror", "mode is 'mirror'"),
    ],
)
def test_impossible_padding_is_explained(pads, mode, message):
    assert_refused(InvalidModel, message, "Pad", [normal(3)], ints(*pads), mode=mode)
