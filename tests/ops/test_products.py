from random import Random

import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at


def naive_matmul(a, b):
    left, right = np.atleast_2d(a).astype(np.float64), b[:, None] if b.ndim == 1 else b
    y = (left[..., None] * right[..., None, :, :]).sum(-2)
    return y.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)).astype(a.dtype)


@pytest.mark.parametrize("seed", range(2))
def test_random_products_match_a_plain_sum(seed):
    random, cases = Random(seed), Cases()

    def stacked(batch):
        return [random.choice([extent, extent, 1]) for extent in batch[random.randint(0, len(batch)) :]]

    for _ in range(20):
        rows, depth, columns = (random.choice([1, 2, 5, 7, 16, 33, 70]) for _ in range(3))
        batch = [random.randint(2, 3) for _ in range(random.randint(0, 2))]
        a = normal(*([depth] if random.random() < 0.15 else [*stacked(batch), rows, depth]))
        b = normal(*([depth] if random.random() < 0.15 else [*stacked(batch), depth, columns]), seed=1)
        cases.expect(naive_matmul(a, b), "MatMul", [a], random.choice([b, [b]]))
    cases.check()


def test_gemm_broadcasts_its_bias_every_way():
    cases, a, b = Cases(), normal(3, 5), normal(5, 3)
    for number, shape in enumerate([(), (1,), (3,), (1, 3), (3, 1), (1, 1), (3, 3)]):
        c, trans_a, trans_b = normal(*shape), number % 2, number // 2 % 2
        operands = [a.T if trans_a else a], b.T if trans_b else b, c
        cases.expect(0.5 * a @ b - 2 * c, "Gemm", *operands, alpha=0.5, beta=-2.0, transA=trans_a, transB=trans_b)
    cases.expect(a @ b, "Gemm", [a], b, [np.float32([np.nan, np.inf, 1])], beta=0.0)
    cases.expect(np.full((3, 3), 4, np.float32), "Gemm", [a[:, :0]], [b[:0]], np.float32(4))
    cases.check()


def test_other_types_and_ranks():
    cases, a, b = Cases(29), normal(2, 5, 3), normal(4, 5)
    cases.expect(a.swapaxes(1, 2) @ b.T + b[:, 0], "Gemm", [a], b, b[:, 0], transA=1, transB=1)
    cases.expect(b @ b[0], "Gemm", [b[0]], b, transA=1, transB=1)
    large = np.array([[2**53 + 1, 1]], np.int64)
    cases.expect(np.array([[3 * 2**53 + 5]]), "MatMul", [large], np.array([[3], [2]]))
    cases.expect(np.array([[3 * 2**53 + 6]]), "Gemm", [large], np.array([[3], [2]]), np.array([1]))
    ones = np.ones((1, 3000), np.float16)  # A sum kept in float16 would stop at 2048.
    cases.expect(np.float16([[3000]]), "MatMul", [ones], ones.T)
    cases.expect(np.float32([[np.nan, np.inf]]), "MatMul", [np.float32([[np.inf, 1]])], np.float32([[0, 1], [1, 1]]))
    cases.check()


def test_ranged_products():
    graph = Graph()
    a = graph.input(normal(2, 9, 12), ["B", "M", 12])
    graph.node("MatMul", a, normal(12, 20))
    scores = graph.node("MatMul", a, graph.input(normal(2, 12, 7), ["B", 12, "K"]))
    graph.node("MatMul", scores, graph.input(normal(7, 5), ["K", 5]))
    graph.node("Gemm", graph.input(normal(9, 12), ["M", 12]), normal(5, 12), graph.input(normal(9), ["M", 1]), transB=1)
    assert_right_at(graph, {"B": [1, 2, 3], "M": [1, 13, 40], "K": [1, 35, 6]})


def test_factors_that_do_not_fit_are_refused():
    assert_refused(InvalidModel, "inner sizes .* are 3 and 4", "MatMul", [normal(2, 3)], normal(4, 2))
    assert_refused(InvalidModel, "do not broadcast", "MatMul", [normal(2, 3, 3)], normal(3, 3, 3))
    assert_refused(InvalidModel, "ranks 3 and 2", "Gemm", [normal(2, 2, 3)], normal(3, 2))
    assert_refused(InvalidModel, r"C has shape \[2, 2\]", "Gemm", [normal(1, 3)], normal(3, 2), normal(2, 2))
