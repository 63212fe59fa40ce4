import ctypes
import hashlib
import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from compiler.bundle.build import build_bundle
from compiler.bundle.manifest import memory_bytes
from compiler.bundle.toolchain import RUNTIME
from compiler.errors import CompilerBug, KilnError
from compiler.ir.dtypes import DType
from compiler.ir.types import Port, TensorType
from compiler.target import probe_host, resolve_target
from compiler.target.kinds import FEATURES
from tests.bundle import toy
from tests.bundle.programs import need, run
from tests.support.kernels import compile_library

EVIDENCE = {"selftest.bin", "verification.json"}
ANSWER = {"answer.c": '__attribute__((visibility("default"))) int answer(int x) { return 2 * x; }'}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_output(port):
    return replace(toy.linked(), signature=replace(toy.SIGNATURE, outputs=(port,)))


def test_the_manifest_describes_the_bundle(toy_bundle):
    files = contents(toy_bundle)
    manifest = json.loads(files.pop("manifest.json"))
    assert {"libmodel.so", "model.h", "model.py", "weights.bin", "src/toy.c", "src/Makefile", "selftest"} < set(files)
    assert manifest["files"] == {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
        if name not in EVIDENCE
    }
    assert manifest["target"] == probe_host().describe()
    assert manifest["requires"]["cpu_features"] == list(probe_host().attrs.features)
    assert manifest["inputs"][0] == {
        "name": "ids",
        "dtype": "int64",
        "shape": ["batch", "length"],
        "max_shape": [4, 64],
    }
    assert manifest["dims"]["length"] == {"min": 0, "max": 64, "typical": 16}
    assert manifest["memory"]["total_bytes"] == memory_bytes(toy.linked()) == 320 + 4096 + 16


def test_the_binaries_need_no_newer_glibc_than_the_manifest_says(toy_bundle):
    stated = json.loads((toy_bundle / "manifest.json").read_text())["requires"]["glibc"]
    for name in ("libmodel.so", "selftest"):
        newest = max(map(int, re.findall(rb"GLIBC_2\.(\d+)", (toy_bundle / name).read_bytes())))
        assert newest <= int(stated.removeprefix("2."))


def test_another_folder_cache_and_environment_give_the_same_bytes(toy_bundle, tmp_path):
    (tmp_path / "stdint.h").write_text("#error The environment reached the C compiler.")
    changes = {"KILN_CACHE_DIR": "cache", "TMPDIR": str(tmp_path), "CPATH": str(tmp_path), "PYTHONHASHSEED": "7"}
    environment = {**os.environ, **changes, "PYTHONPATH": str(Path(__file__).parents[2])}
    script = "import pathlib; from tests.bundle import toy; toy.build(pathlib.Path('some where/-else'))"
    run(sys.executable, "-c", script, env=environment, cwd=tmp_path)
    ours = {name: data for name, data in contents(toy_bundle).items() if name not in EVIDENCE}
    assert contents(tmp_path / "some where/-else") == ours


def test_the_cache_does_not_grow_with_each_model(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    compile_library(ANSWER, probe_host(), tmp_path / "first.so")
    before = set(contents(tmp_path / "cache"))
    compile_library({"other.c": ANSWER["answer.c"].replace("2", "3")}, probe_host(), tmp_path / "second.so")
    assert set(contents(tmp_path / "cache")) == before
    assert ctypes.CDLL(tmp_path / "second.so").answer(14) == 42


def test_a_cache_that_cannot_be_made_says_what_to_set(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(KilnError, match="Set KILN_CACHE_DIR"):
        compile_library(ANSWER, probe_host(), tmp_path / "answer.so")


@pytest.mark.parametrize(
    ("source", "words"),
    [("int f( {", "bad.c:1"), ("int nowhere(int);" + ANSWER["answer.c"].replace("2 * x", "nowhere(x)"), "nowhere")],
)
def test_c_that_does_not_compile_or_link_is_a_compiler_bug(tmp_path, source, words):
    with pytest.raises(CompilerBug, match=words):
        compile_library({"bad.c": source}, probe_host(), tmp_path / "bad.so")


@pytest.mark.parametrize(
    ("target", "condition"),
    [
        ("x86-64-v2", "__SSE4_2__ && !__AVX__"),
        ("x86-64-v3", "__AVX2__ && __FMA__ && !__AVX512F__"),
        ("x86-64-v4", "__AVX512VL__"),
        ("x86-64-v4-amx", "__AMX_TILE__ && __AMX_INT8__ && __AMX_BF16__"),
        ("aarch64", "__ARM_NEON"),
        ({"kind": "cpu", "arch": "x86_64"}, "__SSE2__ && !__SSE3__"),
        ({"kind": "cpu", "arch": "x86_64", "features": FEATURES["x86_64"][1:]}, "__AVX512VL__ && __SSE4_1__"),
    ],
)
def test_code_is_built_for_its_target_and_no_more(tmp_path, target, condition):
    source = f"#if !({condition})\n#error wrong target\n#endif\n{ANSWER['answer.c']}"
    resolved = resolve_target(target)
    compile_library({"answer.c": source}, resolved, tmp_path / "answer.so")
    elf_machine = (tmp_path / "answer.so").read_bytes()[18]
    assert elf_machine == {"x86_64": 62, "aarch64": 183}[resolved.attrs.arch]


def test_the_runtime_can_ask_for_every_feature_of_a_target():
    code = "".join((RUNTIME / name).read_text() for name in ("cpu.c", "systems/linux.c", "systems/wasi.c"))
    known = set(re.findall(r'"([a-z0-9.-]+)"', code))
    assert {feature for features in FEATURES.values() for feature in features} <= known


def test_names_from_the_model_stay_text_in_the_header(tmp_path):
    need("gcc")
    name = "*/ #error escaped /* \\\n??/ é @name"
    build_bundle(with_output(Port(name, TensorType(DType.FLOAT32, ()))), toy.spec(), "0" * 64, tmp_path)
    assert run("gcc", "-std=c99", "-Wall", "-fsyntax-only", tmp_path / "model.h") == ""
    assert json.loads((tmp_path / "manifest.json").read_text())["outputs"][0]["name"] == name
