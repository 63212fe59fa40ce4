"""`src/`, built by a user's own compiler."""

import os
import shutil
import sys

import pytest

from compiler.bundle import toolchain
from tests.bundle.programs import need, on_x86, run
from tests.cross.bundles import all_passed, on_cpu, selftest
from tests.support.graphs import normal, parse
from tests.support.needs import need_dnnl, need_opencl
from tests.support.networks import classifier
from tests.support.running import bundle

STRICT = "-Wall -Werror"
SMALL = parse("(float[2, 8] x) => (float[2, 8] y) { p = MatMul(x, w)  y = Tanh(p) }", w=normal(8, 8))

BOTH = """
#include <stdio.h>
#include "first.h"
#include "second.h"

#define SHOW(name) do {                                                                             \\
    float x = 3, y = 0;                                                                             \\
    kiln_tensor in = {&x, KILN_FLOAT32, 1, {1}, 4}, out = {&y, KILN_FLOAT32, 1, {1}, 4};            \\
    kiln_model *model;                                                                              \\
    kiln_context *context;                                                                          \\
    if (name##_load(#name "/weights.bin", NULL, &model) || name##_context_create(model, NULL, &context) || \\
        name##_run(context, &in, 1, &out, 1)) return puts(name##_last_error());                     \\
    printf("%g ", y);                                                                               \\
} while (0)

int main(void) { SHOW(first); SHOW(second); }
"""
PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(user C)
add_subdirectory(first/src first_built)
add_subdirectory(second/src second_built)
add_executable(both both.c)
target_link_libraries(both kiln::first kiln::second)
"""


def copied(folder, model, **spec):
    """A bundle without its library."""
    with bundle(model, **spec) as out:
        shutil.copytree(out, folder, ignore=lambda at, names: {"libmodel.so", "model.wasm"} if at == str(out) else ())
    return folder


def cmake(source, build, compiler, *settings):
    need("cmake", "make", compiler)
    run("cmake", "-S", source, "-B", build, f"-DCMAKE_C_COMPILER={compiler}", *settings)
    run("cmake", "--build", build)


@on_x86
@pytest.mark.parametrize(("tool", "compiler"), [("cmake", "gcc"), ("cmake", "clang"), ("make", "clang")])
def test_a_shared_library_of_two_levels(tmp_path, tool, compiler):
    model, spec, _ = classifier()
    out = copied(tmp_path / "a bundle", model, **spec, target=["x86-64-v2", "x86-64-v3"], verify={})
    if tool == "cmake":
        cmake(out / "src", out / "src/build", compiler, "-DBUILD_SHARED_LIBS=ON", f"-DCMAKE_C_FLAGS={STRICT}")
    else:
        need("make", compiler)
        run("make", "-C", out / "src", f"CC={compiler}", f"CFLAGS=-O2 {STRICT}")
    shutil.move(next(out.glob("src/**/libmodel.so")), out)
    for cpu, level in {"Nehalem": "v2", "Haswell": "v3"}.items():
        printed = on_cpu(cpu, out / "selftest")
        assert f"level x86-64-{level}" in printed
        assert all_passed(out) in printed


def test_kernels_with_open_sizes_draw_no_warning():
    """These have divisions by sizes inside their tiles, and conditions that divide."""
    need("gcc", "clang")
    model = parse(
        """(float[n, 3, h, w] x, float[n, 1, t] s) => (float[n, 8, a, b] y, float[n, 258, c] z) {
            p = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, first)
            y = Conv <strides = [2, 2], pads = [1, 1, 1, 1], group = 8> (p, second)
            z = Conv <strides = [128]> (s, third)
        }""",
        first=normal(8, 3, 3, 3),
        second=normal(8, 1, 3, 3),
        third=normal(258, 1, 256),
    )
    with bundle(model, target="x86-64-v3") as out:
        for compiler in "gcc", "clang":
            sources = out.glob("src/kernels*.c")
            run(compiler, *STRICT.split(), "-S", "-iquote", "runtime", *sources, cwd=out / "src")


@pytest.mark.parametrize(("tool", "compiler"), [("cmake", "gcc"), ("cmake", "clang"), ("make", "gcc")])
def test_two_static_libraries_in_one_program(tmp_path, tool, compiler):
    for name, factor in {"first": 2, "second": 5}.items():
        model = parse(f"(float[1] x) => (float[1] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}")
        copied(tmp_path / name, model, name=name)
    (tmp_path / "both.c").write_text(BOTH)
    if tool == "cmake":
        (tmp_path / "CMakeLists.txt").write_text(PROJECT)
        cmake(tmp_path, tmp_path / "build", compiler)
    else:
        need("make", compiler)
        archives = [f"{name}/src/lib{name}.a" for name in ("first", "second")]
        for archive in archives:
            run("make", "-C", *os.path.split(tmp_path / archive), f"CC={compiler}")
        (tmp_path / "build").mkdir()
        run(compiler, "-Ifirst", "-Isecond", "both.c", *archives, "-lm", "-pthread", "-o", "build/both", cwd=tmp_path)
    assert run("build/both", cwd=tmp_path) == "6 15 "
    assert b"libfirst" not in (tmp_path / "build/both").read_bytes()


def test_cmake_builds_a_library_with_a_backend_and_a_device(tmp_path):
    need_dnnl()
    need_opencl()
    pins = [{"op": "MatMul", "device": "cpu", "backend": "dnnl"}]
    spec = {"backends": ["dnnl"], "devices": {"gpu": {"kind": "opencl"}}, "on_device": pins}
    out = copied(tmp_path / "bundle", SMALL, **spec, verify={})
    cmake(out / "src", tmp_path / "build", "clang", "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=Debug")
    shutil.move(tmp_path / "build/libmodel.so", out)
    printed = run(out / "selftest")
    assert "device 0 is" in printed
    assert "passed: 3 of 3" in printed


def test_the_makefile_builds_webassembly_with_a_compiler_for_wasi(tmp_path):
    need("make", "node")
    out = copied(tmp_path / "bundle", SMALL, target="wasm32", verify={})
    cache = {"ZIG_GLOBAL_CACHE_DIR": str(toolchain.cache_folder("zig")), "ZIG_LOCAL_CACHE_DIR": str(tmp_path)}
    compiler = f"CC={sys.executable} -m ziglang cc -target wasm32-wasi"
    run("make", "-C", out / "src", compiler, "CFLAGS=-O2 -g0", "LDFLAGS=-s", env=os.environ | cache)
    shutil.move(out / "src/model.wasm", out)
    assert "passed: 3 of 3" in selftest(out)
