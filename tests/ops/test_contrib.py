"""onnxruntime's own small operators, each held against onnxruntime."""

from itertools import product

import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.quantised import codes
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right


def test_forerunners_of_standard_operators():
    graph = Graph()
    x = graph.input(normal(2, 3, 4, 5), ["B", 3, 4, 5])
    graph.node("MemcpyToHost", graph.node("MemcpyFromHost", x, keep=False))
    for axis in (0, -1):
        graph.node("com.microsoft.ExpandDims", x, np.int32(axis))
    graph.node("com.microsoft.GatherND", x, graph.input(np.int32([[0, 2], [-1, 0]])))
    graph.node("com.microsoft.Trilu", x)
    graph.node("com.microsoft.Trilu", x, np.int64(-1), upper=0)
    graph.node("com.microsoft.Pad", x, ints(0, 0, 1, 2, 0, 1, 0, 0), np.float32([7]))
    for mode in ("edge", "reflect"):
        graph.node("com.microsoft.Pad", x, ints(0, 0, 1, 2, 0, 1, 0, 0), mode=mode)
    grid = graph.input(normal(2, 2, 3, 2), ["B", 2, 3, 2])
    graph.node("com.microsoft.GridSample", x, grid)
    graph.node("com.microsoft.GridSample", x, grid, mode="bicubic", padding_mode="border", align_corners=1)
    graph.node("com.microsoft.GridSample", x, grid, mode="nearest", padding_mode="reflection")
    graph.node("com.microsoft.Range", np.int64(1), graph.node("Size", x, keep=False))
    graph.node("com.microsoft.Range", np.float32(2), np.float32(-1), np.float32(-0.5))
    graph.node("com.microsoft.Unique", graph.input(np.float32([3, 1, 3, 2, 1, 3])), outputs=3)
    assert_right_at(graph, {"B": [1, 2]})


def test_matrices():
    graph = Graph()
    for dtype in (np.float32, np.float64):
        rows = graph.input(normal(5, 7, dtype=dtype), ["N", 7])
        for metric in ("sqeuclidean", "euclidean"):
            graph.node("com.microsoft.CDist", rows, normal(3, 7, dtype=dtype), metric=metric)
        needs_pivoting = (normal(2, 4, 4) / 4 + np.eye(4)[::-1]) * (1 - np.eye(4))
        graph.node("com.microsoft.Inverse", graph.input(needs_pivoting.astype(dtype), ["N", 4, 4]))
    a, b = (np.int16(3000 * normal(*shape)) for shape in [(2, 3, 9), (9, 20)])
    graph.node("com.microsoft.MatMulInteger16", graph.input(a, ["N", 3, 9]), b)
    assert_right_at(graph, {"N": [1, 5]})


def test_pools():
    graph = Graph()
    windows = [{"pads": [1, 0, 1, 1], "strides": [2, 1]}, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}]
    for dtype, window in product(
        [np.uint8, np.int8], [*windows, {"ceil_mode": 1, "strides": [2, 2], "dilations": [1, 2]}]
    ):
        graph.node("com.microsoft.NhwcMaxPool", graph.input(codes(dtype, 2, 6, 7, 3)), kernel_shape=[3, 2], **window)

    def masked(shape, planes, **attributes):
        mask = np.int32(normal(*planes, *shape[2:]) > -0.7)
        mask.flat[0] = 0
        graph.node("com.microsoft.MaxpoolWithMask", graph.input(normal(*shape)), graph.input(mask), **attributes)

    for planes, window in product([(1, 1), (2, 4)], windows):
        masked((2, 4, 5, 7), planes, kernel_shape=[2, 3], **window)
    masked((1, 2, 9), (1, 2), kernel_shape=[3])
    masked((1, 1, 40), (1, 1), kernel_shape=[32])
    masked((1, 2, 3, 4, 5), (1, 1), kernel_shape=[2, 2, 3])
    assert_right(graph.model(), graph.feeds)


def test_crops_inside_and_beyond_the_image():
    graph = Graph()
    regions = np.float32([[0, 0, 1, 1], [0.1, 0.7, 0.8, 0.15], [-0.3, 0.4, 0.6, 1.4], [0.33, 0.33, 0.33, 0.33]])
    inputs = graph.input(normal(2, 3, 6, 9)), graph.input(regions, ["R", 4]), graph.input(np.int32([1, 0, 1]), ["R"])
    for mode, size in product(["bilinear", "nearest"], [[4, 7], [1, 3]]):
        graph.node("com.microsoft.CropAndResize", *inputs, np.int32(size), mode=mode, extrapolation_value=9.0)
    assert_right_at(graph, {"R": [1, 4]})


@pytest.mark.parametrize(
    ("message", "op", "inputs"),
    [
        ("must be int32 or int64", "ExpandDims", [[normal(2)], normal()]),
        ("must be int32 or int64", "GatherND", [[normal(2)], normal(1)]),
        ("numbers of one type", "Range", [np.int64(0), np.float32(3)]),
        ("rows and columns must be equal", "Inverse", [[normal(2, 3)]]),
        ("the factors must be int16", "MatMulInteger16", [[normal(2, 2)], normal(2, 2)]),
    ],
)
def test_refusals(message, op, inputs):
    assert_refused(InvalidModel, message, f"com.microsoft.{op}", *inputs)
