"""Every config that `candidates` lists is right, and not only the one that the cost model prefers."""

import random

import numpy as np
import pytest

from compiler.schedule.cpu.contraction.tiling import Tiling
from compiler.schedule.cpu.groups import RowBlocks
from compiler.schedule.cpu.sweep import Sweep
from tests.support.configs import chosen_at_random
from tests.support.graphs import Graph, normal
from tests.support.kernels import runnable
from tests.support.quantised import codes
from tests.support.ranges import assert_right_at

SIZES = {"n": [1, 6, 13]}


def random_kernels(seed, count=2):
    """Products, convolutions and reductions of random shapes, each on inputs of its own."""
    graph, chance = Graph(), random.Random(seed)

    def size(most):
        return chance.choice([chance.randint(1, most), 16 * chance.randint(1, max(most // 16, 1))])

    def operand(*shape):
        return graph.input(normal(*(13 if x == "n" else x for x in shape), seed=len(graph.feeds)), shape)

    for _ in range(count):
        rows, k, n = chance.choice(["n", size(70)]), size(600), size(80)
        half = graph.node("Cast", normal(k, n, dtype=np.float16), to=1, keep=False)
        graph.node("Relu", graph.node("MatMul", operand(rows, k), chance.choice([normal(k, n), half]), keep=False))
        graph.node("MatMul", operand(2, rows, k := size(40)), operand(2, k, n))
        graph.node("MatMulInteger", graph.input(codes(np.uint8, 9, k)), codes(np.int8, k, n))

        channels, taps, is_depthwise = size(24), chance.choice([1, 2, 3]), chance.random() < 0.4
        image = operand(1, channels, chance.choice(["n", size(12)]), size(12))
        filters = normal(channels, 1, taps, taps) if is_depthwise else normal(size(40), channels, taps, taps)
        options = {"pads": [1] * 4, "strides": [chance.randint(1, 2)] * 2, "group": channels if is_depthwise else 1}
        convolved = graph.node("Conv", image, filters, keep=False, **options)
        graph.node("MaxPool", convolved, kernel_shape=[3, 3], pads=[1] * 4)

        x = operand("n", size(9), size(300))
        graph.node(chance.choice(["ReduceSum", "ReduceMax", "ReduceMean"]), x, chance.sample(range(3), 2))
        graph.node(chance.choice(["ArgMax", "ArgMin"]), x, axis=chance.randrange(3))
        graph.node("ReduceSum", operand(size(3), 9000), [1])
    scores = graph.node("MatMul", operand(2, rows := chance.randint(8, 60), 16), operand(2, 16, rows), keep=False)
    graph.node("MatMul", graph.node("Softmax", scores, keep=False), operand(2, rows, 24))
    return graph


@pytest.mark.parametrize(("seed", "preset"), [(0, "x86-64-v2"), (1, "x86-64-v3"), (2, "x86-64-v4")])
def test_any_config_is_right(seed, preset):
    with chosen_at_random(seed) as picked:
        assert_right_at(random_kernels(seed), SIZES, target=runnable(preset).describe())
    assert {Tiling, Sweep, RowBlocks} <= set(map(type, picked))
