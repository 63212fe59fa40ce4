"""Verification, and the self-test that it leaves."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

from compiler.errors import InvalidSamples, VerificationFailed
from compiler.verify import selftest
from compiler.verify.running import emulation
from tests.bundle import toy
from tests.bundle.programs import run

PRODUCT = "rows[task] * x[task]"


@pytest.fixture
def out(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle, tmp_path / "bundle")


def written(out):
    return json.loads((out / "verification.json").read_text())


def statuses(entries):
    return {entry["name"]: entry["status"] for entry in entries}


def test_a_right_library_passes_at_four_sizes(out):
    report = toy.verify(out)
    assert report == written(out)
    assert (report["status"], report["how"], report["oracle"]["name"]) == ("passed", "native", "onnxruntime")
    assert report["tolerance"] == {"rtol": 1e-3, "atol": 1e-4}
    assert statuses(report["outputs"]) == {"y": "passed", "positive": "passed"}
    sizes = {case["name"]: tuple(case["dims"].values()) for case in report["cases"] if case["status"] == "passed"}
    stresses = {"offset values": (2, 16), "large values": (2, 16)}
    assert sizes == {"typical": (2, 16), "smallest": (1, 0), "largest": (4, 64), "odd": (3, 23), **stresses}
    assert report["summary"] == ["6 of 6 cases passed.", "They have batch from 1 to 4, length from 0 to 64."]


@pytest.mark.parametrize(
    ("edit", "case", "words"),
    [
        ((PRODUCT, "rows[task] + x[task]"), "typical", r"Output 'y' has 128 wrong values among 128: at \[0, 0, 0\]"),
        ((PRODUCT, "rows[task] * x[task % 255]"), "largest", r"4 wrong values among 1024: at \[3, 63, 0\]"),
        (("scale, tokens,", "scale, tokens / 2 * 2,"), "odd", r"batch = 3, length = 23"),
        (("= found;", '= found; if (!tokens) kiln_fail(frame, "is empty", "x");'), "smallest", "x: is empty"),
        ((">= ROWS", ">= ROWS - 1"), "typical", "The library refuses inputs that the oracle takes"),
    ],
)
def test_a_planted_fault_is_caught_here_and_by_the_selftest(tmp_path, edit, case, words):
    out = toy.build(tmp_path / "bundle", edit=edit)
    with pytest.raises(VerificationFailed, match=words) as raised:
        toy.verify(out)
    assert raised.value.data["case"] == case
    assert written(out)["status"] == statuses(written(out)["cases"])[case] == "failed"
    assert "passed" not in run(out / "selftest", status=1)


def test_the_tolerance_comes_from_the_spec(tmp_path):
    out = toy.build(tmp_path / "bundle", toy.TABLE * np.float32(1.005))
    with pytest.raises(VerificationFailed):
        toy.verify(out)
    assert "FAILED: 1 of 2 outputs are wrong" in run(out / "selftest", status=1)
    report = toy.verify(out, verify={"rtol": 0.01})
    assert report["tolerance"] == {"rtol": 0.01, "atol": 1e-4}
    assert report["outputs"][0]["max_scaled_error"] == pytest.approx(0.005, rel=0.01)
    assert "passed: 12 of 12" in run(out / "selftest")
    halves = replace(toy.FACTS, precisions={"y": "float16"})
    assert toy.verify(out, facts=halves, verify={"atol": 0})["tolerance"] == {"rtol": 0.01, "atol": 0}
    with pytest.raises(VerificationFailed):
        toy.verify(out, facts=halves)


def test_samples_replace_the_seeded_inputs(out, tmp_path):
    special = toy.feeds(1, 4) | {"x": np.array([[np.nan, np.inf, -np.inf, 1]], np.float32)}
    arrays = {f"{n}/{name}": array for n, feeds in enumerate([toy.feeds(), special]) for name, array in feeds.items()}
    np.savez(tmp_path / "samples.npz", **arrays)
    report = toy.verify(out, samples=tmp_path / "samples.npz")
    assert report["inputs"] == "samples"
    assert statuses(report["cases"]) == {"sample 0": "passed", "sample 1": "passed"}
    assert "passed: 4 of 4" in run(out / "selftest")


def test_a_sample_that_the_original_refuses_is_the_users_to_fix(out, tmp_path):
    np.savez(tmp_path / "samples.npz", **toy.feeds() | {"ids": np.full((2, 5), 99)})
    with pytest.raises(InvalidSamples, match=r"cannot run on sample 0.*idx=99"):
        toy.verify(out, samples=tmp_path / "samples.npz")


def test_seeded_inputs_that_the_original_refuses_prove_nothing(out):
    report = toy.verify(out, facts=replace(toy.FACTS, index_limits={"ids": 1000}))
    assert [case["status"] for case in report["cases"]] == ["oracle_refused", "passed", *["oracle_refused"] * 4]
    assert (report["status"], report["how"]) == ("not_run", None)
    assert "refuses the typical case" in report["reason"]

    proto = toy.model()
    proto.graph.initializer[1].int64_data[0] = 7  # No case has seven elements for the Reshape.
    report = toy.verify(out, proto)
    assert report["status"] == "not_run"
    assert "onnxruntime refuses every input that was tried" in report["reason"]


def test_outputs_of_noise_that_cannot_be_shared_are_not_compared(tmp_path):
    out = toy.build(tmp_path / "bundle", -toy.TABLE)
    report = toy.verify(out, facts=replace(toy.FACTS, random_tensors=frozenset({"y"})))
    assert (report["status"], statuses(report["outputs"])) == ("passed", {"y": "not_compared", "positive": "passed"})
    assert "output 'y' is not compared" in run(out / "selftest")
    assert toy.verify(out, facts=replace(toy.FACTS, random_tensors=frozenset({"y", "positive"})))["status"] == "not_run"


def test_inputs_that_the_spec_fixed_reach_the_oracle(out):
    proto = toy.model()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("table", onnx.TensorProto.FLOAT, [10, 4]))
    proto.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(-toy.TABLE, "table"))
    assert toy.verify(out, proto, facts=replace(toy.FACTS, constants={"table": toy.TABLE}))["status"] == "passed"


def test_without_an_oracle_nothing_is_claimed(out):
    report = toy.verify(out, verify=False)
    assert (report["status"], report["oracle"]) == ("not_run", None)
    assert "compared nothing" in run(out / "selftest")

    proto = toy.model()
    proto.graph.node[0].op_type = "Unheard"
    report = toy.verify(out, proto)
    assert report["status"] == "not_run"
    assert "onnxruntime cannot load the model" in report["reason"]


def test_a_library_that_cannot_run_here_carries_the_answers_in_its_selftest(out, monkeypatch):
    monkeypatch.setattr(emulation, "host_features", tuple)
    monkeypatch.setenv("PATH", "")
    report = toy.verify(out)
    assert (report["status"], report["how"]) == ("not_run", None)
    assert "Run `selftest` where the bundle is deployed" in report["reason"]
    assert "passed: 12 of 12" in run(out / "selftest")


def test_the_selftest_runs_from_any_folder_and_prints_latency(toy_bundle):
    printed = run(toy_bundle / "selftest", "--threads", "3", cwd="/", env={})
    assert printed.count(" ms (median of ") == 6
    assert printed.endswith("passed: 12 of 12 outputs match\n")
    assert "usage" in run(toy_bundle / "selftest", "--threads", "many", status=1)


def test_the_recording_stays_within_its_budget(out, monkeypatch):
    monkeypatch.setattr(selftest, "BUDGET_BYTES", 4000)
    toy.verify(out)
    cases = [line.split(",")[0] for line in run(out / "selftest").splitlines() if "batch" in line]
    assert cases == ["typical", "smallest", "odd", "large values"]


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("weights.bin", lambda data: data[:4096].ljust(len(data), b"\0"), "checksum"),
        ("weights.bin", lambda data: data[:-1], "truncated"),
        ("selftest.bin", lambda data: data[:-1], "truncated"),
        ("selftest.bin", lambda data: data[::-1], "not the recording"),
        ("libmodel.so", lambda data: b"", "libmodel.so"),
    ],
)
def test_the_selftest_fails_on_a_damaged_bundle(out, name, damage, words):
    (out / name).write_bytes(damage((out / name).read_bytes()))
    assert words in run(out / "selftest", status=1)
