"""Tensorkiln as users install it: in a new environment, away from the checkout, with no C compiler on the PATH.

Installing the dependencies takes longer than all the rest, so one environment goes through every step.
"""

import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from tests.app import models
from tests.app.harness import ROOT, Server, environment, lacking
from tests.support.graphs import normal, parse
from tests.support.installing import new_environment, pip, run

# pip compiles nothing here, so the first process must leave bytecode for the others.
PLAIN = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}


@pytest.fixture
def venv(tmp_path):
    yield new_environment(tmp_path / "venv")
    shutil.rmtree(tmp_path / "venv")  # pytest keeps its last few temporary folders, and this one is large.


def test_an_installed_copy_does_everything(tmp_path, venv):
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        lacking("git, and a clone of the repository")
    pip(venv, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    pip(venv, "install", "--no-compile", *tmp_path.glob("*.whl"))
    compiles_and_runs_a_model(tmp_path / "wheel", venv, KILN_CACHE_DIR=tmp_path / "empty cache")

    pip(venv, "install", "--no-compile", ROOT / "examples/kiln-openblas")
    uses_the_example_plug_in(tmp_path, venv)

    pip(venv, "install", "--no-compile", "--no-deps", "--force-reinstall", f"git+{ROOT.as_uri()}")
    compiles_and_runs_a_model(tmp_path / "git", venv)


def compiles_and_runs_a_model(folder, venv, **settings):
    model = models.dense(folder / "model.onnx")
    alone = {"PATH": venv, **PLAIN, **settings}
    options = {"cwd": folder, "env": environment(**alone)}

    run(venv / "kiln", "compile", model, "--out", "here", **options)
    with Server(folder, program=venv / "kiln", **alone) as server:
        run(venv / "kiln", "compile", model, "--out", "served", "--target", "host", "--server", server.url, **options)

    for bundle in ("here", "served"):
        models.assert_computes(folder / bundle, model)
        run(folder / bundle / "selftest", cwd=folder / bundle)
    script = "from here import Model; print(Model().get_outputs()[0].shape)"
    assert run(venv / "python", "-c", script, **options) == "[4, 24]\n"


def uses_the_example_plug_in(tmp_path, venv):
    text = """(float[n, 3, 40] x, double[n, 40] z) => (y, wide, g) {
        t = MatMul(x, w)  biased = Add(b, t)  r = Relu(biased)  y = MatMul(r, v)  wide = MatMul(z, u)
        flat = Flatten<axis = 2>(r)  g = Gemm<transB = 1>(flat, square, b)
    }"""
    weights = {"w": normal(40, 24), "b": normal(24), "v": normal(24, 5), "u": normal(40, 50, dtype=np.float64)}
    onnx.save(parse(text, square=normal(24, 24), **weights), tmp_path / "model.onnx")
    alone = {"PATH": venv, **PLAIN}

    def compile(out, **spec):
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        command = [venv / "kiln", "compile", "model.onnx", "--dim", "n=0..13", "--spec", "spec.json", "--out", out]
        return subprocess.run(command, cwd=tmp_path, env=environment(**alone), capture_output=True, text=True)

    done = compile("bundle", backends=["openblas"], require={"verified": "native"})
    assert done.returncode == 0, done.stderr
    placement = json.loads((tmp_path / "bundle/placement.json").read_bytes())
    assert [(node["backend"], node["pattern"]) for node in placement["nodes"]] == [
        *[("openblas", "dense")] * 2,
        ("native", None),
        ("openblas", None),
        *[("native", None)] * 2,
        ("openblas", None),
    ]
    assert placement["nodes"][4]["declined"][0]["reason"] == "the factors are float64; openblas takes float32"
    (wide,) = (kernel for kernel in placement["kernels"] if kernel["name"] in placement["nodes"][4]["kernels"])
    assert wide["intrinsics"] and all(name.startswith("example.") for name in wide["intrinsics"])

    assert compile("missed", backends=["openblas"], require={"min_offload": 0.99}).returncode == 3
    assert {path.name for path in (tmp_path / "missed").iterdir()} == {"kiln-outcome.json", "placement.json"}

    refused = compile("no_extra", backends=["dnnl"])
    assert (refused.returncode, "tensorkiln[dnnl]" in refused.stderr) == (2, True)
    with Server(tmp_path, "--no-worker", program=venv / "kiln", **alone) as server:
        offered = server.get("/v1/backends")
    available = {each["name"]: each["available"] for each in offered["backends"] + offered["intrinsics"]}
    assert available == {"dnnl": False, "native": True, "openblas": True, "float64-tiles": True}

    pip(venv, "uninstall", "--yes", "kiln-openblas", "scipy-openblas32")
    moved = (tmp_path / "bundle").rename(tmp_path / "moved")
    assert "passed" in run(moved / "selftest")
    run(venv / "python", "-c", "from moved import Model; Model()", cwd=tmp_path)
