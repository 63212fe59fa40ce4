import numpy as np

from compiler.errors import InvalidModel, UnsupportedOps
from tests.support.expecting import assert_refused
from tests.support.graphs import Graph, normal
from tests.support.quantised import codes, scales, weights
from tests.support.ranges import assert_right_at

ATTENTION, MULTI_HEAD = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"
W, BIAS = normal(6, 24) / 3, normal(24)


def flags(*shape):
    return (normal(*shape) > -0.5).astype(np.int32)


def test_every_kind_of_mask():
    graph = Graph()
    x = graph.input(normal(2, 5, 6), ["B", "T", 6])
    for mask in [
        None,
        graph.input(flags(2, 5), ["B", "T"]),
        graph.input(flags(2, 5, 5), ["B", "T", "T"]),
        graph.input(np.int32([3, 1]), ["B"]),
        graph.input(np.int32([5, 4, 2, 0]), ["twice_B"]),
        graph.input(np.int32([0, 1]), ["B", 1]),
    ]:
        graph.node(ATTENTION, x, W, BIAS, mask, num_heads=2, mask_filter_value=-3.0)
    keys = graph.input(flags(2, 5) | np.int32([1, 0, 0, 0, 0]), ["B", "T"])
    graph.node(ATTENTION, x, W, BIAS, keys, num_heads=4, unidirectional=1, scale=0.3)
    bias = graph.input(normal(2, 5, 5), [1, 2, "T", "T"])
    graph.node(ATTENTION, x, W[:, :20], BIAS[:20], None, None, bias, num_heads=2, qkv_hidden_sizes=[8, 8, 4])
    quantised = graph.input(codes(np.uint8, 2, 5, 6), ["B", "T", 6]), weights(6, 24), BIAS, scales() / 8, scales(24) / 4
    graph.node("com.microsoft.QAttention", *quantised, keys, np.uint8(120), weights(24) // 8, num_heads=2)
    assert_right_at(graph, {"B": [1, 2], "twice_B": [2, 4], "T": [1, 5]})


def test_the_past_comes_before_the_queries_and_may_be_empty():
    graph = Graph()
    x, past = graph.input(normal(2, 3, 6), [2, "T", 6]), graph.input(normal(2, 2, 2, 5, 4), [2, 2, 2, "P", 4])
    graph.node(ATTENTION, x, W, BIAS, None, past, num_heads=2, unidirectional=1, outputs=2)
    q, k, v = (graph.input(normal(2, 3, 8, seed=seed), [2, "T", 8]) for seed in range(3))
    pasts = [graph.input(normal(2, 2, 5, 4, seed=seed), [2, 2, "P", 4]) for seed in range(2)]
    graph.node(MULTI_HEAD, q, k, v, BIAS, None, None, *pasts, num_heads=2, unidirectional=1, outputs=3)
    assert_right_at(graph, {"T": [3, 1, 2], "P": [0, 3, 5]})


def test_attention_across_sequences():
    graph = Graph()
    q, k, v = (graph.input(normal(2, 5, width, seed=n), [2, "TKK"[n], width]) for n, width in enumerate([8, 8, 12]))
    mask, bias = graph.input(flags(2, 5), [2, "K"]), graph.input(normal(2, 5, 5), [2, 1, "T", "K"])
    graph.node(MULTI_HEAD, q, k, v, num_heads=2)
    graph.node(MULTI_HEAD, q, k, v, normal(28), mask, bias, num_heads=4, scale=0.3)
    graph.node(MULTI_HEAD, q, k, v, None, None, bias, num_heads=2, unidirectional=1)
    in_heads = [graph.input(normal(2, 2, 5, 4, seed=seed), [2, 2, "K", 4]) for seed in range(2)]
    graph.node(MULTI_HEAD, q, *in_heads, BIAS, mask, num_heads=2)
    assert_right_at(graph, {"T": [1, 4, 3], "K": [5, 4, 7]})


def test_refusals():
    x = [normal(2, 5, 6)]
    assert_refused(InvalidModel, "8 features do not divide into 3 heads", ATTENTION, x, W, BIAS, num_heads=3)
    assert_refused(InvalidModel, r"mask of keys has shape \[2, 4\]", ATTENTION, x, W, BIAS, flags(2, 4), num_heads=2)
    assert_refused(
        UnsupportedOps, r"mask has shape \[2, 1, 5, 5\]", ATTENTION, x, W, BIAS, flags(2, 1, 5, 5), num_heads=2
    )
    assert_refused(UnsupportedOps, "do_rotary", ATTENTION, x, W, BIAS, num_heads=2, do_rotary=1)
    assert_refused(UnsupportedOps, "packed in one tensor", MULTI_HEAD, [normal(2, 5, 2, 3, 4)], num_heads=2)
