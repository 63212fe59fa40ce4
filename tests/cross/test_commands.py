"""The `kiln` command on bundles of several x86 levels, and on those for another libc."""

import json
import platform
import shutil

import pytest

from compiler.bundle import toolchain
from compiler.target import PRESETS, host_libc
from compiler.verify.running.emulation import CannotRun, Command, selftest_command
from tests.app import models
from tests.app.harness import kiln
from tests.app.test_run_and_verify import answer
from tests.bundle.programs import on_x86
from tests.cross.bundles import report
from tests.support.graphs import parse
from tests.support.running import bundle

pytestmark = on_x86

V2, V3 = "x86-64-v2", "x86-64-v3"


@pytest.fixture
def compile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = models.dense(tmp_path / "model.onnx", 2)

    def compile(exit_code=0, **spec):
        (tmp_path / "spec.json").write_text(json.dumps({"target": [V2, V3], "verify": False} | spec))
        done = kiln("compile", model, "--spec", "spec.json", "--out", "out", "--json", cwd=tmp_path)
        assert done.returncode == exit_code, done.stderr
        return json.loads(done.stdout)

    return compile


def test_a_plan_leaves_nothing_in_the_way_of_the_next_compile(compile, tmp_path):
    for _ in range(2):
        assert compile(plan_only=True)["placement"]["level"] == V3
    left = {"kiln-outcome.json", "placement.json"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*left, f"placement.{V2}.json"}
    compile(plan_only=True, target=V3)
    assert {path.name for path in (tmp_path / "out").iterdir()} == left


def test_a_missed_gate_names_its_level(compile):
    assert f"outside native at the level {V3}." in compile(3, require={"min_offload": 1})["detail"]


def test_the_level_that_is_timed_is_that_of_the_placement(compile, tmp_path):
    compile()
    kernels = answer(0, "explain", f"out/placement.{V2}.json", "--time")["kernels"]
    assert {it["name"] for it in kernels} == {
        it["name"] for it in report(tmp_path / "out", f"placement.{V2}")["kernels"]
    }
    assert all(it["measured_seconds"] > 0 for it in kernels)

    shutil.copyfile(f"out/placement.{V2}.json", "out/kept.json")
    assert "needs a bundle's folder" in answer(2, "explain", "out/kept.json", "--time")["detail"]


def test_run_says_that_a_library_is_for_another_libc(monkeypatch, tmp_path):
    """Linking the static self-test builds all of musl, which takes over a minute for each architecture. The tests of
    emulation do so for aarch64, so here its sources are only compiled."""

    def unlinked(target, is_static):
        for name in "loader.c", "selftest.c":
            toolchain.compile_baseline(toolchain.RUNTIME / name, target, tmp_path / "selftest.o")
        return tmp_path / "selftest.o"

    monkeypatch.setattr(toolchain, "selftest_program", unlinked)
    with bundle(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), target=f"{V2}-musl") as out:
        assert "The library is for musl, and this Python runs on glibc." in answer(2, "run", out)["detail"]


@pytest.mark.parametrize(
    ("system", "machine", "target", "program"),
    [("Windows", "AMD64", "x86-64-v3-windows", "selftest.exe"), ("Darwin", "arm64", "aarch64-macos", "selftest")],
)
def test_windows_and_macos_run_their_own_bundles_and_no_others(system, machine, target, program, monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps({"target": target}))
    assert selftest_command(tmp_path) == Command((str(tmp_path / program),))
    assert host_libc() == PRESETS[target].attrs.libc
    manifest.write_text(json.dumps({"target": V3}))
    with pytest.raises(CannotRun, match=r"^The library is for Linux, and this machine is (Windows|macOS)\.$"):
        selftest_command(tmp_path)
