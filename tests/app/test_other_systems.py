"""`kiln` and the client on Windows and macOS, as far as Linux can pose as them.

The process says that it is on that system. It lacks the modules, functions and files that Windows lacks, and the
packages that are required only on Linux.
"""

import json
import re
import subprocess
import sys
import threading
import tomllib
from importlib.metadata import packages_distributions

import pytest

from app.cli.replacement import locked
from compiler.target import PRESETS
from tensorkiln_client import bundle
from tests.app import models
from tests.app.harness import ROOT, environment, kiln

POSE = """
import ctypes, os, platform, signal, sys, types

platform.system, platform.machine = lambda: {system!r}, lambda: {machine!r}
sys.modules.update(dict.fromkeys({modules!r}))
for name in "fork getuid geteuid killpg sched_getaffinity sysconf O_DIRECTORY O_NOFOLLOW".split():
    delattr(os, name)
for name in "SIGCHLD SIGHUP SIGKILL pause".split():
    delattr(signal, name)

def refuse(event, arguments):
    if event in ("open", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise SystemExit(f"Only Linux has {{arguments[0]}}.")
sys.addaudithook(refuse)

# The PC has AVX2 and no AVX-512, and the Mac is an M1.
system = types.SimpleNamespace(IsProcessorFeaturePresent=lambda number: number <= 40, sysctlbyname=lambda *_: -1)
ctypes.CDLL = lambda name, load=ctypes.CDLL: system if name in ("kernel32", "libSystem.B.dylib") else load(name)
"""


def only_on_linux():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.match(r"[\w-]+", line)[0] for line in required if "'linux'" in line}
    owners = packages_distributions().items()
    packages = [module for module, own in owners if names & {each.lower().replace("_", "-") for each in own}]
    assert {"celery", "onnxruntime", "ziglang"} < set(packages)
    return [*packages, "fcntl", "grp", "pwd", "resource", "termios"]


@pytest.fixture(scope="module")
def posing(tmp_path_factory):
    """Gives the settings under which a process poses as a system."""
    modules = only_on_linux()

    def settings(system, machine):
        folder = tmp_path_factory.mktemp(system)
        (folder / "sitecustomize.py").write_text(POSE.format(system=system, machine=machine, modules=modules))
        return {"PYTHONPATH": folder, "TMPDIR": folder}

    return {"Windows": settings("Windows", "AMD64"), "macOS": settings("Darwin", "arm64")}


def test_a_pc_compiles_on_a_service_and_looks_at_the_result(posing, server, tmp_path):
    def succeeds(*arguments):
        done = kiln(*arguments, "--server", server.url, cwd=tmp_path, **posing["Windows"])
        assert done.returncode == 0, done.stderr
        return done.stdout

    model = models.dense(tmp_path / "model.onnx", location="data/w.bin")
    job = json.loads(succeeds("compile", model, "--target", "x86-64-v2", "--json"))["job"]
    models.assert_computes(tmp_path / "bundle", model)
    assert "0 nodes moved" in succeeds("diff", "bundle", job)
    assert "3 nodes placed" in succeeds("explain", job)
    assert succeeds("jobs", "delete", job) == f"Deleted job {job}.\n"


@pytest.mark.parametrize(("system", "preset"), [("Windows", "x86-64-v3-windows"), ("macOS", "aarch64-macos")])
def test_the_default_target_is_the_machine_itself(system, preset, posing, server, tmp_path):
    (tmp_path / "spec.json").write_text('{"plan_only": true}')
    flags = "--spec", "spec.json", "--server", server.url, "--json"
    done = kiln("compile", models.dense(tmp_path / "model.onnx"), *flags, cwd=tmp_path, **posing[system])
    assert done.returncode == 0, done.stderr
    job = server.get(f"/v1/jobs/{json.loads(done.stdout)['job']}")
    assert job["spec"]["target"] == PRESETS[preset].describe() and preset in done.stderr


def test_every_command_loads_and_those_that_need_linux_say_so(posing, tmp_path):
    script = """
# `kiln host`, `kiln package` and `kiln run` import these only as they run.
import app.host.routes, compiler.bundle.wheel, compiler.bundle.load, compiler.verify.cases.samples
from app.cli import kiln
for words in "--help", "targets", "compile m.onnx", "serve", "worker", "token list", "probe --card":
    print("exit", kiln(words.split(), standalone_mode=False) or 0)
"""
    settings = environment(**posing["macOS"])
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert re.findall(r"exit (\d)", done.stdout) == list("0022222"), done.stderr
    assert done.stderr.count("needs Linux, and this is macOS.") == 5
    assert re.findall(r"(?m)^(\S+) .* yes$", done.stdout) == ["aarch64-macos"]


def test_without_fcntl_a_folder_is_still_locked(tmp_path, monkeypatch):
    def enter():
        with locked(tmp_path):
            entered.set()

    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    entered, other = threading.Event(), threading.Thread(target=enter)
    with locked(tmp_path):
        other.start()
        assert not entered.wait(0.2)
    other.join()
    assert entered.is_set()


def test_windows_unpacks_no_name_that_means_something_else_there(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    refused = ["..\\up", "C:/x", "model.dll:stream", "src/NUL", "aux.c", "com1 .h", ".. /up", "model.", "a?b"]
    taken = ["model.dll", "src/runtime/api.c", "placement.x86-64-v3.json", "libaux.so", "console/null.c"]
    assert list(filter(bundle._is_below, refused + taken)) == taken
