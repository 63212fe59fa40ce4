from itertools import product
from random import Random

import numpy as np

from compiler.errors import InvalidModel
from compiler.ir.dtypes import DType
from compiler.ir.loops import LoopFunction
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.quantised import codes, scales, weights
from tests.support.ranges import assert_right_at
from tests.support.running import imported
from tests.support.windows import naive_conv, random_problem

PAIRS = list(product([np.uint8, np.int8], repeat=2))


def test_matrix_products_are_exact_over_the_whole_range():
    cases = Cases()
    for left, right in PAIRS:
        a, b = codes(left, 2, 7, 67), codes(right, 67, 19)
        a[0, 0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).min or 255
        cases.expect(a.astype(np.int32) @ b, "MatMulInteger", [a], b)
        rows, columns = codes(left, 7), codes(right, 19)
        want = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
        cases.expect(want, "MatMulInteger", [a], [b], [rows], columns)
    a, b = codes(np.uint8, 9), codes(np.int8, 9, 4)
    cases.expect(a @ (b.astype(np.int32) + 3), "MatMulInteger", [a], b, None, np.int8([-3]))
    cases.check()


def test_random_convolutions_pad_with_the_zero_point():
    random, cases = Random(0), Cases()
    for left, right in PAIRS * 3:
        problem, group = random_problem(random), random.choice([1, 1, 3])
        depth, filters = random.choice([1, 3, 8]), group * random.choice([1, 2, 17])
        x, w = codes(left, 2, group * depth, *problem.image), codes(right, filters, depth, *problem.kernel)
        x_zero, w_zero = codes(left), codes(right, *random.choice([(), (filters,)]))
        centred = x.astype(np.int32) - x_zero, (w.astype(np.int32).T - w_zero).T
        want = naive_conv(problem, *centred).astype(np.int32)
        cases.expect(want, "ConvInteger", [x], w, [x_zero], w_zero, group=group, **problem.attributes)
    cases.check()


def test_requantised_products_round_as_onnxruntime_does():
    graph = Graph()
    for dtype, channels in [(np.uint8, (6,)), (np.int8, ())]:
        grid, out = (scales(), dtype(7)), (np.float32(0.7), dtype(101))
        w_grid, bias = (scales(*channels, seed=1), np.zeros(channels, np.int8)), codes(np.int16, 6).astype(np.int32)
        a, x = graph.input(codes(dtype, 5, 12), ["N", 12]), graph.input(codes(dtype, 2, 4, 7, 4), ["N", 4, "H", 4])
        graph.node("QLinearMatMul", a, *grid, weights(12, 6), *w_grid, *out)
        graph.node("com.microsoft.QGemm", a, *grid, weights(6, 12), *w_grid, bias, *out, transB=1, alpha=0.75)
        graph.node("com.microsoft.QGemm", a, *grid, weights(12, 6), *w_grid)
        graph.node("QLinearConv", x, *grid, weights(6, 2, 3, 3), *w_grid, *out, bias, group=2, pads=[1, 1, 1, 1])
        graph.node("com.microsoft.QLinearConv", x, *grid, weights(6, 4, 2, 1), *w_grid, *out, channels_last=1)
        graph.node(
            "com.microsoft.MatMulIntegerToFloat", a, weights(12, 6), grid[0], w_grid[0], grid[1], None, normal(6)
        )
    real = graph.input(normal(5, 3, 12), ["N", 3, 12])
    graph.node("com.microsoft.DynamicQuantizeMatMul", real, weights(12, 6), scales(6), weights(6), normal(6))
    assert_right_at(graph, {"N": [1, 5], "H": [1, 7]})


def test_a_quantised_convolution_is_one_contraction_in_int32():
    graph, grid = Graph(), (scales(), np.uint8(3))
    graph.node("QLinearConv", graph.input(codes(np.uint8, 1, 4, 5)), *grid, codes(np.uint8, 2, 4, 3), *grid, *grid)
    stages = [step.compute for step in imported(graph.model()).main.expand().steps if isinstance(step, LoopFunction)]
    (total,) = [stage.reduction for stage in stages if stage.reduction is not None]
    assert (total.op, total.body.op, total.dtype) == ("add", "mul", DType.INT32)


def test_refusals():
    a, b, grid = [codes(np.uint8, 2, 3)], weights(3, 4), (scales(), np.uint8(0))
    assert_refused(InvalidModel, r"for the columns has shape \[3\]", "MatMulInteger", a, b, None, weights(3))
    assert_refused(InvalidModel, "must be int8, but one is uint8", "com.microsoft.QGemm", a, *grid, b, *grid)
    assert_refused(InvalidModel, "must be uint8 or int8", "com.microsoft.QGemm", [normal(2, 3)], *grid, b, scales())
