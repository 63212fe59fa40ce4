"""Products of 8-bit integers and of bfloat16, through every family of dot-product intrinsics."""

import json

import ml_dtypes
import numpy as np
import pytest

from compiler.bundle.load import load_model
from compiler.verify.compare import Limits
from compiler.verify.running.emulation import selftest_command
from tests.bundle.programs import on_x86, run
from tests.support.configs import prefer
from tests.support.graphs import Graph, normal
from tests.support.kernels import scheduled_as
from tests.support.needs import emulator_for
from tests.support.quantised import codes, scales, weights
from tests.support.ranges import cases_at
from tests.support.running import assert_right, assert_same, bundle, placement_in

FAMILY_OF_PRESET = {
    "x86-64-v2": "cpu.i16i8",
    "x86-64-v3": "avx2.i16i8",
    "x86-64-v3-vnni": "avxvnni.u8i8",
    "x86-64-v4": "avx512.i16i8",
    "x86-64-v4-vnni": "avx512vnni.u8i8",
    "aarch64-dotprod": "dotprod.i8i8",
}
EXACT = Limits(rtol=0, atol=0)
each_family = pytest.mark.parametrize("preset", FAMILY_OF_PRESET)


def families(placement, op):
    """For each node of that operator, those of its intrinsics."""
    used = {kernel.name: {name.rpartition(".")[0] for name in kernel.intrinsics} for kernel in placement.kernels}
    return [set().union(*map(used.get, node.kernels)) for node in placement.nodes if node.op == op]


def dequantised_network():
    """A padded convolution and a product, as a quantiser writes them in the QDQ form."""
    graph = Graph()

    def quantised(x, scale, zero):
        steps = graph.node("QuantizeLinear", x, np.float32(scale), zero, keep=False)
        return graph.node("DequantizeLinear", steps, np.float32(scale), zero, keep=False)

    x = quantised(graph.input(normal(2, 7, 9, 10)), 1 / 32, np.uint8(101))
    w = graph.node("DequantizeLinear", weights(19, 7, 3, 3), scales(19), axis=0, keep=False)
    graph.node("Conv", x, w, normal(19), pads=[1, 1, 1, 1], strides=[1, 2])
    x = quantised(graph.input(normal(13, 50)), 1 / 16, np.int8(-3))
    graph.node("MatMul", x, graph.node("DequantizeLinear", codes(np.uint8, 50, 70), scales(), np.uint8(9), keep=False))
    return graph


@each_family
def test_sums_of_the_whole_range_are_exact(preset, monkeypatch):
    """The extremes are where x86's older instruction for bytes would saturate."""
    prefer(monkeypatch, "widened")
    graph, want = Graph(), []
    for left, right in (np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8), (np.int8, np.uint8):
        a, b, a_zero, b_zero = codes(left, 13, 75), codes(right, 75, 70), codes(left), codes(right, 70)
        a[0], b[:, 0], b[:, 1] = np.iinfo(left).max, np.iinfo(right).max, np.iinfo(right).min
        graph.node("MatMulInteger", graph.input(a), b)
        graph.node("MatMulInteger", graph.input(a), graph.input(b), graph.input(a_zero), b_zero)
        want += [a.astype(np.int32) @ b, (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)]
    target = scheduled_as(preset, monkeypatch).describe()
    placement = assert_right(graph.model(), graph.feeds, want=want, limits=EXACT, target=target)
    assert families(placement, "MatMulInteger") == [{FAMILY_OF_PRESET[preset]}] * 8


@each_family
def test_convolutions_pad_with_the_zero_point(preset, monkeypatch):
    prefer(monkeypatch, "widened")
    graph = Graph()
    x = graph.input(codes(np.uint8, 1, 6, 9, 8), [1, 6, "height", 8])
    graph.node("ConvInteger", x, codes(np.uint8, 20, 6, 3, 3), np.uint8(77), np.uint8(130), pads=[1, 2, 0, 1])
    graph.node("ConvInteger", x, codes(np.uint8, 16, 3, 2, 1), np.uint8(200), group=2, strides=[2, 1])
    graph.node("ConvInteger", x, codes(np.uint8, 24, 1, 2, 3), np.uint8(3), np.uint8(99), group=6)
    planes = graph.input(codes(np.int8, 2, 3, 9, 14), [2, 3, "height", 14])
    graph.node("ConvInteger", planes, weights(9, 3, 2, 7), np.int8(-9), strides=[1, 2], pads=[0, 3, 0, 0])
    cases, dims = cases_at(graph, {"height": [2, 9, 5]})
    target = scheduled_as(preset, monkeypatch).describe()
    placement = assert_right(graph.model(), *cases, dims=dims, limits=EXACT, target=target)
    (wide,), *narrow = families(placement, "ConvInteger")
    assert wide == FAMILY_OF_PRESET[preset]
    # Few filters may be better off with shorter vectors of the same kind.
    assert [{name.partition(".")[2] for name in each} for each in narrow] == [{wide.partition(".")[2]}] * 3


@each_family
def test_dequantised_factors_are_summed_as_integers(preset, monkeypatch):
    prefer(monkeypatch, "widened")
    graph = dequantised_network()
    placement = assert_right(graph.model(), graph.feeds, target=scheduled_as(preset, monkeypatch).describe())
    assert families(placement, "Conv") == families(placement, "MatMul") == [{FAMILY_OF_PRESET[preset]}]


def test_a_scale_that_changes_along_the_sum_keeps_it_in_floats():
    graph = Graph()
    x = graph.node("DequantizeLinear", graph.input(codes(np.int8, 9, 40)), scales(), keep=False)
    graph.node("MatMul", x, graph.node("DequantizeLinear", weights(40, 32), scales(40), axis=0, keep=False))
    ((family,),) = families(assert_right(graph.model(), graph.feeds), "MatMul")
    assert family.endswith(".f32")


def test_rounding_again_after_a_product_is_exact():
    """Scales are powers of two, so that the oracle's floats are exact too, and ties are common."""
    graph = Graph()
    x = graph.node("DequantizeLinear", graph.input(codes(np.uint8, 9, 12)), np.float32(0.5), np.uint8(120), keep=False)
    w = graph.node("DequantizeLinear", weights(12, 40) // 16, np.float32(0.25), keep=False)
    steps = graph.node("QuantizeLinear", graph.node("MatMul", x, w, keep=False), np.float32(1), np.uint8(7), keep=False)
    again = graph.node("DequantizeLinear", steps, np.float32(1), np.uint8(7), keep=False)
    graph.node("QuantizeLinear", again, np.float32(2), np.int8(-100))
    assert_right(graph.model(), graph.feeds, limits=EXACT)


@on_x86
@pytest.mark.parametrize(("preset", "family"), [("aarch64-dotprod", "dotprod.i8i8"), ("aarch64", "neon.i16i8")])
def test_arms_instructions_under_an_emulator(preset, family):
    emulator_for(preset)
    with bundle(dequantised_network().model(), target=preset, verify={"rtol": 1e-4, "atol": 1e-5}) as out:
        assert families(placement_in(out), "Conv") == [{family}]
        assert "passed" in run(*selftest_command(out).words).lower()


def test_bfloat16_rounds_both_factors_and_sums_in_float32(monkeypatch):
    graph, x, w = Graph(), normal(13, 75), normal(75, 70)
    x[0, :4] = 1 + 2.0**-8, 1 + 3 * 2.0**-8, -(1 + 2.0**-8), 0  # Ties go to the even neighbour.
    x[1, 0], x[2, 0] = np.nan, np.inf
    graph.node("Neg", graph.node("MatMul", graph.input(x), w, keep=False))
    want = -np.matmul(*(each.astype(ml_dtypes.bfloat16).astype(np.float32) for each in (x, w)))
    spec = {"target": scheduled_as("x86-64-v4-bf16", monkeypatch).describe(), "precision": "bfloat16", "verify": {}}
    with bundle(graph.model(), **spec) as out, load_model(out) as library:
        assert_same({"y": library.run(None, graph.feeds)[0]}, {"y": want})
        assert families(placement_in(out), "MatMul") == [{"avx512bf16.bf16"}]
        assert json.loads((out / "verification.json").read_bytes())["precision"] == "bfloat16"


@pytest.mark.parametrize(("preset", "precision"), [("x86-64-v4-bf16", "float32"), ("x86-64-v3", "bfloat16")])
def test_nothing_is_rounded_unless_the_spec_allows_it_and_the_target_gains(preset, precision, monkeypatch):
    graph = Graph()
    graph.node("Conv", graph.input(normal(1, 5, 9, 9)), normal(20, 5, 3, 3))
    target = scheduled_as(preset, monkeypatch).describe()
    placement = assert_right(graph.model(), graph.feeds, target=target, precision=precision)
    assert {kernel.precision for kernel in placement.kernels} == {None}
