"""A weight that is stored narrow stays so, however its widening is spelt. `tests/devices` runs these on devices too."""

import json

import ml_dtypes
import numpy as np
import pytest

from tests.support.decoders import quantised
from tests.support.graphs import Graph, normal
from tests.support.kernels import runnable
from tests.support.quantised import codes
from tests.support.ranges import cases_at
from tests.support.running import assert_same, bundle, loaded, oracle, placement_in

K, N, BLOCK = 256, 200, 32
FLOAT = 1


def float16(graph, x):
    return graph.node("MatMul", x, graph.node("Cast", normal(K, N, dtype=np.float16), to=FLOAT, keep=False)), 2 * K * N


def blocked_int8(graph, x):
    scales = np.abs(normal(K // BLOCK, N)) / 100
    w = graph.node("DequantizeLinear", codes(np.int8, K, N), scales, axis=0, block_size=BLOCK, keep=False)
    return graph.node("MatMul", x, w), K * N + scales.nbytes


def nibbles(graph):
    """Two values in each byte, as MatMulNBits has them, in blocks along K."""
    packed = graph.node("Identity", codes(np.uint8, N, K // BLOCK, BLOCK // 2, 1), keep=False)
    low = graph.node("BitwiseAnd", packed, np.uint8(15), keep=False)
    high = graph.node("BitShift", packed, np.uint8(4), direction="RIGHT", keep=False)
    return graph.node("Reshape", graph.node("Concat", low, high, axis=3, keep=False), [N, -1, BLOCK], keep=False)


def scaled_product(graph, x, levels):
    scales = np.abs(normal(N, K // BLOCK, 1)) / 10
    w = graph.node("Reshape", graph.node("Mul", levels, scales, keep=False), [N, K], keep=False)
    return graph.node("Gemm", x, w, transB=1), K * N // 2 + scales.nbytes


def four_bits(graph, x):
    levels = graph.node("Cast", nibbles(graph), to=FLOAT, keep=False)
    return scaled_product(graph, x, graph.node("Sub", levels, np.float32(8), keep=False))


def code_book(graph, x):
    positions = graph.node("Cast", nibbles(graph), to=6, keep=False)
    return scaled_product(graph, x, graph.node("Gather", normal(16), positions, keep=False))


def blocked_int4(graph, x):
    weights, scales = (codes(np.int8, K, N) >> 4).astype(ml_dtypes.int4), np.abs(normal(K // BLOCK, N))
    w = graph.node("DequantizeLinear", weights, scales, axis=0, block_size=BLOCK, keep=False)
    return graph.node("MatMul", x, w), K * N // 2 + scales.nbytes


def matmul_n_bits(graph, x):
    weights, scales = quantised(N, K)
    y = graph.node("com.microsoft.MatMulNBits", x, weights, scales, K=K, N=N, block_size=BLOCK)
    return y, weights.nbytes + scales.nbytes


COMPOSITIONS = [float16, blocked_int8, four_bits, code_book, blocked_int4, matmul_n_bits]


def assert_stays_narrow(compose, rows, **spec):
    graph = Graph()
    _, narrow_bytes = compose(graph, graph.input(normal(max(rows), K), ["rows", K]))
    cases, dims = cases_at(graph, {"rows": rows})
    with bundle(graph.model(), dims=dims, **spec) as out, loaded(out) as library:
        for feeds in cases:
            want = oracle(graph.model(), feeds)
            assert_same(dict(zip(want, library.run(None, feeds))), want)
        kernels = [
            kernel for kernel in placement_in(out).kernels if not kernel.name.partition("_")[2].startswith("copy")
        ]
        memory = json.loads((out / "manifest.json").read_bytes())["memory"]
        # The last panel is padded, and each section of the file begins a page.
        assert (out / "weights.bin").stat().st_size < 1.3 * narrow_bytes + 3 * 4096
    assert len(kernels) == 1 and kernels[0].intrinsics
    return memory


@pytest.mark.parametrize("compose", COMPOSITIONS)
@pytest.mark.parametrize(("rows", "preset"), [([1], "x86-64-v4"), ([1, 7, 60], "x86-64-v3")])
def test_a_product_reads_the_narrow_weight(compose, rows, preset):
    assert assert_stays_narrow(compose, rows, target=runnable(preset).describe())["arena_bytes"] == 0
