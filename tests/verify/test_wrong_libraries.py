"""Wrong libraries that a tolerance for the whole model would pass. `benchmarks/planted.py` tries hundreds more."""

import numpy as np
import pytest

from compiler.bundle import build, weights
from compiler.errors import VerificationFailed
from compiler.ir.expr import TRUE
from compiler.ir.loops import If
from compiler.schedule.cpu.contraction.writer import ContractionWriter
from tests.bundle.programs import run
from tests.support.graphs import normal, parse, with_functions
from tests.support.kernels import runnable
from tests.support.networks import half_precision, quantised, switches
from tests.support.planting import filling, planted
from tests.support.running import bundle
from tests.verify.test_right_libraries import accumulated_phase, verdict


def scale_weights(monkeypatch, factor, builds=99):
    """In the first so many libraries that are built."""
    write, chunks, done = build.write_weights, weights.dense_chunks, []

    def scaled_chunks(array):
        return chunks(array * np.float32(factor) if array.dtype == np.float32 and len(done) <= builds else array)

    monkeypatch.setattr(weights, "dense_chunks", scaled_chunks)
    monkeypatch.setattr(build, "write_weights", lambda *arguments: done.append(1) or write(*arguments))


def masked_logits():
    text = "(float[4, 30] x) => (float[4, 50] y) { p = MatMul(x, w)  y = Where(allowed, p, lowest) }"
    return parse(text, w=normal(30, 50), allowed=np.arange(50) % 10 == 0, lowest=np.finfo(np.float32).min)


def test_masked_logits_do_not_excuse_weights_of_zero(monkeypatch):
    scale_weights(monkeypatch, 0)
    with pytest.raises(VerificationFailed):
        verdict(masked_logits())


def test_nor_do_they_in_the_selftest(monkeypatch):
    with bundle(masked_logits(), verify={}) as right:
        scale_weights(monkeypatch, 0)
        with bundle(masked_logits()) as wrong:
            (wrong / "selftest.bin").write_bytes((right / "selftest.bin").read_bytes())
            assert "FAILED" in run(wrong / "selftest", status=1)


def beside_a_quantiser():
    text = "(float[4, 30] x) => (float[4, 50] y, uint8[4, 30] q) { y = MatMul(x, w)  q = QuantizeLinear(x, step) }"
    return parse(text, w=normal(30, 50), step=np.float32(0.1))


def named_like_a_quantiser():
    graph = "(float[4, 30] x) => (float[4, 50] y) { y = my.NoQuantizeBlock(x, w) }"
    return with_functions(graph, "NoQuantizeBlock (a, b) => (c) { c = MatMul(a, b) }", w=normal(30, 50))


def test_an_outputs_precision_is_that_of_what_it_passes_through():
    assert [each["precision"] for each in verdict(beside_a_quantiser())["outputs"]] == ["float32", "quantised"]
    assert verdict(named_like_a_quantiser())["precision"] == "float32"


@pytest.mark.parametrize("model", [beside_a_quantiser, named_like_a_quantiser])
def test_a_quantiser_elsewhere_widens_nothing(monkeypatch, model):
    scale_weights(monkeypatch, 1.005)
    with pytest.raises(VerificationFailed, match="Output 'y' has"):
        verdict(model())


def test_a_fault_that_only_the_shipped_library_has_is_not_cleared_by_its_probe(monkeypatch):
    scale_weights(monkeypatch, 1.005, builds=1)
    with pytest.raises(VerificationFailed, match="Beside a second build of the same kernels"):
        verdict(beside_a_quantiser())


def test_a_small_fault_is_found_in_a_model_whose_outputs_say_nothing():
    with planted("scaled term", 2), pytest.raises(VerificationFailed, match="The first node that diverges"):
        verdict(accumulated_phase())


def test_a_fault_that_leaves_the_class_as_it_is_is_found(monkeypatch):
    scale_weights(monkeypatch, 1.005)
    with pytest.raises(VerificationFailed, match="diverges is MatMul"):
        verdict(parse("(float[2, 30] x) => (int64[] y) { p = MatMul(x, w)  y = ArgMax<axis = 1>(p) }", w=normal(30, 9)))


@pytest.mark.parametrize(
    ("network", "kind", "seed"),
    [(switches, "wrong branch", 1), (quantised, "scaled term", 0), (half_precision, "scaled term", 0)],
)
def test_a_planted_fault_is_caught(network, kind, seed):
    model, spec, _ = network()
    with planted(kind, seed), pytest.raises(VerificationFailed):
        verdict(model, **spec)


@pytest.mark.parametrize(
    ("outputs", "nodes", "position"),
    [
        ("float[] y", "y = Conv(x, w)", -1),  # Its last kernel only copies the result into the output's layout.
        ("uint8[] y", "c = Conv(x, w)  m = Mul(c, gain)  y = Cast<to = 2>(m)", -1),
        ("float[] y", "c = Conv(x, w)  l = Log(c)  y = MaxPool<kernel_shape = [1, 2]>(l)", -1),
        ("float[] x, float[] x", "", 0),
        ("float[] y, float[] y", "y = Conv(x, w)", -1),
    ],
)
def test_a_kernel_that_stores_nonsense_is_not_excused(outputs, nodes, position):
    model = parse(f"(float[1, 16, 8, 8] x) => ({outputs}) {{ {nodes} }}", w=normal(16, 16, 3, 3), gain=np.float32(9))
    assert verdict(model)["status"] == "passed"
    with filling(position, 7), pytest.raises(VerificationFailed):
        verdict(model)


def test_a_fault_in_the_code_for_one_remainder_is_found(monkeypatch):
    """It is in the tile of 5 rows, which none of the typical, smallest and odd sizes leaves over from tiles of 6."""
    multiply = ContractionWriter._multiply

    def twice_for_five_rows(writer, at, loops, sums, held, rows):
        with writer.s.capture() as stmts:
            multiply(writer, at, loops, sums, held, rows)
        writer.s.add(*[If(TRUE, tuple(stmts))] * (2 if rows == 5 else 1))

    monkeypatch.setattr(ContractionWriter, "_multiply", twice_for_five_rows)
    model = parse("(float[rows, 50] x) => (float[rows, 16] y) { y = MatMul(x, w) }", w=normal(50, 16))
    with pytest.raises(VerificationFailed) as raised:
        verdict(model, dims={"rows": {"min": 1, "max": 128}}, target=runnable("x86-64-v3").describe())
    assert raised.value.data["case"].startswith("smallest, rows = ")


def test_a_fault_that_values_near_1_hide_is_found(monkeypatch):
    text = "(float[40] x, float[4] few) => (float[40] y, float[4] z) { y = Relu(x)  p = Mul(few, w)  z = Max(p, few) }"
    scale_weights(monkeypatch, 1.5)
    with pytest.raises(VerificationFailed) as raised:
        verdict(parse(text, w=-np.float32([1, 2, 3, 4])))
    assert raised.value.data["case"] == "varied settings"
