import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.quantised import codes, scales
from tests.support.ranges import assert_right_at


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_family_rounds_as_onnxruntime_does(dtype):
    graph = Graph()

    def node(op, *inputs, **attributes):
        graph.node(f"com.microsoft.QLinear{op}", *inputs, **attributes)

    def operand(seed, *shape):
        data = codes(dtype, *(3 if extent == "N" else extent for extent in shape), seed=seed)
        return graph.input(data, shape), scales(seed=seed), codes(dtype, seed=seed)

    x, y, row = operand(1, "N", 4, 6, 7), operand(2, "N", 4, 6, 7), operand(3, 7)
    out, shares = (np.float32(0.083), dtype(65)), (np.float32(1 / 256), dtype(np.iinfo(dtype).min))
    node("Add", *x, *y, *out)
    node("Add", *row, *x, out[0])
    node("Mul", *x, *row, np.float32(0.31), out[1])
    node("Sigmoid", *x, *shares)
    node("LeakyRelu", *x, *out, alpha=0.2)
    node("Softmax", *x, *shares, opset=13, axis=1)
    node("Softmax", *x, *shares, opset=11, axis=2)
    node("Softmax", *x, *shares, opset=11)
    node("Concat", *out, *x, *y, axis=-2)
    node("Where", graph.input(normal(6, 7) > 0), *x, *y, *out)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [0, 1, 0, 1], "ceil_mode": 1}
    for flag in (0, 1):
        node("AveragePool", *x, *out, channels_last=flag, count_include_pad=flag, **window)
        node("GlobalAveragePool", *x, *out, channels_last=flag)
    assert_right_at(graph, {"N": [1, 3]})


def test_the_mean_over_axes():
    cases, x = Cases(), np.uint8([[10, 20, 33], [255, 255, 255]])
    grids = np.float32(0.5), np.uint8(10), np.float32(0.25), np.uint8(1)
    cases.expect(np.uint8([23, 255]), "com.microsoft.QLinearReduceMean", [x], *grids, axes=[-1], keepdims=0)
    cases.expect(np.uint8([[246, 255, 255]]), "com.microsoft.QLinearReduceMean", [x], *grids, axes=[0], keepdims=1)
    cases.check()


def test_refusals():
    x, grid = [codes(np.uint8, 4)], (scales(), np.uint8(0))
    add = "com.microsoft.QLinearAdd"
    assert_refused(InvalidModel, "must be uint8, but one is int8", add, x, *grid, codes(np.int8, 4), *grid, *grid)
    assert_refused(InvalidModel, "one value is needed", add, x, scales(4), grid[1], x, *grid, *grid)
    assert_refused(InvalidModel, "with its scale and its zero point", "com.microsoft.QLinearConcat", *grid, x, axis=0)
