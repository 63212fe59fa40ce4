"""Tensorkiln as users install it: in a new environment, away from the checkout, with no C compiler on the PATH."""

import shutil
import subprocess
import sys

import pytest

from tests.app import models
from tests.app.harness import ROOT, Server, environment, lacking


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        lacking("git, and a clone of the repository")
    return f"git+{ROOT.as_uri()}"


@pytest.fixture
def venv(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")  # pytest keeps its last few temporary folders, and this one is large.


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_compiles_and_runs_a_model(tmp_path, venv, source):
    run(venv / "python", "-m", "pip", "install", "--no-compile", source(tmp_path))
    model = models.dense(tmp_path / "model.onnx")
    alone = {"PATH": venv, "PYTHONPATH": "", "KILN_CACHE_DIR": tmp_path / "cache"}
    options = {"cwd": tmp_path, "env": environment(**alone)}

    run(venv / "kiln", "compile", model, "--out", "here", **options)
    with Server(tmp_path, program=venv / "kiln", **alone) as server:
        run(venv / "kiln", "compile", model, "--out", "served", "--target", "host", "--server", server.url, **options)

    for bundle in ("here", "served"):
        models.assert_computes(tmp_path / bundle, model)
        run(tmp_path / bundle / "selftest", cwd=tmp_path / bundle)
    script = "from here import Model; print(Model().get_outputs()[0].shape)"
    assert run(venv / "python", "-c", script, **options) == "[4, 24]\n"
