"""The epilogues of quantised networks: folded scales, packed bytes, and what is stored between kernels."""

import numpy as np
import onnxruntime
import pytest

from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply
from compiler.ir.traverse import find
from compiler.verify.compare import Limits
from tests.support.graphs import Graph, normal
from tests.support.kernels import runnable, scheduled_as
from tests.support.lowering import stages_for
from tests.support.quantised import codes, scales, weights
from tests.support.running import assert_right, compiled

EXACT = Limits(rtol=0, atol=0)


def fused(graph):
    return stages_for("x86-64-v4-vnni", graph.model())


def divides(stage):
    return any(node.op == "div" for node in find(stage.compute.value, Apply))


def real(graph, x, scale, zero):
    return graph.node("DequantizeLinear", x, np.float32(scale), zero, keep=False)


def channels_last(graph, x):
    """Gives out a copy of the image, so that the image itself may lie as its convolution writes it."""
    graph.node("Transpose", x, perm=[0, 2, 3, 1])


def convolved(graph, x, x_scale, w, w_scale, bias, **attributes):
    """A Conv with its constants as a quantiser writes them."""
    filters = graph.node("DequantizeLinear", w, w_scale, axis=0, keep=False)
    bias = graph.node("DequantizeLinear", bias, np.float32(x_scale) * w_scale, axis=0, keep=False)
    return graph.node("Conv", x, filters, bias, keep=False, **attributes)


@pytest.mark.parametrize("preset", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "plain C"])
def test_packed_bytes_round_and_saturate_as_single_ones_do(preset, monkeypatch):
    """A factor for each column keeps the lines at a fixed length, for which up to four registers are packed."""
    special = [np.nan, np.inf, -np.inf, 3e9, -3e9, 40000, -40000, 32767, -32768, 0.5, 1.5, -0.5, -1.5, 254.5, -128.5]
    graph, want = Graph(), []
    for width, zero in (64, np.uint8(7)), (70, np.int8(-3)), (32, np.uint8(0)), (19, np.int8(127)), (8, np.uint8(255)):
        x = np.rint(normal(23, width) * 300) / 2
        x.flat[::7] = np.resize(special, x.flat[::7].size)
        moved = graph.node("Mul", graph.input(x), graph.input(np.ones(width, np.float32)), keep=False)
        graph.node("QuantizeLinear", moved, np.float32(1), graph.input(zero) if width == 70 else zero)
        ends = np.iinfo(zero.dtype)
        want.append(np.clip(np.nan_to_num(np.rint(x) + zero, nan=-1e9), ends.min, ends.max).astype(zero.dtype))
    if preset == "plain C":  # It has AVX-512's vectors, and none of its instructions.
        scheduled_as("x86-64-v4", monkeypatch)
    target = runnable("x86-64-v2" if preset == "plain C" else preset)
    assert_right(graph.model(), graph.feeds, want=want, limits=EXACT, target=target.describe())


def test_a_sum_of_bytes_gives_the_models_own_integer_in_every_case():
    """With the scales 0.1 and 0.2, every other case is a tie that the rounding of floats decides."""
    graph, random = Graph(), np.random.default_rng(0)
    cases = [(*random.uniform(0.02, 0.1, 3), dtype, n % 3 == 0) for n, dtype in enumerate([np.uint8, np.int8] * 4)]
    for n, (first, second, step, dtype, has_relu) in enumerate([*cases, (0.1, 0.1, 0.2, np.uint8, False)]):
        a, b = (graph.input(x.astype(dtype)) for x in np.indices((256, 256)))
        zeros = codes(dtype, 3, seed=n)
        total = graph.node("Add", real(graph, a, first, zeros[0]), real(graph, b, second, zeros[1]), keep=False)
        total = graph.node("Relu", total, keep=False) if has_relu else total
        graph.node("QuantizeLinear", total, np.float32(step), zeros[2])
    assert [divides(stage) for stage in fused(graph)] == [False] * len(cases) + [True]
    assert_right(graph.model(), graph.feeds, limits=EXACT)


def test_a_convolution_rounds_as_onnxruntimes_fused_one_does():
    """The second model is what onnxruntime makes of the first. Its few weights leave the sums small, and ties near."""
    spelt, whole = Graph(), Graph()
    x, w, w_scale, bias = codes(np.uint8, 1, 3, 60, 61), weights(70, 3, 3, 3), scales(70), codes(np.int16, 70) // 8
    x_scale, x_zero, scale, zero = np.float32(0.031), np.uint8(119), np.float32(0.17), np.uint8(101)
    y = convolved(spelt, real(spelt, spelt.input(x), x_scale, x_zero), x_scale, w, w_scale, bias.astype(np.int32))
    channels_last(spelt, spelt.node("QuantizeLinear", y, scale, zero, keep=False))
    operands = x_scale, x_zero, w, w_scale, np.zeros(70, np.int8), scale, zero, bias.astype(np.int32)
    channels_last(whole, whole.node("QLinearConv", whole.input(x), *operands, keep=False))
    want = onnxruntime.InferenceSession(whole.model().SerializeToString()).run(None, whole.feeds)
    assert not any(map(divides, fused(spelt)))
    with compiled(spelt.model()) as library:
        np.testing.assert_array_equal(library.run(None, spelt.feeds)[0], want[0])


def test_a_residual_block_stores_only_bytes():
    """Scales are powers of two, so that the oracle's floats are exact too."""
    graph, x = Graph(), codes(np.int8, 1, 8, 9, 9)

    def requantised(y, scale, zero):
        return real(graph, graph.node("QuantizeLinear", y, np.float32(scale), zero, keep=False), scale, zero)

    def layer(y, scale, seed):
        w_scale, bias = np.full(8, 2.0**-8, np.float32), codes(np.int8, 8, seed=seed).astype(np.int32)
        return convolved(graph, y, scale, weights(8, 8, 1, 1, seed=seed), w_scale, bias)

    y = graph.node(
        "Clip", layer(real(graph, graph.input(x), 0.5, np.int8(3)), 0.5, 0), *np.float32([-7.3, 9]), keep=False
    )
    y = graph.node("MaxPool", requantised(y, 0.25, np.int8(-5)), kernel_shape=[3, 3], pads=[1] * 4, keep=False)
    y = requantised(y, 0.25, np.int8(-5))
    branches = (requantised(layer(y, 0.25, seed), 0.125, np.uint8(90 + seed)) for seed in (1, 2))
    y = graph.node("Add", *branches, keep=False)
    channels_last(graph, graph.node("QuantizeLinear", y, np.float32(0.25), np.uint8(99), keep=False))
    assert {stage.outputs[0].dtype for stage in fused(graph)} <= {DType.UINT8, DType.INT8}
    assert_right(graph.model(), graph.feeds, limits=EXACT)
