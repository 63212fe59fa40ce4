"""Verdicts on models with bfloat16 and 8-bit floats, of which onnxruntime runs only a few operators."""

import re
import shutil

import numpy as np
import pytest

from compiler.errors import InvalidSamples, VerificationFailed
from compiler.ir.dtypes import DType
from compiler.ir.types import Port, Signature, TensorType
from compiler.verify.cases.samples import read_samples
from compiler.verify.compare import Limits, compare
from tests.app.placements import run as kiln
from tests.bundle.programs import need, run
from tests.cross.bundles import report
from tests.support.graphs import normal, parse
from tests.support.narrow_floats import E8M0, FLOAT8
from tests.support.running import assert_right, bundle
from tests.verify.test_right_libraries import judged, verdict
from tests.verify.test_wrong_libraries import scale_weights

BFLOAT16 = DType.BFLOAT16.numpy


def network():
    """Its scale is a float32 weight, for a fault to be planted in."""
    text = """(bfloat16[4, 30] x) => (bfloat16[4, 20] y) {
        p = MatMul(x, w0)  h = Gelu(p)  wide = Cast<to=1>(h)  scaled = Mul(wide, scale)  s = Cast<to=16>(scaled)
        n = LayerNormalization(s, gain)  q = MatMul(n, w1)  y = Softmax(q) }"""
    shapes = {"w0": (30, 50), "gain": (50,), "w1": (50, 20)}
    return parse(text, scale=normal(50), **{name: np.asarray(normal(*x) / 4, BFLOAT16) for name, x in shapes.items()})


def every_type():
    """Has an input and an output of each type."""
    dtypes = [DType.BFLOAT16, *FLOAT8, E8M0]
    names = [dtype.replace("_", "").replace("e8m0fnu", "e8m0") for dtype in dtypes]
    inputs, outputs = (", ".join(f"{name}[64] {side}{name}" for name in names) for side in "xy")
    step = "a{0} = Cast<to=1>(x{0})  b{0} = Mul(a{0}, scale)  y{0} = Cast<to={1}>(b{0})"
    nodes = " ".join(step.format(name, dtype.code) for name, dtype in zip(names, dtypes))
    model = parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset=24, scale=np.abs(normal(64)))
    model.ir_version = 12
    return model


def test_computed_bfloat16_stays_in_float32_between_nodes():
    text = "(bfloat16[2] x) => (bfloat16[2] y) { sum = Add(x, big)  y = Sub(sum, big) }"
    model = parse(text, big=BFLOAT16.type(4096))
    x = np.array([1.5, -3], BFLOAT16)
    assert_right(model, {"x": x}, want=[x])


def test_a_bfloat16_network_is_held_against_onnxruntime():
    found = verdict(network())
    assert (found["status"], found["oracle"]["name"], found["precision"]) == ("passed", "onnxruntime", "bfloat16")
    assert judged(found)["typical"] == "outputs"


@pytest.mark.parametrize("spec", [{}, {"target": "wasm32"}], ids=["c", "javascript"])
def test_every_type_as_an_input_and_an_output(spec, monkeypatch):
    """The self-test passes on the right library, and finds each output of a wrong one."""
    if spec:
        need("node")
    with bundle(every_type(), verify={}, **spec) as right:
        found = report(right, "verification")
        assert (found["status"], found["precision"]) == ("passed", "quantised")
        run(right / "selftest")
        scale_weights(monkeypatch, 1.1)
        with bundle(every_type(), **spec) as wrong:
            shutil.copy(right / "selftest.bin", wrong)
            assert len(set(re.findall(r"output '(\w+)' has \d+ wrong", run(wrong / "selftest", status=1)))) == 6


@pytest.mark.parametrize("model", [network, every_type])
def test_a_wrong_library_fails(model, monkeypatch):
    scale_weights(monkeypatch, -1 if model is network else 1.05)
    with pytest.raises(VerificationFailed):
        verdict(model())


@pytest.mark.parametrize("dtype", [*FLOAT8, E8M0])
def test_an_8_bit_float_may_not_be_a_step_off(dtype):
    want = np.array([1, 2, 4], dtype.numpy)
    next_up = (want.view(np.uint8) + np.uint8([0, 1, 0])).view(want.dtype)
    assert compare(want, want, Limits(1e-3, 1e-4)).fault is None
    assert "1 wrong values" in compare(next_up, want, Limits(1e-3, 1e-4)).fault


def test_kiln_run_saves_these_types_as_float32(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.float32([1.5, 9]))
    with bundle(parse("(bfloat16[2] x) => (float8e5m2[2] y) { y = Cast<to=19>(x) }")) as out:
        kiln("run", out, "--inputs", tmp_path / "in.npz", "--save", tmp_path / "out.npz", "--runs", 1)
    with np.load(tmp_path / "out.npz") as saved:
        assert (saved["y"].dtype, saved["y"].tolist()) == (np.float32, [1.5, 8])


def test_samples_hold_these_types_as_float32(tmp_path):
    signature, path = Signature((Port("x", TensorType(DType.BFLOAT16, (2,))),), (), ()), tmp_path / "samples.npz"
    np.savez(path, x=np.float32([1.5, 257]))
    (case,) = read_samples(path, signature)
    assert (case.feeds["x"].dtype, case.feeds["x"].tolist()) == (BFLOAT16, [1.5, 256])
    np.savez(path, x=case.feeds["x"])
    with pytest.raises(InvalidSamples, match="Save it as float32"):
        read_samples(path, signature)
