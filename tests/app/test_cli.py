"""The `kiln` command. A compile behaves the same in its own process and on a service."""

import json
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from compiler.target import PRESETS, resolve_target
from tests.app import models
from tests.app.harness import Daemon, kiln, until
from tests.app.models import HOST, assert_computes, rows_of
from tests.app.placements import run
from tests.bundle.test_build import contents
from workers.archive import names_in


@pytest.fixture(params=["here", "server"])
def compile(request, tmp_path):
    where = ["--server", request.getfixturevalue("server").url] if request.param == "server" else []
    return lambda model, *flags: kiln("compile", model, "--out", "out", *where, *flags, cwd=tmp_path)


def failed(done, exit_code, code):
    """Checks a failure under --json, and gives its `detail`."""
    assert (done.returncode, "Traceback" in done.stderr) == (exit_code, False), done.stderr
    problem = json.loads(done.stdout)
    assert problem["code"] == code and problem["detail"] in done.stderr
    return problem["detail"]


def test_compile_finds_external_data_and_lays_flags_over_the_spec(compile, tmp_path):
    model = models.dense(tmp_path / "my models/net.onnx", "rows", location="data/w.bin")
    spec = json.dumps({"name": "net", "dims": {"rows": 2}}, indent=2)
    (tmp_path / "spec.json").write_text(spec, encoding="utf-8-sig", newline="\r\n")
    np.savez(tmp_path / "in.npz", **rows_of(3))
    flags = ["--spec", "spec.json", "--target", "host", "--dim", "rows=1..9", "--samples", "in.npz", "--json"]

    done = compile("my models/net.onnx", *flags)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["manifest"]["name"], result["manifest"]["target"]) == ("net", HOST)
    assert (result["verification"]["status"], result["verification"]["inputs"]) == ("passed", "samples")
    assert "%]" in done.stderr
    assert_computes(tmp_path / "out", model, rows_of(9))


def test_a_model_in_a_hugging_face_cache_compiles(compile, tmp_path):
    model = models.cached(models.dense(tmp_path / "export/model.onnx", location="model.onnx_data"), tmp_path / "hub")
    done = compile(model, "--target", "host")
    assert "passed against onnxruntime" in done.stdout, done.stderr
    assert_computes(tmp_path / "out", model)

    blob = model.with_name("model.onnx_data").resolve()
    blob.symlink_to(blob.rename(tmp_path / "secret"))
    done = compile(model, "--target", "host", "--json")
    assert "leads out" in failed(done, 1, "invalid_model") and "Submitted" not in done.stderr


def test_the_summary_says_that_only_the_c_of_a_library_was_checked(dense, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # So there is no emulator.
    done = kiln("compile", dense, "--target", "aarch64", "--out", "out", cwd=tmp_path)
    said = " ".join(done.stdout.split())
    assert done.returncode == 0, done.stderr
    assert "verification not run." in said and "The shipped binary was never run." in said
    assert "3 of 3 cases passed on the stand-in." in said


def test_a_missed_gate_leaves_only_reports(compile, dense, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps({"target": "host", "require": {"min_offload": 1}}))
    assert "min_offload" in failed(compile(dense, "--spec", "spec.json", "--json"), 3, "gate_failed")
    assert "placement.json" in names_in(tmp_path / "out")
    assert set(names_in(tmp_path / "out")) <= {"placement.json", "verification.json", "kiln-outcome.json"}


def test_a_missed_gate_and_a_plan_leave_the_bundle_alone(compile, dense, tmp_path):
    assert compile(dense, "--target", "host").returncode == 0
    bundle, reports = contents(tmp_path / "out"), "reports are in 'out/kiln-reports'"
    for spec, exit_code in ({"require": {"min_offload": 1}}, 3), ({"plan_only": True}, 0):
        (tmp_path / "spec.json").write_text(json.dumps({"target": "aarch64"} | spec))
        done = compile(dense, "--spec", "spec.json", *["--json"] * bool(exit_code))
        assert done.returncode == exit_code and reports in done.stdout, done.stderr
        found = contents(tmp_path / "out")
        assert json.loads(found.pop("kiln-reports/kiln-outcome.json"))["status"] == (
            "failed" if exit_code else "succeeded"
        )
        assert json.loads(found.pop("kiln-reports/placement.json"))["nodes"] and found == bundle


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({}, {"model": r"net\x1b é.onnx"}),
        ({"model": "mine"}, {}),
        ({f"key{number}": "" for number in range(32)}, {}),
    ],
)
def test_a_job_is_labelled_with_the_models_file_name(server, tmp_path, monkeypatch, given, added):
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    model = models.unsupported(tmp_path / "net\x1b é.onnx")
    flags = [f"--label={key}={value}" for key, value in given.items()]
    run("compile", model, "--target", "aarch64", "--server", server.url, "--out", tmp_path / "out", *flags, status=1)
    assert server.get("/v1/jobs", limit=1)["jobs"][0]["labels"] == given | added


def test_a_bad_model_fails_and_leaves_nothing(compile, tmp_path):
    (tmp_path / "empty.onnx").touch()
    assert "empty" in failed(compile("empty.onnx", "--target", "aarch64", "--json"), 1, "invalid_model")
    assert not (tmp_path / "out").exists()


def test_absent_data_is_named(compile, tmp_path):
    model = models.dense(tmp_path / "model.onnx", location="w.bin")
    (tmp_path / "w.bin").unlink()
    assert "w.bin" in failed(compile(model, "--target", "aarch64", "--json"), 1, "missing_data")


def test_the_default_target_is_this_machine_and_the_result_is_readable(dense, tmp_path):
    done = kiln("compile", dense, "--out", tmp_path)
    assert "x: float32[4, 16]" in done.stdout and "passed against onnxruntime" in done.stdout, done.stderr
    assert json.loads((tmp_path / "manifest.json").read_text())["target"] == HOST


@pytest.mark.parametrize(
    ("flags", "code", "hint"),
    [
        (["--spec", '{"target": "aarch64"}'], "invalid_request", "--spec takes a file's name"),
        (["--target", "arm64"], "invalid_spec", "Did you mean 'aarch64'?"),
        (["--dim", "rows:4"], "invalid_spec", "NAME=SIZE"),
        (["--dim", "rows=9..1"], "invalid_spec", "above max"),
        (["--spec", "absent.json"], "invalid_request", "'absent.json'"),
        (["--samples", "."], "invalid_request", "Is a directory"),
        (["--out", "/dev/null/out"], "invalid_request", "/dev/null/out"),
        (["--server", "http://127.0.0.1:1"], "invalid_spec", "--target"),
        (["--server", "127.0.0.1:1", "--target", "host"], "invalid_request", "must be a URL"),
    ],
)
def test_misuse_exits_with_2(dense, tmp_path, flags, code, hint):
    assert hint in failed(kiln("compile", dense, "--out", "out", "--json", *flags, cwd=tmp_path), 2, code)


def test_an_unreachable_service_exits_with_4(dense, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = "http://{}:{}".format(*deaf.getsockname())
        done = kiln("compile", dense, "--out", tmp_path, "--target", "host", "--server", url, "--json")
    assert url in failed(done, 4, "unavailable")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_the_job(api, dense, tmp_path, number):
    with Daemon(tmp_path, "compile", dense, "--out", "out", "--target", "host", "--server", api.url) as command:
        until(lambda: "queued" in command.log)
        assert command.stop(number) == 130
        [id] = [line.split()[-1].rstrip(".") for line in command.log.splitlines() if line.startswith("Cancelled")]
    assert api.get(f"/v1/jobs/{id}")["status"] == "cancelled"
    assert not (tmp_path / "out").exists()


def test_jobs_lists_by_filter(api):
    kept, cancelled = (api.submit(labels={"cli": "[bold]a&b"}) for _ in range(2))
    api.http.post(f"{cancelled}/cancel")
    flags = ["--server", api.url, "--label", "cli=[bold]a&b", "--status", "queued"]
    [_, row] = kiln("jobs", *flags).stdout.splitlines()
    assert row.startswith(api.get(kept)["id"]) and row.endswith("cli=[bold]a&b")
    assert json.loads(kiln("jobs", *flags, "--json").stdout)["jobs"] == [api.get(kept)]


def test_targets_are_the_services(api):
    listed = json.loads(kiln("targets", "--json").stdout)["targets"]
    assert {"targets": [preset | {"runs_on": []} for preset in listed], "workers": []} == api.get("/v1/targets")
    assert [line.split()[0] for line in kiln("targets").stdout.splitlines()[1:]] == list(PRESETS)


def test_what_probe_prints_is_a_target(api):
    printed = kiln("probe").stdout
    assert api.get(api.submit(target=printed))["spec"]["target"] == resolve_target(HOST).describe()


def test_the_command_starts_without_the_compiler_or_the_service():
    """Every step of a pipeline pays for what is imported here. The help imports every subcommand."""
    script = "import sys, app.cli; app.cli.kiln(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "app.cli.compile" in loaded
    assert {"onnx", "compiler.ops", "compiler.placement", "compiler.bundle", "fastapi", "sqlalchemy"}.isdisjoint(loaded)
