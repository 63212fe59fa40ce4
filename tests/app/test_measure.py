"""`measure`, its gate, and how the commands show a benchmark. No test here depends on how fast anything is."""

import json
import re
import shutil

import numpy as np
import pytest

from compiler.bundle import toolchain
from compiler.errors import GateFailed, InvalidSpec
from compiler.pipeline import compile_model
from compiler.spec import Benchmark, parse_spec
from compiler.target import PRESETS, usable_cpus
from compiler.verify.running.hardware import attached_devices
from compiler.verify.timing import benchmark as timing
from compiler.verify.timing.sides import _Side
from tests.app import models
from tests.app.models import HOST, rows_of
from tests.app.placements import answer, brief_timing, run, written
from tests.support import decoders
from tests.support.graphs import normal, parse
from tests.support.needs import need_opencl
from tests.support.running import bundle

ROWS = {"rows": {"min": 1, "max": 9, "typical": 5}}


@pytest.fixture(scope="module", autouse=True)
def _brief():
    with brief_timing():
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "model.onnx", "rows")


@pytest.fixture(scope="module")
def measured(model):
    out = model.with_name("measured")
    text = run("compile", model, "--dim", "rows=1..9@5", "--measure", "--out", out)
    assert re.search(r"^latency +\S+ [um]s \(median of \d+; p99 .* for typical, rows = 5$", text, re.M), text
    return out


def benchmark_in(folder):
    return Benchmark.model_validate_json((folder / "benchmark.json").read_bytes())


def benchmark_of(model, **spec):
    with bundle(model, measure={"threads": 1}, **spec) as out:
        return benchmark_in(out)


def test_a_benchmark_has_each_case_each_kernel_and_onnxruntime(measured):
    found, placement = benchmark_in(measured), json.loads((measured / "placement.json").read_bytes())
    assert [(case.name, case.dims["rows"]) for case in found.cases] == [("typical", 5), ("smallest", 1), ("largest", 9)]
    assert found.latency_ms == found.cases[0].latency_ms <= found.p99_ms
    assert found.onnxruntime.latency_ms == found.cases[0].onnxruntime_latency_ms > 0
    assert {it.name for it in found.kernels if it.seconds > 0} == {it["name"] for it in placement["kernels"]}
    assert (found.threads, found.hardware.features, found.notes) == (usable_cpus(), HOST["features"], [])
    assert "benchmark.json" not in json.loads((measured / "manifest.json").read_bytes())["files"]


def test_the_memory_is_that_of_the_weights_and_the_run():
    text = "(float[1, 2048] x) => (y) { y = MatMul(x, w) }"
    assert 16 << 20 < benchmark_of(parse(text, w=normal(2048, 2048))).peak_memory_bytes < 24 << 20


def test_only_the_last_step_is_timed_and_each_sequence_begins_afresh(monkeypatch):
    clock, calls = [0], []

    class Side(_Side):
        def run(self, seconds):
            calls.append(seconds)
            clock[0] += seconds

        def reset(self):
            calls.append("reset")

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    assert Side().turn([10, 2], seconds=20) == [2, 2]
    assert calls == ["reset", 10, 2] * 2


def test_one_disturbed_round_is_not_noise():
    assert timing.noise_of([10, 10, 10, 10, 50]) == 0
    assert timing.noise_of([8, 9, 10, 11, 12]) == 0.3


def test_a_missed_gate_keeps_the_benchmark_and_a_sample_of_the_typical_sizes_is_timed(model, tmp_path):
    np.savez(samples := tmp_path / "in.npz", **{f"{n}/x": rows_of(rows)["x"] for n, rows in enumerate([2, 5])})
    spec = written(tmp_path / "spec.json", {"dims": ROWS, "require": {"max_latency_ms": 1e-6}})
    problem = answer("compile", model, "--spec", spec, "--samples", samples, "--out", tmp_path / "out", status=3)
    found = benchmark_in(tmp_path / "out")
    assert (problem["code"], problem["gate"], problem["found"]) == (GateFailed.code, "max_latency_ms", found.latency_ms)
    assert [case.name for case in found.cases] == ["sample 1", "sample 0"]
    assert not (tmp_path / "out/libmodel.so").exists()


def test_a_bundle_that_is_not_measured_does_not_keep_the_last_benchmark(model, measured, tmp_path):
    out = shutil.copytree(measured, tmp_path / "out")
    assert answer("compile", model, "--dim", "rows=1..9@5", "--out", out)["benchmark"] is None
    assert not (out / "benchmark.json").exists()


@pytest.mark.parametrize("asked", [{"measure": True}, {"measure": False, "require": {"max_latency_ms": 1e6}}])
@pytest.mark.parametrize("target", ["riscv64", "wasm32"])
def test_an_emulator_times_nothing(target, asked, tmp_path):
    with pytest.raises(InvalidSpec, match=f"only the target's own hardware.*The library is for {target}"):
        compile_model(tmp_path / "never read.onnx", parse_spec({"target": target, **asked}), tmp_path)


def test_the_best_level_that_runs_here_is_timed_and_only_its_placement_gets_the_times(model, tmp_path, monkeypatch):
    monkeypatch.setattr("compiler.verify.running.emulation.host_features", lambda: PRESETS["x86-64-v2"].attrs.features)
    spec = {"target": ["x86-64-v2", "x86-64-v3"], "dims": {"rows": 2}, "measure": {"threads": 1}, "verify": False}
    compile_model(model, parse_spec(spec), tmp_path)
    found = benchmark_in(tmp_path)
    assert found.level == "x86-64-v2" and "avx2" in found.notes[0]
    assert answer("explain", tmp_path)["measured"] is None
    assert answer("explain", tmp_path / "placement.x86-64-v2.json")["measured"]["statistic"] == "median"


def test_a_library_for_another_libc_is_timed_as_the_same_c_and_says_so(monkeypatch):
    """Linking the bundle's static self-test would build all of musl, which takes a minute."""
    monkeypatch.setattr(toolchain, "selftest_program", lambda target, is_static: toolchain.RUNTIME / "selftest.c")
    found = benchmark_of(parse("(float[64] x) => (y) { y = Relu(x) }"), target="x86-64-v2-musl")
    assert found.hardware.libc == "glibc" and "is for musl" in found.notes[0] and found.kernels


def test_a_decoder_is_timed_on_a_prompt_and_on_the_token_after_it():
    prompt, token = benchmark_of(decoders.spelled_out(), generate=True).cases
    assert (prompt.dims["past"], token.dims["past"], token.dims["length"]) == (0, prompt.dims["length"], 1)
    assert token.name == "next step" and prompt.onnxruntime_latency_ms and token.onnxruntime_latency_ms


def test_a_model_that_onnxruntime_cannot_load_is_timed_alone():
    found = benchmark_of(parse("(bfloat16[4] x) => (y) { y = Asinh(x) }", 22))
    assert found.onnxruntime.latency_ms is None and "cannot load the model" in found.onnxruntime.reason


def test_a_device_is_named_and_one_that_is_missing_is_refused():
    need_opencl()
    model = parse("(float[64] x) => (y) { y = Relu(x) }")
    found = benchmark_of(model, devices={"gpu": {"kind": "opencl"}})
    (device,) = found.hardware.devices
    assert bool(found.notes) == (device.type == "cpu") and device in attached_devices()
    with pytest.raises(InvalidSpec, match=r"own hardware.*index is 200"):
        benchmark_of(model, devices={"gpu": {"kind": "opencl", "index": 200}})


def test_explain_shows_the_times_with_nothing_to_run(measured, tmp_path):
    for name in "placement.json", "benchmark.json":
        shutil.copy(measured / name, tmp_path)
    found, recorded = answer("explain", tmp_path), benchmark_in(measured)
    assert {it["name"]: it["measured_seconds"] for it in found["kernels"]} == {
        it.name: it.seconds for it in recorded.kernels
    }
    assert found["benchmark"]["latency_ms"] == recorded.latency_ms
    assert all(words in run("explain", tmp_path) for words in ("MEASURED", "Latency: ", recorded.hardware.cpu))
    (tmp_path / "benchmark.json").write_text("{")
    assert "benchmark" in answer("explain", tmp_path, status=2)["detail"]


@pytest.mark.parametrize(
    ("changes", "is_regression", "words"),
    [
        ({"latency_ms": 13}, True, "The latency rose from 10 ms to 13 ms"),
        ({"latency_ms": 10.9}, False, "changed by +9%, and the noise is 10%"),
        ({"latency_ms": 13, "noise": 0.4}, False, "the noise is 40%"),
        ({"latency_ms": 5}, False, "changed by -50%"),
        ({"latency_ms": 13, "peer": 26}, False, "onnxruntime's changed by +30%"),
        ({"latency_ms": 13, "peer": 26, "work_sha256": "another model"}, True, "The latency rose"),
        ({"latency_ms": 10, "peer": 10}, False, "changed by +0%"),
        ({"latency_ms": 30, "cpu": "Another"}, False, "the hardware differs in cpu"),
        ({"latency_ms": 30, "threads": 999}, False, "the other 999"),
        ({"latency_ms": 30, "dims": {"rows": 6}}, False, "rows = 6"),
    ],
)
def test_a_slowdown_beyond_the_noise_on_equal_hardware_is_a_regression(
    measured, tmp_path, changes, is_regression, words
):
    def release(name, peer=20, cpu="One", dims=None, **fields):
        report = json.loads((measured / "benchmark.json").read_bytes()) | {"latency_ms": 10, "noise": 0.01} | fields
        report["onnxruntime"]["latency_ms"], report["hardware"]["cpu"], report["cases"][0]["dims"] = (
            peer,
            cpu,
            dims or {},
        )
        written(tmp_path / f"{name}.benchmark.json", report)
        return shutil.copy(measured / "placement.json", tmp_path / f"{name}.placement.json")

    pair = release("old"), release("new", **changes)
    assert words in run("diff", *pair, "--fail-on-regression", status=3 if is_regression else 0)
    assert answer("diff", *pair)["speed"]["is_slower"] == is_regression


def test_a_side_that_was_not_measured_is_no_regression(measured, tmp_path):
    shutil.copy(measured / "placement.json", tmp_path)
    assert "only the new one was measured" in run("diff", tmp_path, measured, "--fail-on-regression")
