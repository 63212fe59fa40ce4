"""What the commands say of a model that is compiled with no spec, and that their hints work as they are printed."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest

from tests.app import models
from tests.app.harness import kiln
from tests.app.placements import answer, run
from tests.support.graphs import normal, parse
from tests.support.running import bundle


def table_of(printed):
    return [re.split(r"  +", line, maxsplit=1) for line in printed.splitlines()]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Gives the folder that has the model and its bundle, and the summary."""
    folder = tmp_path_factory.mktemp("open")
    models.dense(folder / "model.onnx", "rows")
    done = kiln("compile", "model.onnx", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Gives a function that plans a model into a new folder, and returns that folder and the summary."""
    monkeypatch.setattr("signal.signal", lambda number, handler: None)

    def plan(model, *flags, **spec):
        (tmp_path / "spec.json").write_text(json.dumps({"plan_only": True, **spec}))
        out = tmp_path / f"plan{len(list(tmp_path.iterdir()))}"
        return out, run("compile", model, "--spec", tmp_path / "spec.json", "--out", out, *flags)

    return plan


def test_a_model_compiles_with_no_flags_and_the_summary_says_what_is_open(compiled):
    folder, summary = compiled
    models.assert_computes(folder / "bundle", folder / "model.onnx", models.rows_of(5000))
    said = dict(table_of(summary))
    assert said["open size"] == "rows is 0 or more, typically 1024"
    assert re.fullmatch(r"follows the run; [\d.]+ kB with one thread at the typical sizes", said["memory"])
    assert said["verification"].startswith("passed")


@pytest.mark.parametrize(("label", "name"), [("rows", "rows"), ("past + 1", "past + 1"), (None, "x[0]")])
def test_the_hints_do_what_they_say(plan, tmp_path, label, name):
    model = models.dense(tmp_path / "model.onnx", label)
    _, summary = plan(model)
    typical, limited = (shlex.split(flag) for flag in re.findall(r"--dim .*", summary))
    found = answer("explain", plan(model, typical[0], typical[1].replace("@1024", "@3"))[0])
    assert found["dims"] == {name: {"min": 0, "max": None, "typical": 3}}
    assert found["open_sizes"] == {"dims": [name], "tensors": []}
    folder, summary = plan(model, *limited)
    assert "open_sizes" not in answer("explain", folder) and "hint" not in dict(table_of(summary))
    assert dict(table_of(summary))["size"] == f"{name} is 0..8192, typically 1024"


def test_explain_shows_an_inferred_range_and_a_size_that_data_decides(plan, tmp_path):
    text = """(float[length] x, int64 n) => (y, steps) {
        s = Shape(x)  head = Slice(table, start, s)  y = Add(x, head)  steps = Range(zero, n, one)
    }"""
    weights = {"table": normal(512), "start": np.array([0]), "zero": np.int64(0), "one": np.int64(1)}
    onnx.save(parse(text, **weights), model := tmp_path / "model.onnx")
    said = run("explain", plan(model)[0])
    assert "Open sizes: length is 0..512, typically 512; data decides the size of steps.\nMemory follows" in said
    assert "--dim length=..512@512" in said
    [bounds] = re.findall(r'"bounds": (.*)', said)
    assert "follows" not in run("explain", plan(model, "--dim", "length=..512", bounds=json.loads(bounds))[0])


def test_a_shape_gives_an_input_its_rank(plan, tmp_path):
    _, summary = plan(models.rankless(tmp_path / "model.onnx"), "--shape", "x=1..@7,16")
    assert dict(table_of(summary))["open size"] == "x[0] is 1 or more, typically 7"


def test_diff_shows_that_a_size_was_opened(compiled, plan):
    opened, (fixed, _) = compiled[0] / "bundle", plan(compiled[0] / "model.onnx", "--dim", "rows=4")
    assert "Old: Every size is fixed.\nNew: Open sizes: rows is 0 or more" in run("diff", fixed, opened)
    found = answer("diff", fixed, opened, "--fail-on-regression")
    assert (found["old"]["open_sizes"], found["new"]["open_sizes"]["dims"]) == (None, ["rows"])


def test_run_takes_any_size_and_gives_the_flag_that_tunes_for_it(compiled, tmp_path):
    np.savez(tmp_path / "in.npz", **models.rows_of(5000))
    said = dict(table_of(run("run", compiled[0] / "bundle", "--inputs", tmp_path / "in.npz", "--runs", 1)))
    assert (said["output"], said["open size"]) == ("y: float32[5000, 24]", "rows is 0 or more, typically 1024")
    assert said["memory"].startswith("follows the run") and said["hint"].endswith("--dim rows=@5000")


def test_run_says_when_a_case_needs_more_memory_than_it_may_have(tmp_path):
    model = parse("(int64 n) => (y) { y = Range(zero, n, one) }", zero=np.int64(0), one=np.int64(1))
    np.savez(tmp_path / "in.npz", n=np.int64(1_000_000))
    with bundle(model, require={"max_memory_bytes": 1 << 20}) as folder:
        problem = answer("run", folder, "--inputs", tmp_path / "in.npz", status=1)
    assert problem["code"] == "limit_exceeded" and "8000000 bytes" in problem["detail"]
