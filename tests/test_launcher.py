"""`kiln` and its children import Tensorkiln's modules, whatever a project has. test_install.py does so from a wheel."""

import json
import subprocess
import sys

import pytest

from compiler import extras
from tensorkiln_launcher import python_command
from tests.app import models
from tests.app.harness import ROOT, Server, kiln
from tests.support.project import write_namesakes, write_project

PLUG_IN = """
import vendor_sdk
from compiler import plugin

class Acme(plugin.LibraryBackend):
    def library(self, target):
        raise plugin.Unavailable(vendor_sdk.GREETING)

    def routines(self, region, target):
        return []

it = Acme("acme")
"""


def install_plug_in(folder, metadata="acme-1.0.dist-info"):
    (info := folder / metadata).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tensorkiln.backends]\nacme = acme:it\n")
    (folder / "acme.py").write_text(PLUG_IN)


def test_a_plug_in_on_pythonpath_gets_our_compiler_and_its_own_modules(tmp_path):
    """It lies among a project's namesakes, and needs a module in another folder."""
    site, sdk = write_namesakes(tmp_path / "site"), tmp_path / "sdk"
    install_plug_in(site)
    sdk.mkdir()
    (sdk / "vendor_sdk.py").write_text("GREETING = 'Greetings from the SDK.'")
    for name in "celery", "logging", "onnx":
        (site / f"{name}.py").write_text("raise SystemExit(9)")
    (site / "sitecustomize.py").write_text("import app.cli, workers")
    model, spec = models.dense(tmp_path / "model.onnx"), {"target": "x86-64-v2", "backends": ["acme"]}
    settings = {"PYTHONPATH": f"{site}:{sdk}", "CELERY_CONFIG_MODULE": "app.celery", "DJANGO_SETTINGS_MODULE": "app.x"}

    with Server(tmp_path, **settings) as server:
        assert "Greetings from the SDK." in server.wait(server.submit(model, spec=spec))["error"]["detail"]
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    assert "Greetings from the SDK." in kiln("compile", model, "--spec", "spec.json", cwd=tmp_path, **settings).stderr


def test_a_plug_in_is_found_in_its_own_checkout(tmp_path):
    install_plug_in(tmp_path, "acme.egg-info")
    script = "from importlib.metadata import entry_points; print(*entry_points(group='tensorkiln.backends').names)"
    assert b"acme" in subprocess.check_output(python_command("-c", script), env={"PYTHONPATH": tmp_path})


@pytest.mark.parametrize("form", [["-m", "show"], ["show/__main__.py"], ["-c", "import show.__main__"]])
def test_a_child_imports_what_its_parent_does(form, tmp_path, monkeypatch):
    (tmp_path / "show").mkdir()
    (tmp_path / "show/__main__.py").write_text(
        "import importlib.util, json, sys, workers\n"
        "print(json.dumps([workers.__file__, importlib.util.find_spec('stray'), sys.argv[1:]]))"
    )
    project = write_project(tmp_path / "project")
    (project / "stray.py").touch()
    (project / "sitecustomize.py").write_text("import stray, workers")
    monkeypatch.syspath_prepend(tmp_path)
    printed = subprocess.check_output(python_command(*form, "-m", ""), cwd=tmp_path, env={"PYTHONPATH": project})
    assert json.loads(printed) == [str(ROOT / "workers/__init__.py"), None, ["-m", ""]]


@pytest.mark.parametrize(
    ("receipt", "installer"),
    [("pipx_metadata.json", "pipx inject tensorkiln"), ("uv-receipt.toml", "uv pip install --python")],
)
def test_an_extra_is_added_with_the_tool_that_installed_tensorkiln(receipt, installer, tmp_path, monkeypatch):
    (tmp_path / receipt).touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    command = extras.how_to_add("triton").split("`")[1]
    assert command.startswith(installer) and command.endswith('"triton==3.6.*"') and '"nvidia-cuda-nvrtc' in command
