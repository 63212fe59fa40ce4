"""Libraries that are right, on models that no fixed tolerance can judge. Each must pass, and say how it was judged."""

import json

import numpy as np
import pytest

from compiler.errors import VerificationFailed
from compiler.verify import probe
from compiler.verify.cases.columns import find_columns
from compiler.verify.model_analysis import facts_of
from compiler.verify.oracle.nodewise import Nodewise
from compiler.verify.oracle.sensitivity import measure
from compiler.verify.running import emulation, subject
from tests.bundle.programs import on_x86, run
from tests.support.graphs import normal, parse, with_functions
from tests.support.kernels import runnable
from tests.support.networks import UNRULY, switches
from tests.support.planting import planted
from tests.support.quantised import codes
from tests.support.running import bundle, imported, saved


def verdict(model, **spec):
    """The report of default verification. The self-test must agree with it."""
    with bundle(model, **{"verify": {}, **spec}) as out:
        printed = run(out / "selftest")
        return {**json.loads((out / "verification.json").read_text()), "selftest": printed.splitlines()[-1]}


def judged(report):
    return {case["name"]: case["judged_by"] or case["status"] for case in report["cases"]}


def accumulated_phase():
    text = """(float[400] x) => (float[400] y) {
        pitch = Sigmoid(x)  sum = CumSum(pitch, axis)  phase = Mul(sum, turn)  y = Sin(phase) }"""
    return parse(text, axis=0, turn=np.float32(1884.9556))


def test_a_long_phase_is_judged_kernel_by_kernel(monkeypatch):
    for limit in ("_MOST_WINDOW_BYTES", "_LEAST_WINDOW_BYTES"):  # So that the stored tensors come in several runs.
        monkeypatch.setattr(probe, limit, 2000)
    report = verdict(accumulated_phase())
    assert (report["status"], judged(report)["typical"]) == ("passed", "kernels")
    assert report["outputs"][0]["sensitivity"] > 0.01
    assert "passed kernel by kernel, on 3 stored tensors" in " ".join(report["summary"])


def test_a_tolerance_in_the_spec_is_a_bar_that_sensitivity_does_not_lower():
    with pytest.raises(VerificationFailed, match=r"Every kernel is right.*Widen the spec's `verify`"):
        verdict(accumulated_phase(), verify={"atol": 1e-4})


def test_the_phase_of_silence_may_be_anything():
    text = """(float[1] level) => (float[1, 1, 11] phase) {
        signal = Expand(level, shape)  window = HannWindow(n)  bins = STFT(signal, step, window, n)
        re = Gather<axis = 3>(bins, zero)  im = Gather<axis = 3>(bins, one)
        ratio = Div(im, re)  phase = Atan(ratio) }"""
    report = verdict(parse(text, shape=[1, 20, 1], n=20, step=5, zero=0, one=1))
    assert report["status"] == "passed"
    assert "most values are too sensitive" in " ".join(report["summary"])


def test_a_map_that_is_nearly_zero_is_held_against_a_precise_oracle():
    report = verdict(parse("(float[1000] x) => (float[1000] y) { l = Add(x, b)  y = Sigmoid(l) }", b=np.float32(-13)))
    assert (report["status"], judged(report)["typical"]) == ("passed", "sensitivity")
    assert report["outputs"][0]["max_scaled_error"] < 1e-6
    assert report["selftest"] == "passed: 3 of 3 outputs match"


@pytest.mark.parametrize("preset", ["x86-64-v3", "x86-64-v4-vnni"])
def test_a_quantised_output_may_be_a_step_off_at_a_tie(preset):
    text = """(uint8[64, 16] x) => (uint8[64, 16] y) {
        a = DequantizeLinear(x, sx, zero)  k = DequantizeLinear(w, sw)  p = MatMul(a, k)
        y = QuantizeLinear(p, sy, zero) }"""
    scales = {"sx": np.float32(0.03), "sw": np.float32(0.02), "sy": np.float32(0.06)}
    model = parse(text, **scales, zero=np.uint8(128), w=codes(np.int8, 16, 16) // 8)
    report = verdict(model, target=runnable(preset).describe())
    assert (report["status"], report["precision"], report["outputs"][0]["max_abs_error"]) == ("passed", "quantised", 1)
    assert report["selftest"].startswith("passed")


def test_a_mean_is_not_blamed_for_the_oracles_own_drift():
    text = "(float[1, 1, 700, 700] x) => (float[] y, float[] z) { c = Conv(x, w)  y = GlobalAveragePool(c)"
    model = parse(
        text + " z = InstanceNormalization(c, b, b) }", w=np.full((2, 1, 1, 1), 1e-4, "f4"), b=np.ones(2, "f4")
    )
    assert verdict(model, verify={"rtol": 1e-4, "atol": 1e-5})["status"] == "passed"


@pytest.mark.parametrize("network", UNRULY)
def test_unruly_networks_pass(network):
    model, spec, _ = network()
    report = verdict(model, **spec)
    assert (report["status"], report["selftest"][:6]) == ("passed", "passed")
    if network is switches:  # It has branches inside branches.
        assert [each["reached"] for each in report["branches"]] == [True] * 6


def test_a_nan_that_onnx_leaves_open_is_no_fault():
    text = (
        "(float[1, 1, 40] x) => (float[] y, float[] z) { l = Log(x)  y = MaxPool<kernel_shape = [2]>(l)  z = Neg(x) }"
    )
    assert verdict(parse(text))["status"] == "passed"


# Random numbers

NOISY = """(float[40] x, float[1] scale) => (float[40] y) {
    n = RandomNormalLike(x)  s = Mul(n, scale)  z = Add(x, s)  y = Tanh(z) }"""


@pytest.mark.parametrize("spec", [{}, {"constants": {"scale": [0.0]}}])
def test_the_oracle_gets_the_librarys_own_noise(spec):
    report = verdict(parse(NOISY), **spec)
    assert (report["status"], report["outputs"][0]["status"]) == ("passed", "passed")
    assert report["selftest"] == "passed: {0} of {0} outputs match".format(len(report["cases"]))


def test_a_fault_after_noise_is_caught():
    with planted("scaled term", 1), pytest.raises(VerificationFailed):
        verdict(parse(NOISY))


def test_noise_in_a_function_cannot_be_shared():
    model = with_functions("(float[4] x) => (float[4] y) { y = my.f(x) }", "f (a) => (b) { b = RandomNormalLike(a) }")
    report = verdict(model)
    assert (report["status"], report["outputs"][0]["status"]) == ("not_run", "not_compared")


def test_a_case_whose_sizes_pass_the_specs_bounds_is_made_smaller():
    text = """(float[n] x) => (float[] y) {
        big = Abs(x)  sum = ReduceSum<keepdims = 0>(big)  count = Cast<to = 7>(sum)  r = Range(zero, count, one)
        y = Cast<to = 1>(r) }"""
    report = verdict(parse(text, zero=0, one=1), dims={"n": {"min": 10, "max": 640}}, bounds={"r": 100})
    assert (report["status"], report["cases"][0]["dims"]) == ("passed", {"n": 80})


# Branches


def test_a_rate_is_tried_at_the_value_that_it_is_compared_with():
    text = """(float[1, 4] x, int64 sr) => (float[] y) { high = Equal(sr, rate)
        y = If(high) <then_branch = a () => (float[] p) { p = Reshape(x, four) },
                      else_branch = b () => (float[] q) { q = Reshape(x, two) }> }"""
    report = verdict(parse(text, rate=16000, four=[1, 4], two=[1, 2]))
    assert (report["status"], judged(report)["typical, sr = 16000"]) == ("passed", "outputs")
    assert [(each["branch"], each["reached"]) for each in report["branches"]] == [
        ("then_branch", True),
        ("else_branch", False),
    ]
    assert "No case reached the else_branch of If (node 1)." in report["summary"]


def test_a_branch_on_data_inside_a_loop_is_reached():
    text = """(float[50] x) => (float[50] y) {
        y = Loop(two, "", x) <body = g (int64 i, bool c, float[50] p) => (bool c, float[50] q) {
            least = ReduceMin<keepdims = 0>(p)  is_positive = Greater(least, zero)
            q = If(is_positive) <then_branch = a () => (float[50] r) { r = Sqrt(p) },
                                 else_branch = b () => (float[50] s) { s = Add(p, p) }> }> }"""
    assert [each["reached"] for each in verdict(parse(text, two=2, zero=np.float32(0)))["branches"]] == [True] * 2


# What is not claimed


def test_outputs_without_a_finite_value_prove_nothing():
    report = verdict(parse("(float[20] x) => (float[20] y) { zero = Sub(x, x)  y = Div(zero, zero) }"))
    assert (report["status"], report["outputs"][0]["status"]) == ("not_run", "not_compared")


@pytest.fixture
def avx2_machine(monkeypatch):
    """It has no emulator either."""
    host = subject.resolve_target("x86-64-v3")
    monkeypatch.setattr(emulation, "host_features", lambda: host.attrs.features)
    monkeypatch.setattr(emulation.shutil, "which", lambda name: None)
    monkeypatch.setattr(subject, "probe_host", lambda: host)


def product():
    return parse("(float[9, 40] x) => (float[9, 70] y) { p = MatMul(x, w)  y = Tanh(p) }", w=normal(40, 70) / 6)


@on_x86
@pytest.mark.parametrize("target", ["x86-64-v4", "aarch64"])
def test_c_that_cannot_run_here_is_built_for_this_machine(avx2_machine, target):
    with bundle(product(), target=target, verify={}) as out:
        report = json.loads((out / "verification.json").read_text())
    assert (report["status"], report["how"], report["stand_in"]["status"]) == ("not_run", None, "passed")
    assert "The shipped binary was never run" in report["reason"]
    assert {case["status"] for case in report["cases"]} == {"not_run"}
    with planted("scaled term", 0), pytest.raises(VerificationFailed, match="in a build of the same C"):
        verdict(product(), target=target)


# What the oracle must follow by itself


def test_a_float16_scan_keeps_float32_from_trip_to_trip():
    text = """(float16[16] first, float16[16, 200] x) => (float16[16] last, float16[16, 200] sums) {
        last, sums = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
            scan_input_directions = [1], scan_output_directions = [1],
            body = g (float16[16] s, float16[16] item) => (float16[16] t, float16[16] u) {
                t = Add(s, item)  u = Identity(t) }> }"""
    assert judged(verdict(parse(text)))["typical"] == "sensitivity"


def test_quantisers_inside_a_function_may_fall_either_way():
    body = """f (a, b) => (y) {
        p = MatMul(a, b)  q, s, z = DynamicQuantizeLinear(p)  d = DequantizeLinear(q, s, z)  m = MatMul(d, b)
        t = Tanh(m)  r, u, v = DynamicQuantizeLinear(t)  e = DequantizeLinear(r, u, v)  y = MatMul(e, b) }"""
    model = with_functions("(float[128, 256] x) => (float[] y) { y = my.f(x, w) }", body, w=normal(256, 256) / 16)
    assert verdict(model)["status"] == "passed"


def test_an_if_inside_a_function_is_explored():
    body = """f (a, sr) => (y) { rate = Constant<value = int64 {16000}>()  high = Equal(sr, rate)
        y = If(high) <then_branch = t () => (float[] p) { p = Neg(a) },
                      else_branch = e () => (float[] q) { q = Abs(a) }> }"""
    report = verdict(with_functions("(float[20] x, int64 sr) => (float[] y) { y = my.f(x, sr) }", body))
    assert [each["reached"] for each in report["branches"]] == [True, True]


def test_a_rate_that_only_a_where_looks_at_is_tried_too():
    text = "(float[20] x, int64 sr) => (float[20] y) { high = Equal(sr, rate)  n = Neg(x)  y = Where(high, n, x) }"
    assert judged(verdict(parse(text, rate=16000)))["sr = 16000"] == "outputs"


def test_optional_values_and_an_unsorted_choice():
    text = """(float[9, 20] x) => (int64[] y, int64[] where) { o = Optional(x)  g = OptionalGetElement(o)
        y = ArgMax(g)  top, where = TopK<sorted = 0>(x, k) }"""
    assert verdict(parse(text, k=[7]))["status"] == "passed"


def test_a_shape_alone_proves_nothing_of_the_data():
    text = "(float[n] x) => (float[n] y, int64[1] s) { zero = Sub(x, x)  y = Div(zero, zero)  s = Shape(x) }"
    assert verdict(parse(text), dims={"n": {"min": 1, "max": 9}})["status"] == "not_run"


def test_noise_reaches_the_ties_in_a_quantised_recurrent_state():
    """The state lies halfway between two steps, so a right implementation may round it either way."""
    model = parse(
        """(float[1,1,4] x) => (float[1,1,1,4] y) {
            y = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(x, w, w, "", "", h, "", "", s, z, s, z) }""",
        w=np.arange(-32, 32, dtype=np.int8).reshape(1, 4, 16),
        h=np.float32([[[0, 255, 10.5, 20.5]]]) / 256,
        s=np.float32([0.02]),
        z=np.int8([0]),
    )
    with saved(model) as path:
        oracle = Nodewise(path, facts_of(imported(model), []))
        found = measure(oracle, {"x": np.float32([[[0, 1, 1, 0]]])}, ["y"], runs=2)
    assert found.spreads["y"] > 2e-5


def classical(text, **weights):
    model = parse(text, **weights)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def test_a_column_of_categories_is_seeded_with_them():
    model = classical(
        """(float[?,3] x) => (float[] y, float[] z) {
            column = ai.onnx.ml.ArrayFeatureExtractor(x, second)
            y = ai.onnx.ml.OneHotEncoder<cats_int64s=[7, 9], zeros=0>(column)
            z = Tanh(x) }""",
        second=[1],
    )
    report = verdict(model)
    assert (report["status"], judged(report)["typical"]) == ("passed", "outputs")


def test_a_classifier_may_flush_its_tiniest_probabilities():
    model = classical(
        """(float[?,1] x) => (int64[] label) {
            label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints=[0, 1, 2], coefficients=[1.0, 0.0, -1.0],
                intercepts=[0.0, 0.0, 0.0], post_transform="SOFTMAX">(x) }"""
    )
    model.graph.output.add(name="shares")
    model.graph.node.add(op_type="Floor", input=["scores"], output=["shares"])
    assert verdict(model)["status"] == "passed"


def test_a_trees_column_is_seeded_on_both_sides_of_its_threshold():
    model = classical(
        """(float[?,2] x) => (float[] y) {
            y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2],
                nodes_featureids=[1,0,0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_values=[5000.0,0.0,0.0],
                nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], target_treeids=[0,0], target_nodeids=[1,2],
                target_ids=[0,0], target_weights=[10.0,20.0]>(x) }"""
    )
    with saved(model) as path:
        found = find_columns(Nodewise(path, facts_of(imported(model), [])), {"x": normal(3, 2)})
    assert sorted(np.sign(found["x", 1] - 5000)) == [-1, 0, 1]
    assert verdict(model)["status"] == "passed"
