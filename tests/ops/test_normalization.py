import numpy as np

from compiler.errors import InvalidModel, UnsupportedOps
from compiler.verify.compare import Limits
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right


def standardised(x, axes):
    wide = x.astype(np.float64)
    return ((wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)).astype(x.dtype)


def test_ranged_operands():
    graph = Graph(23)
    x = graph.input(normal(2, 6, 9, 5), ["N", 6, "H", 5])
    scale, bias = normal(6), normal(6, seed=1)
    graph.node("InstanceNormalization", x, scale, bias, epsilon=0.1)
    graph.node("GroupNormalization", x, scale, bias, num_groups=3)
    graph.node("BatchNormalization", x, scale, bias, normal(6, seed=2), abs(normal(6, seed=3)))
    graph.node("LayerNormalization", x, normal(5), normal(5, seed=1), outputs=3)
    graph.node("RMSNormalization", x, normal(5), axis=2)
    graph.node("MeanVarianceNormalization", x, axes=[1, 2, 3])
    for axis, p in [(1, 1), (-2, 2)]:
        graph.node("LpNormalization", x, axis=axis, p=p)
        graph.node("Softmax", x, axis=axis)
        graph.node("LogSoftmax", x, axis=axis)
    graph.node("LRN", x, size=3, alpha=0.5)
    graph.node("LRN", x, size=5, alpha=0.5, beta=0.6, bias=2.0)
    assert_right_at(graph, {"N": [1, 2, 3], "H": [1, 7, 20]})


def test_a_large_mean_does_not_drown_the_variance():
    cases, x = Cases(), np.float32([[[1, -1, 3, -3], [2, 0, 0, -2]]]) + 10000
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    cases.expect(standardised(x, 2), "LayerNormalization", [x], np.ones(4, np.float32))
    cases.expect(standardised(x, 2), "InstanceNormalization", [x], ones, zeros)
    cases.expect(standardised(x, (1, 2)), "GroupNormalization", [x], ones, zeros, num_groups=1)
    cases.expect(standardised(x, 2), "MeanVarianceNormalization", [x], axes=[2])
    cases.check()


def test_float16_has_its_statistics_in_float32():
    cases, x = Cases(23), np.float16([[[300, -300, 300, -300]]])  # Its squares overflow float16.
    ones = np.ones(4, np.float16)
    cases.expect(np.sign(x), "RMSNormalization", [x], ones)
    cases.expect(np.sign(x).astype(np.float32), "RMSNormalization", [x], ones.astype(np.float32))
    cases.expect(np.sign(x), "LayerNormalization", [x], ones)
    cases.expect(np.sign(x), "InstanceNormalization", [x], ones[:1], ones[:1] * 0)
    cases.expect(np.sign(x) / 2, "LpNormalization", [x])
    cases.check(limits=Limits(rtol=1e-3, atol=0))


def test_nan_infinity_and_zero():
    cases, inf, nan = Cases(), np.inf, np.nan
    rows = np.float32([[-inf, -inf, -inf], [0, -inf, 0], [1, nan, 2], [1e4, -1e4, 1e4], [inf, 0, 0]])
    shares = np.float32([[nan] * 3, [0.5, 0, 0.5], [nan] * 3, [0.5, 0, 0.5], [nan] * 3])
    cases.expect(shares, "Softmax", [rows])
    cases.expect(shares.T, "Softmax", [rows.T], axis=0)
    cases.expect(np.float32([[nan] * 3, [-np.log(2), -inf, -np.log(2)], [nan] * 3]), "LogSoftmax", [rows[:3]])
    cases.expect(np.full((1, 40), nan, np.float32), "Softmax", [np.full((1, 40), -inf, np.float32)])
    x = np.float32([[0, 0], [3, 4], [nan, 1]])
    cases.expect(np.float32([[0, 0], [0.6, 0.8], [nan, nan]]), "LpNormalization", [x])
    cases.check()


def test_even_windows_vectors_and_training_mode():
    cases, x = Cases(), np.float32([1, 2, 3]).reshape(1, 3, 1)
    squares = np.float32([5, 13, 9]).reshape(x.shape)
    cases.expect(x / (1 + squares), "LRN", [x], size=2, alpha=2.0, beta=1.0)
    one = np.ones(1, np.float32)
    cases.expect(x.ravel() + 2, "BatchNormalization", [x.ravel()], 2 * one, 3 * one, one, 4 * one, epsilon=0.0)
    batch, ones = normal(4, 3, 5), np.ones(3, np.float32)
    want = standardised(batch, (0, 2)) + 1, 0.75 + batch.mean((0, 2)) / 4, 0.75 + batch.var((0, 2)) / 4
    cases.expect(want, "BatchNormalization", [batch], ones, ones, ones, ones, training_mode=1, momentum=0.75)
    cases.check()


def test_group_normalization_once_scaled_whole_groups():
    cases, x = Cases(18), normal(2, 4, 3)
    want = standardised(x.reshape(2, 2, 6), 2) * np.float32([[2], [3]]) + np.float32([[5], [7]])
    cases.expect(want.reshape(x.shape), "GroupNormalization", [x], np.float32([2, 3]), np.float32([5, 7]), num_groups=2)
    cases.check()


def test_the_meanings_of_opset_7():
    graph = Graph(7)
    x = graph.input(normal(2, 3, 4))
    graph.node("Softmax", x)
    graph.node("LogSoftmax", x, axis=0)
    graph.node("BatchNormalization", x, *(abs(normal(3, 4, seed=seed)) for seed in range(4)), spatial=0)
    assert_right(graph.model(), graph.feeds)


def test_refusals():
    x, v = [normal(2, 6, 3)], normal(6)
    assert_refused(InvalidModel, "6 channels do not divide into 4", "GroupNormalization", x, v, v, num_groups=4)
    assert_refused(InvalidModel, r"must have shape \[6\], but has \[5\]", "InstanceNormalization", x, v, v[:5])
    assert_refused(InvalidModel, "p is 3", "LpNormalization", x, p=3)
    assert_refused(UnsupportedOps, "for inference", "BatchNormalization", x, v, v, v, v, opset=9, outputs=5)
