"""Attention, however it is spelt, is one kernel that stores no scores."""

import json
from collections import defaultdict

import numpy as np
import pytest

from compiler.schedule.cpu.groups import RowBlocks
from tests.support.configs import recorded
from tests.support.graphs import Graph, normal
from tests.support.kernels import runnable
from tests.support.ranges import cases_at
from tests.support.running import assert_right, bundle


def chains(graph, *cases, **spec):
    """Holds the graph against the oracle, and returns the operators of each chain of products."""
    with recorded() as recording:
        placement = assert_right(graph.model(), *cases or [graph.feeds], **spec)
    found = defaultdict(list)
    for node in placement.nodes:
        for launch in recording.launches[node.name]:
            if isinstance(launch.facts.config, RowBlocks):
                found[launch].append(node.op)
    return list(found.values())


def attention(graph, between, *, queries=37, keys=45, shape=None):
    q = graph.input(normal(2, 3, queries, 24), shape and [2, 3, shape[0], 24])
    k, v = (graph.input(normal(2, 3, keys, 24, seed=seed), shape and [2, 3, shape[1], 24]) for seed in (1, 2))
    scores = graph.node("MatMul", q, graph.node("Transpose", k, perm=[0, 1, 3, 2], keep=False), keep=False)
    graph.node("MatMul", between(graph, scores), v)


def plain(graph, scores):
    return graph.node("Softmax", graph.node("Div", scores, np.float32(5), keep=False), keep=False)


def added_mask(graph, scores):
    return graph.node("Softmax", graph.node("Add", scores, graph.input(normal(2, 1, 1, 45)), keep=False), keep=False)


def hidden_rows(graph, scores):
    """As PyTorch exports it: a row whose keys are all hidden gives zeros, and not NaN."""
    seen = np.tril(np.ones((37, 45), bool), -1)
    shares = graph.node("Softmax", graph.node("Where", seen, scores, np.float32(-np.inf), keep=False), keep=False)
    return graph.node("Where", graph.node("IsNaN", shares, keep=False), np.float32(0), shares, keep=False)


@pytest.mark.parametrize("preset", ["x86-64-v2", "x86-64-v4"])
@pytest.mark.parametrize("between", [plain, added_mask, hidden_rows])
def test_spellings(between, preset):
    attention(graph := Graph(), between)
    assert chains(graph, target=runnable(preset).describe()) == [[node.op_type for node in graph.model().graph.node]]


def test_ranged_queries_and_keys():
    attention(graph := Graph(), plain, shape=["queries", "keys"])
    cases, dims = cases_at(graph, {"queries": [1, 5, 70, 131], "keys": [90, 1, 17, 64]})
    assert len(chains(graph, *cases, dims=dims)) == 1


def test_heads_that_share_their_keys():
    graph = Graph(opset=23)
    q, k, v = (graph.input(normal(1, heads, 40, 16, seed=seed)) for seed, heads in enumerate((6, 2, 2)))
    graph.node("Attention", q, k, v, is_causal=1)
    assert chains(graph) == [["Attention"]]


def test_scores_that_are_an_output_are_stored():
    attention(graph := Graph(), lambda graph, scores: graph.node("Softmax", scores))
    assert not any(ops.count("MatMul") == 2 for ops in chains(graph))


def test_memory_does_not_grow_with_the_square_of_the_length():
    attention(graph := Graph(), plain, queries=1000, keys=1000)
    with bundle(graph.model()) as out:
        scores = 2 * 3 * 1000 * 1000 * 4
        assert json.loads((out / "manifest.json").read_bytes())["memory"]["total_bytes"] < scores / 8
