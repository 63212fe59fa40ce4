import numpy as np
from onnx import TensorProto

from compiler.errors import InvalidModel
from tests.support.expecting import assert_faults, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.running import imported


def with_sizes():
    """A graph, and the two ranged sizes of its input as scalars."""
    graph = Graph()
    shape = graph.node("Shape", graph.input(normal(3, 4), ["A", "B"]), keep=False)
    return graph, *(graph.node("Gather", shape, np.array(axis), keep=False) for axis in range(2))


def test_a_step_that_is_a_size():
    graph, a, b = with_sizes()
    graph.node("Range", np.array(0), graph.node("Mul", a, b, keep=False), b)
    graph.node("Range", a, np.array(-7), graph.node("Neg", b, keep=False))
    either_sign = graph.node("Sub", graph.node("Add", b, b, keep=False), np.array(5), keep=False)
    graph.node("Range", np.array(4), a, either_sign)
    assert_right_at(graph, {"A": [0, 1, 9, 9, 2], "B": [1, 2, 3, 1, 4]})
    signature = imported(graph.model(), dims={"A": {"min": 0, "max": 9}, "B": {"min": 1, "max": 4}}).signature
    assert signature.outputs[0].type.shape == signature.inputs[0].type.shape[:1]


def test_fractions_beside_sizes():
    graph, *sizes = with_sizes()
    a, b = (graph.node("Cast", size, to=TensorProto.FLOAT, keep=False) for size in sizes)
    graph.node("Range", np.float32(0), a, np.float32(0.5))
    graph.node("Range", np.float32(0.5), a, np.float32(1))
    graph.node("Range", a, b, np.float32(-0.3))
    graph.node("Range", np.float32(0.25), np.float32(7), b)
    assert_right_at(graph, {"A": [0, 1, 9, 6], "B": [1, 2, 3, 1]})


def test_a_range_must_end():
    assert_refused(InvalidModel, "delta cannot be 0", "Range", *ints(0, 3, 0))
    assert_refused(InvalidModel, "has no end", "Range", *np.float32([0, np.inf, 1]))
    graph, a, b = with_sizes()
    graph.node("Range", np.array(0), a, b)
    assert_faults(graph, ("delta cannot be 0", {"x0": normal(3, 0)}), dims={"A": 3, "B": {"min": 0, "max": 4}})
