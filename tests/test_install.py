"""Tensorkiln as users install it: in a new environment, away from the checkout, with no C compiler on the PATH, and
beside a project whose modules have the same names as its own.

Installing the dependencies and building the C library take longer than all the rest, so one environment goes through
every step.
"""

import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

from tests.app import models
from tests.app.harness import ROOT, Server, environment, lacking
from tests.support.graphs import normal, parse
from tests.support.installing import run, uv
from tests.support.project import write_namesakes, write_project

# Nothing is compiled as it is installed, so the first process must leave bytecode for the others.
PLAIN = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}

WHOSE = "import app.cli, compiler.plugin, workers; print(app.cli.OWNER, compiler.plugin.OWNER, workers.OWNER)"


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The folder in which uv keeps an environment for each tool."""
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        lacking("git, and a clone of the repository")
    monkeypatch.setenv("UV_TOOL_DIR", str(tmp_path / "tools"))
    monkeypatch.setenv("UV_TOOL_BIN_DIR", str(tmp_path / "bin"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield tmp_path / "tools"
    shutil.rmtree(tmp_path / "tools")  # pytest keeps its last few temporary folders, and this one is large.


def test_an_installed_copy_does_everything(tmp_path, tools):
    uv("build", "--python", sys.executable, "--out-dir", tmp_path, ROOT)  # This builds the wheel from the sdist.
    [wheel] = tmp_path.glob("*.whl")
    holds_every_file_and_no_other(wheel)
    uv("tool", "install", "--python", sys.executable, wheel)
    venv = tools / "tensorkiln/bin"
    run(venv / "python", "-c", "from compiler.plugin import LibraryBackend", cwd=tmp_path, env=environment(**PLAIN))

    # The project is installed in the same environment too.
    write_namesakes(*tools.glob("tensorkiln/lib/*/site-packages"))
    assert run(venv / "python", "-c", WHOSE, cwd=tmp_path) == "project project project\n"
    compiles_and_runs_a_model(tmp_path / "wheel", venv, KILN_CACHE_DIR=tmp_path / "empty cache")

    uv("pip", "install", "--python", venv / "python", ROOT / "examples/kiln-openblas")
    uses_the_example_plug_in(tmp_path, venv)

    uv("pip", "uninstall", "--python", venv / "python", "tensorkiln")
    assert run(venv / "python", "-c", WHOSE, cwd=tmp_path) == "project project project\n"
    uv("pip", "install", "--python", venv / "python", f"git+{ROOT.as_uri()}")
    compiles_and_runs_a_model(tmp_path / "git", venv)


def holds_every_file_and_no_other(wheel):
    def files(folder, *names):
        return run("git", "ls-files", "--cached", "--others", "--exclude-standard", *names, cwd=ROOT / folder).split()

    private = [f"tensorkiln-packages/{name}" for name in files(".", "app", "compiler", "workers")]
    expected = {*private, *files("client", "tensorkiln_client"), "tensorkiln.pth", "tensorkiln_launcher.py"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def compiles_and_runs_a_model(folder, venv, **settings):
    project = write_project(folder / "project", venv / "python")
    model = models.dense(folder / "model.onnx")
    inside = {"PATH": venv, **PLAIN, "PYTHONPATH": project, **settings}
    options = {"cwd": project, "env": environment(**inside)}

    run(venv / "kiln", "compile", model, "--out", "../here", **options)
    with Server(project, program=venv / "kiln", **inside) as server:
        flags = "--out", "../served", "--target", "host", "--server", server.url
        run(venv / "kiln", "compile", model, *flags, **options)
        assert server.http.get("/").status_code == 200

    for bundle in ("here", "served"):
        models.assert_computes(folder / bundle, model)
        run(folder / bundle / "selftest", cwd=folder / bundle)
    script = "from here import Model; print(Model().get_outputs()[0].shape)"
    assert run(venv / "python", "-c", script, cwd=folder, env=environment(**PLAIN)) == "[4, 24]\n"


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
    assert (refused.returncode, '/tensorkiln" "onednn-devel-cpu-gomp==' in refused.stderr) == (2, True)
    with Server(tmp_path, "--no-worker", program=venv / "kiln", **alone) as server:
        offered = server.get("/v1/backends")
    available = {each["name"]: each["available"] for each in offered["backends"] + offered["intrinsics"]}
    assert available == {"dnnl": False, "native": True, "openblas": True, "float64-tiles": True}

    uv("pip", "uninstall", "--python", venv / "python", "kiln-openblas", "scipy-openblas32")
    moved = (tmp_path / "bundle").rename(tmp_path / "moved")
    assert "passed" in run(moved / "selftest")
    run(venv / "python", "-c", "from moved import Model; Model()", cwd=tmp_path)
