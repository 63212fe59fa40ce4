"""Operators on weights of a few bits, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from compiler.errors import InvalidModel, UnsupportedOps
from compiler.pipeline import compile_model
from compiler.verify.compare import Limits
from tests.support.decoders import quantised
from tests.support.expecting import Cases, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.kernels import scheduled_as
from tests.support.running import assert_right, assert_same, loaded, oracle, spec_of

NBITS, BNB4, GATHER = (f"com.microsoft.{x}" for x in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"))


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def nibbles(*shape, signed=True):
    return (random_bytes(*shape).astype(np.int8) >> 4).astype(ml_dtypes.int4 if signed else ml_dtypes.uint4)


def test_the_halves_of_a_byte():
    """169 holds 9 and 10, which are 1 and 2 above the zero point. 247 holds NF4's codes for 1 and for 0."""
    cases, ones, half, sizes = (
        Cases(),
        np.ones((1, 16), np.float32),
        np.float32([0.5]),
        {"K": 16, "N": 1, "block_size": 16},
    )
    cases.expect(np.float32([[12]]), NBITS, [ones], np.full((1, 1, 8), 169, np.uint8), half, **sizes)
    cases.expect(np.float32([[4]]), BNB4, [ones], np.full(8, 247, np.uint8), half, quant_type=1, **sizes)
    cases.expect(half[None], NBITS, [ones], np.zeros((0, 1, 8), np.uint8), half[:0], None, None, half, **sizes)
    cases.check()


def test_matmul_n_bits():
    graph = Graph()
    for bits, block, depth, columns in (4, 32, 96, 20), (4, 16, 40, 3), (2, 64, 128, 16), (8, 128, 130, 9):
        x, (w, scales) = graph.input(normal(2, 3, depth)), quantised(columns, depth, block, bits)
        sizes, blocks = {"K": depth, "N": columns, "bits": bits, "block_size": block}, scales.shape[1]
        graph.node(NBITS, x, w, scales.ravel(), None, None, normal(columns), **sizes)
        graph.node(NBITS, x, w, scales, random_bytes(columns, -(-blocks * bits // 8)), **sizes)
    x, (w, scales), sizes = graph.input(normal(64)), quantised(5, 64), {"K": 64, "N": 5, "block_size": 32}
    graph.node(NBITS, x, w, scales, normal(5, 2) + 8, accuracy_level=4, **sizes)
    graph.node(NBITS, x, w, scales, None, np.arange(64, dtype=np.int32) % 2, accuracy_level=4, **sizes)
    graph.node(NBITS, x, graph.input(w), graph.input(scales), **sizes)
    assert_right(graph.model(), graph.feeds)


def test_matmul_n_bits_in_float16():
    graph, (w, scales) = Graph(), quantised(24, 64)
    graph.node(
        NBITS, graph.input(normal(3, 64, dtype=np.float16)), w, scales.astype(np.float16), K=64, N=24, block_size=32
    )
    assert_right(graph.model(), graph.feeds, limits=Limits(2e-3, 1e-3))


def on_a_grid(rows, depth):
    """Values that rounding to int8 leaves alone, in blocks of any size. Each row has a scale of its own."""
    steps = np.random.default_rng(rows).integers(-127, 128, (rows, depth))
    steps[:, ::16] = 127
    return (steps * 0.5 ** np.arange(rows)[:, None].clip(0, 9)).astype(np.float32)


@pytest.mark.parametrize("preset", ["x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni", "aarch64-dotprod"])
def test_rounded_activations_are_summed_exactly(preset, monkeypatch):
    target = scheduled_as(preset, monkeypatch)
    graph = Graph()
    x, short = graph.input(on_a_grid(70, 192), ["M", 192]), graph.input(on_a_grid(3, 40))
    for operand, depth, block, bits, columns in (
        (x, 192, 32, 4, 37),
        (x, 192, 64, 4, 32),
        (short, 40, 32, 4, 5),
        (short, 40, 16, 8, 5),
    ):
        w, scales = quantised(columns, depth, block, bits)
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": 4}
        zeros = None if block == 32 else random_bytes(columns, -(-scales.shape[1] * bits // 8))
        graph.node(NBITS, operand, w, scales, zeros, **sizes)
    others = [graph.feeds | {x: on_a_grid(rows, 192)} for rows in range(1, 9)]
    kernels = assert_right(graph.model(), graph.feeds, *others, target=target.describe()).kernels
    if all(kernel.device == "cpu" for kernel in kernels):  # These tests can also be run on a device.
        assert sum(any("i8u4" in name for name in kernel.intrinsics) for kernel in kernels) == 3


def test_activations_are_rounded_only_at_accuracy_level_4():
    """Beside 127, the value 0.4 is rounded away. Every weight is 1, and a NaN spoils only its own row."""
    cases, x, w = Cases(), np.full((3, 32), 0.4, np.float32), np.full((16, 1, 16), 0x99, np.uint8)
    x[:, 0], x[2] = (127, np.nan, 0), 0
    for level, total in (0, 139.4), (3, 139.4), (4, 127):
        want = np.repeat(np.float32([[total], [np.nan], [0]]), 16, 1)
        cases.expect(want, NBITS, [x], w, np.ones(16, np.float32), K=32, N=16, block_size=32, accuracy_level=level)
    cases.check()


def test_matmul_bnb4():
    graph = Graph()
    for kind, depth, columns in (0, 64, 20), (1, 33, 7):
        w, scales = random_bytes(-(-depth * columns // 2)), normal(-(-depth * columns // 32))
        graph.node(
            BNB4, graph.input(normal(2, 3, depth)), w, scales, K=depth, N=columns, block_size=32, quant_type=kind
        )
    assert_right(graph.model(), graph.feeds)


def test_matmul_bnb4_without_transposing():
    """onnxruntime's kernel transposes all the same, so the weights come from its product with the identity."""
    graph, cases, x = Graph(), Cases(), normal(3, 6)
    weights, sizes = (random_bytes(96), normal(6)), {"K": 32, "N": 6, "block_size": 32, "quant_type": 1}
    name = graph.node(BNB4, graph.input(np.eye(32, dtype=np.float32)), *weights, **sizes)
    cases.expect(x @ oracle(graph.model(), graph.feeds)[name].T, BNB4, [x], *weights, transB=0, **sizes)
    cases.check()


def test_gather_block_quantized():
    graph = Graph()
    rows = graph.input(ints(0, 4, -1, 5, -6, 2).reshape(2, 3))  # Two of these are out of bounds.
    for bits, blocks in (2, 6), (4, 3), (8, 2):
        for zeros in None, random_bytes(5, -(-blocks * bits // 8)):
            graph.node(GATHER, random_bytes(5, 24), rows, normal(5, blocks), zeros, bits=bits, block_size=16)
    graph.node(GATHER, nibbles(5, 35), rows, normal(5, 3), nibbles(5, 3), block_size=16)
    graph.node(GATHER, nibbles(20, 5, signed=False), rows, normal(2, 5), block_size=16, gather_axis=1, quantize_axis=0)
    graph.node(GATHER, normal(5, 8).astype(ml_dtypes.float8_e4m3fn), rows, normal(1, 1), block_size=0)
    assert_right(graph.model(), graph.feeds)


def test_tensors_of_4_bits_are_verified_from_external_data(tmp_path):
    graph = Graph()
    x = graph.input(normal(3, 65))
    for signed in True, False:
        zeros = nibbles(3, 33, signed=signed)
        weights = graph.node(
            "DequantizeLinear", nibbles(65, 33, signed=signed), normal(3, 33), zeros, axis=0, block_size=32, keep=False
        )
        y = graph.node("MatMul", x, weights)
        codes = graph.node("QuantizeLinear", y, np.float32(9), zeros[0, 0])
        graph.node("DequantizeLinear", codes, np.float32(2), zeros[0, 0])
    graph.node("DequantizeLinear", graph.input(nibbles(7)), np.float32(2))
    want, out = oracle(graph.model(), graph.feeds), tmp_path / "bundle"
    onnx.save(graph.model(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=100)
    out.mkdir()
    compile_model(tmp_path / "model.onnx", spec_of(require={"verified": "any"}), out)
    with loaded(out) as library:
        assert_same(dict(zip(want, library.run(None, graph.feeds))), want)


def test_what_is_refused():
    x, (w, scales), sizes = [normal(2, 32)], quantised(4, 32), {"K": 32, "N": 4, "block_size": 32}
    assert_refused(InvalidModel, "bits is 3", NBITS, x, w, scales, bits=3, **sizes)
    assert_refused(InvalidModel, "power of 2", NBITS, x, w, scales, **sizes | {"block_size": 24})
    assert_refused(InvalidModel, "elements of the scales", NBITS, x, w, scales[:3], **sizes)
    assert_refused(UnsupportedOps, "one kind of GPU", NBITS, x, w, scales, weight_prepacked=1, **sizes)
    assert_refused(InvalidModel, "along its first axis", GATHER, w[:, 0], [ints(0)], scales, gather_axis=1)
