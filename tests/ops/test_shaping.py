import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_faults, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right


def test_zeros_in_shapes_scalars_and_empty_tensors():
    cases = Cases()
    x, empty, one, column = normal(2, 3, 4), normal(0, 3), np.float32(5), normal(3, 1)
    cases.expect(x.reshape(2, 12), "Reshape", [x], ints(0, -1))
    cases.expect(x.reshape(4, 3, 2), "Reshape", [x], ints(-1, 0, 2))
    cases.expect(empty.reshape(3, 0), "Reshape", [empty], ints(3, 0), allowzero=1)
    cases.expect(one, "Reshape", [one.reshape(1, 1)], ints())
    cases.expect(np.broadcast_to(column, (2, 3, 4)), "Expand", [column], ints(2, 1, 4))
    cases.expect(column, "Expand", [column], ints())
    cases.expect(column[:, :0], "Expand", [column], ints(0))
    cases.expect(one.reshape(1, 1), "Flatten", [one], axis=0)
    cases.expect(x.reshape(24, 1), "Flatten", [x], axis=3)
    cases.expect(one.reshape(1, 1), "Unsqueeze", [one], ints(-1, 0))
    cases.expect(column[:, 0], "Squeeze", [column], None)
    cases.expect(one, "Transpose", [one])
    cases.expect(x[:, :0], "Tile", [x], ints(1, 0, 1))
    cases.expect(column.T, "Concat", [empty], [column.T], [empty], axis=-2)
    cases.expect((x[:, :0], x), "Split", [x], ints(0, 3), axis=1)
    cases.expect((x[:, :2], x[:, 2:]), "Split", [x], axis=1, num_outputs=2)
    cases.expect(ints(), "Shape", [one])
    cases.expect(ints(3, 4), "Shape", [x], start=-2, end=99)
    cases.expect(np.array(0), "Size", [empty])
    cases.expect(np.float32(0), "ConstantOfShape", ints())
    cases.expect(ints(), "Range", *ints(3, 3, 1))
    cases.expect(2**60 + ints(5, 3, 1), "Range", *ints(2**60 + 5, 2**60, -2))
    cases.check()


def test_shape_arithmetic_holds_when_a_ranged_size_is_zero_or_one():
    graph = Graph()
    x, y = graph.input(normal(3, 4), ["N", 4]), graph.input(normal(1, 1), ["M", 1])
    rows = graph.node("Gather", graph.node("Shape", x), np.array(0))
    graph.node("Range", np.array(0), rows, np.array(2))
    graph.node("Reshape", x, ints(0, 2, 2))
    graph.node("Expand", y, graph.node("Shape", x))
    graph.node("Expand", x, graph.node("Shape", y))
    graph.node("Tile", x, graph.node("Shape", y))
    graph.node("Concat", x, normal(2, 4), x, axis=0)
    others = [{x: normal(n, 4), y: normal(m, 1)} for n, m in [(0, 1), (0, 0), (1, 5), (5, 5), (1, 1)]]
    assert_right(graph.model(), graph.feeds, *others, dims={name: {"min": 0, "max": 5} for name in "NM"})


@pytest.mark.parametrize(
    ("op", "argument", "message"),
    [
        ("Reshape", (4, -1), r"\[2, 3\] cannot become"),
        ("Reshape", (-1, -1), "only one size"),
        ("Reshape", (6, 1, 0), "no size to copy"),
        ("Expand", (4, 3), "do not broadcast"),
        ("Squeeze", (0,), "must be 1 to be squeezed"),
        ("Unsqueeze", (0, -4), "an axis is repeated"),
    ],
)
def test_an_impossible_shape_is_explained(op, argument, message):
    assert_refused(InvalidModel, message, op, [normal(2, 3)], ints(*argument))


def test_a_split_into_more_parts_than_it_has_outputs_is_refused():
    assert_refused(InvalidModel, "parts for 2 outputs", "Split", [normal(4)], outputs=2, num_outputs=1 << 62)


def test_a_squeeze_without_axes_refuses_the_size_that_would_change_its_rank():
    graph = Graph()
    x = graph.input(normal(3, 1), ["N", 1])
    graph.node("Squeeze", x)
    assert_faults(graph, ("changes when N is 1", {x: normal(1, 1)}), dims={"N": {"min": 0, "max": 4}})
