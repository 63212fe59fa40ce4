"""Bundles for Windows, which run here under Wine."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from compiler.bundle import toolchain
from compiler.errors import GateFailed, VerificationFailed
from compiler.lower.choices import Choices
from compiler.target import PRESETS
from compiler.verify.running import emulation, wine
from tests.app.harness import ROOT, Daemon, is_alive, until
from tests.app.test_run_and_verify import answer
from tests.bundle import toy
from tests.bundle.programs import lacking, need, on_x86, run
from tests.cross.bundles import all_passed, report, selftest
from tests.cross.test_emulation import PRODUCT, RELU
from tests.support import decoders
from tests.support.networks import transformer
from tests.support.running import bundle

pytestmark = on_x86

WINDOWS = "x86-64-v2-windows"
# Windows forbids some of these characters in a name, and no code page has all of the rest.
ODD_FOLDER = 'é 模型 🔥 "%s"?'


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    need("wine")
    out = toy.build(tmp_path_factory.mktemp("windows") / "bundle", target=WINDOWS)
    toy.verify(out, target=WINDOWS)
    return out


@pytest.fixture
def out(built, tmp_path):
    return shutil.copytree(built, tmp_path / "bundle")


def under_wine(folder, program, *words, prepare=lambda variables: None):
    with wine.environment(Path(shutil.which("wine")), folder) as variables:
        prepare(variables)
        return run(shutil.which("wine"), f"D:/{program}", *words, env=variables, cwd=folder, encoding="utf-8")


def link_program(source, out, *libraries):
    """Builds `client.exe` from a file of this folder, which takes the place of selftest.c."""
    target, flags = PRESETS[WINDOWS], ["-I", toolchain.RUNTIME, "-I", out, "-O2", "-g0", "-c"]
    machine = toolchain._machine_flags(target, tuned=False)
    toolchain._zig(out / "client.o", *machine, *flags, Path(__file__).with_name(source))
    objects = out / "client.o", toolchain.runtime_object("systems/selftest_windows.c", target), *libraries
    toolchain._zig(
        out / "client.exe", *machine, *objects, *toolchain._system_flags(target), *toolchain._WINDOWS_PROGRAM
    )


def imports(path):
    need("llvm-readobj")
    blocks = run("llvm-readobj", "--coff-imports", path).split("Import {")[1:]
    return {re.search(r"Name: (\S+)", block)[1].lower(): re.findall(r"Symbol: (\S+)", block) for block in blocks}


def test_a_ranged_model_of_two_levels_verifies_and_passes_its_selftest(tmp_path):
    need("wine")
    model, spec, _ = transformer()
    target = [WINDOWS, "x86-64-v3-windows"]
    with bundle(model, **spec, name="net", target=target, verify={}, require={"verified": "any"}) as made:
        out = shutil.copytree(made, tmp_path / ODD_FOLDER)
    found, manifest = report(out, "verification"), report(out, "manifest")
    assert [(it["status"], it["how"], it["emulator"]) for it in found["levels"]] == [("passed", "emulated", "wine")] * 2
    assert {"net.dll", "net.lib", "net.h", "selftest.exe", "model.py"} < set(manifest["files"])
    assert (manifest["library"], manifest["requires"]["os"], manifest["requires"]["os_version"]) == (
        "net.dll",
        "windows",
        "10",
    )
    for flags in ("--threads", "1"), ("--threads", "2", "--level", "x86-64-v2"):
        assert all_passed(out) in selftest(out, *flags)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ((PRODUCT, "rows[task] * x[task % 255]"), "4 wrong values among 1024"),
        (("= found;", "= found; if (!tokens) __builtin_trap();"), "The run failed.*ended with"),
    ],
)
def test_a_planted_fault_is_caught_under_wine_and_by_kiln_verify(tmp_path, edit, words):
    need("wine")
    out = toy.build(tmp_path / "bundle", edit=edit, target=WINDOWS)
    with pytest.raises(VerificationFailed, match=words):
        toy.verify(out, target=WINDOWS)
    assert answer(3, "verify", out)["code"] == "verification_failed"


def test_the_commands_say_what_they_can_do_with_it(out):
    found = answer(0, "verify", out, "--threads", "2")["selftest"]
    assert (found["status"], found["how"], found["emulator"]) == ("passed", "emulated", "wine")
    assert "latency" not in found["output"]
    assert "The library is for Windows, and this machine is Linux." in answer(2, "run", out)["detail"]
    (out / "UCRTBASE.DLL").touch()
    assert answer(3, "verify", out)["files"] == ["UCRTBASE.DLL"]


def test_wine_leaves_no_file_and_no_process(out, tmp_path, monkeypatch):
    for name in "HOME", "TMPDIR", "WINEPREFIX":
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "TMPDIR"))
    assert toy.verify(out, target=WINDOWS)["status"] == "passed"
    assert list(tmp_path.glob("[HTW]*/*")) == []
    marker = f"WINEPREFIX={tmp_path}".encode()
    assert not [path for path in Path("/proc").glob("[0-9]*/environ") if marker in _content(path)]


def test_a_terminated_kiln_verify_takes_wine_with_it(out, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    (endless := tmp_path / "wine").write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\nexec sleep 60\n")
    endless.chmod(0o755)
    with Daemon(tmp_path, "verify", out, PATH=f"{tmp_path}:{os.environ['PATH']}", TMPDIR=str(temporary)) as command:
        until(lambda: _content(tmp_path / "pid"))
        assert command.stop() == 130
    assert not is_alive(int(_content(tmp_path / "pid"))) and list(temporary.iterdir()) == []


def _content(path):
    try:
        return path.read_bytes()
    except OSError:
        return b""


@pytest.mark.parametrize(
    ("lack", "words"),
    [("wine", "wine, of the packages wine and wine64, is not on PATH"), ("avx", "This machine's CPU lacks avx")],
)
def test_without_wine_or_the_cpu_only_the_same_c_is_checked(lack, words, monkeypatch):
    monkeypatch.setenv("PATH", "")
    if lack == "avx":
        monkeypatch.setattr(emulation, "host_features", lambda: PRESETS["x86-64-v2"].attrs.features)
        monkeypatch.setattr("compiler.verify.running.subject.probe_host", lambda: PRESETS["x86-64-v2"])
    with bundle(RELU, target="x86-64-v3-windows", verify={}) as out:
        found = report(out, "verification")
        assert "is for windows" in answer(2, "explain", out, "--time")["detail"]
    assert (found["status"], found["how"], found["stand_in"]["status"]) == ("not_run", None, "passed")
    assert words in found["reason"] and "The shipped binary was never run." in found["reason"]


def test_what_was_tuned_on_linux_holds_for_windows():
    linux, windows = (Choices().on(PRESETS[name], "float32") for name in ("x86-64-v2", WINDOWS))
    assert linux == windows != Choices().on(PRESETS["x86-64-v3-windows"], "float32")


def test_wine_does_not_meet_the_native_gate():
    need("wine")
    with (
        pytest.raises(GateFailed, match="verified under wine"),
        bundle(RELU, target=WINDOWS, verify={}, require={"verified": "native"}),
    ):
        pass


def test_a_program_links_the_import_library_and_loads_from_any_path(out):
    link_program("windows_client.c", out, out / "model.lib")
    deep = Path("é 模型 🔥", *["long" * 20] * 4)
    (out / deep).mkdir(parents=True)
    shutil.copy(out / "weights.bin", out / deep)
    (out / "empty.bin").touch()
    paths = {
        "weights.bin": "0 ",
        f"{deep}/weights.bin": "0 ",
        f"D:/{deep}/../{deep.name}/weights.bin".replace("/", "\\"): "0 ",
        f"//?/D:/{deep}/weights.bin": "0 ",
        "模型.bin": "4 '模型.bin' cannot be opened: File not found.",
        "src": "4 'src' is not a file. Pass the path of the bundle's weights.bin.",
        "empty.bin": "4 'empty.bin' is truncated: it has 0 bytes.",
        "latin-1": "1 The path of the weights is not in UTF-8.",
    }
    assert under_wine(out, "client.exe", "load", *paths).splitlines() == list(paths.values())

    total = 2 * toy.TABLE[np.arange(256) % 10].astype(np.float64).sum()
    assert under_wine(out, "client.exe", "run", "weights.bin").split() == [f"{total:.3f}"] * 20
    shutil.copy(out / "model.dll", out / "copy.dll")
    assert under_wine(out, "client.exe", "unload", "copy.dll", "weights.bin").split() == ["unloaded", "kept"]

    for name in "selftest.exe", "selftest.bin", "model.dll":
        shutil.copy(out / name, out / deep.parts[0])
    shutil.copy(out / "weights.bin", out / deep.parts[0])
    assert "passed: 12 of 12" in under_wine(out, f"{deep.parts[0]}/selftest.exe", "--profile", f"{deep}/résumé.json")
    assert json.loads((out / deep / "résumé.json").read_bytes())["runs"] > 0


def test_threads_fill_the_callers_processor_group_and_then_the_others(tmp_path):
    need("wine")
    link_program("windows_groups.c", tmp_path)
    printed = under_wine(tmp_path, "client.exe", "1", "31", "32", "95", "96", "159", "160").splitlines()
    whole = "f" * 16
    assert printed == [
        "160 CPUs",
        "1:",
        "31:",
        f"32: 2 {whole}",
        f"95: 2 {whole}",
        f"96: 0 {whole}",
        f"159: 0 {whole}",
        "160:",
    ]


@pytest.mark.parametrize("language", ["/TC", "/TP"])
def test_the_header_is_taken_in_msvcs_mode(built, language, tmp_path):
    """The headers of MSVC itself cannot be had here, so clang's own stddef.h and stdint.h stand in."""
    need("clang")
    (tmp_path / "user.c").write_text('#include "model.h"\nint main(void) { return model_check_cpu(); }\n')
    flags = "--driver-mode=cl", "--target=x86_64-pc-windows-msvc", "/clang:-ffreestanding", "/W4", "/WX", "-Wpedantic"
    run("clang", *flags, language, "/c", f"/I{built}", "user.c", cwd=tmp_path)
    assert "U model_check_cpu" in run("llvm-nm", tmp_path / "user.obj")


@pytest.mark.parametrize("tool", ["make", "cmake"])
def test_clang_for_mingw_rebuilds_the_dll(out, tool, monkeypatch):
    need("clang", tool, gcc := "x86_64-w64-mingw32-gcc")
    helpers = Path(run(gcc, "-print-libgcc-file-name").strip()).parent  # Debian's clang does not find them by itself.
    monkeypatch.setenv("LDFLAGS", f"-L{helpers} -static-libgcc")
    (out / "model.dll").unlink()
    if tool == "make":
        run("make", "-C", out / "src", "CC=clang --target=x86_64-w64-mingw32", "CFLAGS=-O2 -Wall -Werror")
    else:
        settings = "SYSTEM_NAME=Windows", "C_COMPILER=clang", "C_COMPILER_TARGET=x86_64-w64-mingw32"
        run("cmake", "-S", out / "src", "-B", out / "src", *(f"-DCMAKE_{each}" for each in settings))
        run("cmake", "--build", out / "src")
    assert (out / "src/model.lib").exists()
    shutil.move(out / "src/model.dll", out)
    assert "passed: 12 of 12" in selftest(out, "--threads", "2")


@pytest.fixture(scope="module")
def python_for_windows():
    """`.ci/run` installs it, with numpy. It comes with Microsoft's own C library, in place of Wine's imitation."""
    need("wine")
    if not (folder := ROOT / "build/windows-python").exists():
        lacking("Python for Windows")
    return folder


def test_the_binaries_import_only_what_windows_has(built, python_for_windows):
    for name in "model.dll", "selftest.exe":
        found = imports(built / name)
        parts = set(found) - {"kernel32.dll", "api-ms-win-core-synch-l1-2-0.dll"}
        assert parts and all(part.startswith("api-ms-win-crt-") for part in parts)
        for part in parts:
            exported = re.findall(r"Name: (\S+)", run("llvm-readobj", "--coff-exports", python_for_windows / part))
            assert set(found[part]) <= set(exported)
    exported = re.findall(r"Name: (\S+)", run("llvm-readobj", "--coff-exports", built / "model.dll"))
    assert set(exported) == set(re.findall(r"\b(model_[a-z_]+)\(", (built / "model.h").read_text()))


SCRIPT = """
import gc, json, os, pickle, shutil, sys
import numpy as np
from bundle import Model

def refusal(*arguments):
    try:
        Model(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

found = {"platform": sys.platform}
with Model(threads=2) as model, pickle.loads(pickle.dumps(model)) as copy:
    found["tokens"] = [list(each.generate([5], max_new_tokens=70)) for each in (model, copy)]
del model, copy

with Model("é 模型") as toy:
    found["y"] = toy.run(None, {"ids": [[3]], "x": [[2.0]]})[0].ravel().tolist()
    os.rename("é 模型/model.dll", "é 模型/old.dll")
    shutil.copy("bundle/model.dll", "é 模型")
    found["replaced"] = refusal("é 模型")
gc.collect()
found["closed"] = refusal("é 模型")
print(json.dumps(found))
"""


def test_model_py_runs_a_decoder_in_python_for_windows(built, python_for_windows, tmp_path):
    def with_all_of_windows(variables):
        (dlls,) = Path("/usr/lib").glob("*/wine/x86_64-windows")
        Path(variables["WINEPREFIX"], "drive_c/windows/system32").symlink_to(dlls)
        variables["WINEDLLOVERRIDES"] += ";ucrtbase=n"

    with bundle(decoders.spelled_out(), target=WINDOWS, generate=True, verify={}) as made:
        assert report(shutil.copytree(made, tmp_path / "bundle"), "verification")["how"] == "emulated"
    shutil.copytree(built, tmp_path / "é 模型")
    (tmp_path / "python").symlink_to(python_for_windows)
    (tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    found = json.loads(under_wine(tmp_path, "python/python.exe", "script.py", prepare=with_all_of_windows))
    assert found["platform"] == "win32"
    assert found["tokens"] == [decoders.Reference(decoders.spelled_out()).greedy([5], 70)] * 2
    assert found["y"] == (2 * toy.TABLE[3]).tolist()
    assert "has been replaced while a model that uses it is open" in found["replaced"]
    assert "is from another build" in found["closed"]
