"""`kiln run` and `kiln verify`, on a bundle for this machine and on one for another."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

from app.cli import kiln
from compiler.pipeline import compile_model
from compiler.spec import parse_spec
from tests.app import models
from tests.app.models import HOST, rows_of
from tests.app.placements import rewrite
from tests.support.needs import emulator_for

ROWS = {"rows": {"min": 1, "max": 9}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "model.onnx", "rows")


def compiled(model, name, **spec):
    (folder := model.parent / name).mkdir()
    compile_model(model, parse_spec({"target": HOST, "dims": ROWS} | spec), folder)
    return folder


@pytest.fixture(scope="module")
def original(model):
    return compiled(model, "original")


@pytest.fixture
def bundle(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original, tmp_path / "my bundle")


def call(*arguments):
    return CliRunner().invoke(kiln, list(map(str, arguments)), catch_exceptions=False)


def answer(exit_code, *arguments):
    done = call(*arguments, "--json")
    assert done.exit_code == exit_code, done.output
    return json.loads(done.stdout)


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x40
    path.write_bytes(content)


def test_run_saves_the_outputs_of_each_case_and_times_it(bundle, model):
    np.savez("in.npz", **{"3/x": rows_of(3)["x"], "7/x": rows_of(7)["x"]})
    cases = answer(0, "run", bundle, "--inputs", "in.npz", "--save", "results", "--runs", 4, "--threads", 1)["cases"]
    assert [it["outputs"] for it in cases] == [[{"name": "y", "dtype": "float32", "shape": [n, 24]}] for n in (3, 7)]
    assert all(it["runs"] == 4 and 0 < it["min_seconds"] <= it["median_seconds"] <= it["max_seconds"] for it in cases)
    for count in (3, 7):
        [want] = onnxruntime.InferenceSession(model).run(None, rows_of(count))
        np.testing.assert_allclose(np.load("results")[f"{count}/y"], want, atol=1e-5)

    np.savez("in.npz", **rows_of(2))
    assert "y: float32[2, 24]" in call("run", bundle, "--inputs", "in.npz", "--save", "results", "--runs", 1).stdout
    assert list(np.load("results")) == ["y"]


@pytest.mark.parametrize(
    ("arrays", "flags", "hint"),
    [
        ({"X": np.zeros((2, 16), "f")}, [], "Did you mean 'x'?"),
        ({"x": np.zeros((2, 16))}, [], "is float64"),
        (rows_of(10), [], "[10, 16]"),
        (rows_of(0), [], "1..9"),
        (rows_of(1), ["--save", "in.npz"], "overwrite the inputs"),
        (rows_of(1), ["--save", "absent/out.npz", "--runs", 1], "'absent/out.npz'"),
    ],
)
def test_run_names_what_is_wrong_with_its_files(bundle, arrays, flags, hint):
    np.savez("in.npz", **arrays)
    assert hint in answer(2, "run", bundle, "--inputs", "in.npz", *flags)["detail"]


def test_run_without_inputs_lists_them(bundle):
    assert "'x', float32[rows, 16]" in answer(2, "run", bundle)["detail"]


def test_a_whole_bundle_verifies(bundle):
    result = answer(0, "verify", bundle, "--threads", 1)
    assert {"libmodel.so", "weights.bin"} <= set(result["files"])
    assert (result["selftest"]["status"], result["selftest"]["how"]) == ("passed", "native")
    assert "latency" in result["selftest"]["output"]


@pytest.mark.parametrize("command", ["run", "verify"])
def test_every_damaged_file_is_named_and_none_is_run(bundle, command):
    flip(bundle / "weights.bin", -1)
    (bundle / "model.py").write_text("raise SystemExit(77)")
    (bundle / "model.h").unlink()
    problem = answer(3, command, bundle)
    assert (problem["code"], problem["files"]) == ("damaged_bundle", ["model.h", "model.py", "weights.bin"])


@pytest.mark.parametrize(
    ("harm", "exit_code", "hint"),
    [
        (lambda bundle: rewrite(bundle, "selftest.bin", lambda data: data[:-1] + b"\x7f"), 3, "wrong values"),
        (lambda bundle: rewrite(bundle, "selftest.bin", lambda data: data[:40]), 3, "truncated"),
        (lambda bundle: (bundle / "selftest").unlink(), 3, "'selftest' cannot be read"),
        (lambda bundle: (bundle / "selftest.bin").unlink(), 3, "'selftest.bin' is missing"),
        (lambda bundle: (bundle / "verification.json").unlink(), 3, "'verification.json' cannot be read"),
        (lambda bundle: (bundle / "verification.json").write_text("{}"), 3, "no digest of selftest.bin"),
        (lambda bundle: (bundle / "manifest.json").write_text("{"), 3, "manifest.json"),
        (lambda bundle: (bundle / "selftest").chmod(0o644), 2, "chmod +x"),
        (lambda bundle: (bundle / "manifest.json").unlink(), 2, "only a placement"),
        (shutil.rmtree, 2, "not a folder"),
    ],
)
def test_verify_tells_a_bad_bundle_from_one_that_it_cannot_try(bundle, harm, exit_code, hint):
    harm(bundle)
    assert hint in answer(exit_code, "verify", bundle)["detail"]


def test_a_selftest_without_answers_is_not_said_to_pass(model):
    assert answer(0, "verify", compiled(model, "unproven", verify=False))["selftest"]["status"] == "not_compared"


@pytest.mark.parametrize(("target", "emulator"), [("riscv64", "qemu-riscv64"), ("wasm32", "node")])
def test_another_architecture_is_emulated_and_never_timed(model, monkeypatch, target, emulator):
    assert emulator_for(target) == emulator
    foreign = compiled(model, target, target=target)
    selftest = answer(0, "verify", foreign)["selftest"]
    assert (selftest["status"], selftest["how"], selftest["emulator"]) == ("passed", "emulated", emulator)
    assert " ms" not in selftest["output"]
    assert f"The library is for {target}" in answer(2, "run", foreign)["detail"]

    monkeypatch.setenv("PATH", "")
    assert f"{emulator}, of the package" in answer(2, "verify", foreign)["detail"]
    assert answer(0, "verify", foreign, "--digests-only")["selftest"] is None
