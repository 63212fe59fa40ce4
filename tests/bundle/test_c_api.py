"""The library as a C program sees it, both as shipped and as rebuilt from `src/`."""

import ctypes
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.bundle import toy
from tests.bundle.programs import need, need_gcc_with, on_x86, run

pytestmark = on_x86

WARNINGS = ["-Wall", "-Wextra", "-Werror"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """For a level that valgrind can run."""
    out = toy.build(tmp_path_factory.mktemp("c") / "bundle", target="x86-64-v2")
    toy.verify(out, target="x86-64-v2")
    return out


def client(bundle, library, into, *flags):
    """The start of a command that runs client.c on this build of the library."""
    need("gcc")
    source, program = Path(__file__).with_name("client.c"), into / "client"
    run("gcc", *WARNINGS, *flags, "-I", bundle, source, library, f"-Wl,-rpath,{library.parent}", "-o", program)
    return program, bundle / "weights.bin"


def rebuild(bundle, into, flags, *settings):
    need("gcc", "make")
    src = shutil.copytree(bundle / "src", into / "src")
    run("make", "CC=gcc", f"CFLAGS={' '.join([*WARNINGS, '-Wno-unused-parameter', *flags])}", *settings, cwd=src)
    return src / "libmodel.so"


def assert_right(printed):
    tokens = np.arange(21)
    want = toy.TABLE[tokens % 10] * (tokens - 15).astype(np.float32)[:, None]
    assert [float.fromhex(line) for line in printed.split()] == want.ravel().tolist()


@pytest.mark.parametrize("threads", ["0", "1", "3"])
def test_a_c_program_gets_answers_and_statuses_and_the_library_prints_nothing(bundle, tmp_path, threads):
    assert_right(run(*client(bundle, bundle / "libmodel.so", tmp_path), threads, "20"))


def test_valgrind_finds_no_fault_and_a_run_allocates_nothing(bundle, tmp_path):
    need("valgrind")
    command, log = client(bundle, bundle / "libmodel.so", tmp_path), tmp_path / "log"
    strict = ["--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all", "--fair-sched=try"]
    allocations = []
    for runs in ("1", "30"):
        assert_right(run("valgrind", *strict, f"--log-file={log}", *command, "3", runs))
        allocations.append(re.search(r"total heap usage: (\S+) allocs", log.read_text())[1])
    assert allocations[0] == allocations[1]


def test_a_cpu_that_lacks_a_feature_is_told_which(tmp_path):
    need("valgrind")  # The CPU that it emulates has no AVX-512.
    out = toy.build(tmp_path / "bundle", target="x86-64-v4")
    toy.verify(out, target="x86-64-v4")
    printed = run("valgrind", "-q", "--tool=none", out / "selftest", status=1)
    assert "This CPU lacks avx512bw, avx512cd, avx512dq, avx512f, avx512vl," in printed


def test_the_source_builds_with_gcc(bundle, tmp_path):
    assert_right(run(*client(bundle, rebuild(bundle, tmp_path, ["-O2"]), tmp_path), "3", "20"))


def test_the_source_builds_for_32_bits(bundle, tmp_path):
    need_gcc_with("-m32", "gcc-multilib", tmp_path)
    library = rebuild(bundle, tmp_path, ["-O2", "-m32"])
    assert_right(run(*client(bundle, library, tmp_path, "-m32"), "3", "20"))


def test_the_source_builds_without_threads(bundle, tmp_path):
    library = rebuild(bundle, tmp_path, ["-O2"], "THREADS=0")
    command = client(bundle, library, tmp_path)
    assert_right(run(*command, "0", "2"))
    assert "built without" in run(*command, "2", "2", status=1)
    assert "pthread" not in run("nm", "-D", library)


def test_the_library_exports_the_api_alone_and_needs_only_libc(bundle):
    need("nm", "readelf")
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", bundle / "libmodel.so").splitlines()}
    functions = "abi_version check_cpu load context_create output_shapes run last_error context_free free"
    functions += " profile_start profile_stop limit_memory stop_when"
    assert exported == {f"model_{function}" for function in functions.split()}
    needed = set(re.findall(r"Shared library: \[(.*)\]", run("readelf", "-d", bundle / "libmodel.so")))
    assert "libc.so.6" in needed
    assert needed <= {"libc.so.6", "libm.so.6", "libpthread.so.0"}


def test_two_headers_go_in_one_strict_program(bundle, tmp_path):
    need("gcc")
    other = toy.build(tmp_path / "other", name="kiln")
    text = '#include "model.h"\n#include "kiln.h"\nint main(void) { return model_abi_version() - kiln_abi_version(); }'
    libraries = [bundle / "libmodel.so", other / "libkiln.so", f"-Wl,-rpath,{bundle}:{other}"]
    (tmp_path / "both.c").write_text(text)
    flags = ["-std=c99", "-pedantic", *WARNINGS, "-I", bundle, "-I", other]
    run("gcc", *flags, tmp_path / "both.c", *libraries, "-o", tmp_path / "both")
    assert run(tmp_path / "both") == ""


def test_a_handle_of_another_library_is_refused(bundle, tmp_path):
    ours = ctypes.CDLL(bundle / "libmodel.so")
    other = ctypes.CDLL(toy.build(tmp_path / "other", name="other") / "libother.so")
    other.other_last_error.restype = ctypes.c_char_p
    model, context = ctypes.c_void_p(), ctypes.c_void_p()
    assert ours.model_load(bytes(bundle / "weights.bin"), None, ctypes.byref(model)) == 0
    assert other.other_context_create(model, None, ctypes.byref(context)) == 1
    assert other.other_last_error() == b"The model belongs to another library."
    ours.model_free(model)


def run_the_manuals_example(folder, status=0, edit=("", "")):
    need("cc")
    manual = (Path(__file__).parents[2] / "docs/bundle.md").read_text()
    (folder / "main.c").write_text(re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1].replace(*edit))
    run("sh", "-c", re.search(r"^(cc main\.c .*)", manual, re.MULTILINE)[1], cwd=folder)
    return run(folder / "a.out", cwd=folder, status=status)


def test_the_manuals_example_runs(tmp_path):
    assert run_the_manuals_example(toy.build(tmp_path)) == f"{toy.TABLE[4, 0]:g}\n"


def test_a_context_refuses_a_second_call_while_it_is_in_one(tmp_path):
    """The model's own code makes that call, so that it surely overlaps the first."""
    start = "static void run(kiln_frame *frame) {"
    nested = f"""#include "kiln_runtime.h"
        __attribute__((visibility("default"))) kiln_context *context;
        {start} if (kiln_compute(context, 0, 0, 0, 0, 0) == KILN_BUSY) kiln_fail(frame, "busy", "nested");"""
    shared = "kiln_context *context;", "extern kiln_context *context;"
    assert run_the_manuals_example(toy.build(tmp_path, edit=(start, nested)), 1, shared) == "nested: busy\n"


@pytest.mark.parametrize(
    ("options", "is_refused"),
    [
        ("NULL", True),
        ("&(kiln_load_options){sizeof(kiln_load_options), .skip_checksum = 1}", False),
        ("&(kiln_load_options){sizeof(size_t), 1}", True),  # An older program's struct ends after its size.
    ],
)
def test_damaged_weights_load_only_if_the_checksum_is_skipped(bundle, tmp_path, options, is_refused):
    weights = shutil.copytree(bundle, tmp_path / "copy") / "weights.bin"
    weights.write_bytes(weights.read_bytes().replace(toy.TABLE.tobytes(), (-toy.TABLE).tobytes()))
    printed = run_the_manuals_example(weights.parent, int(is_refused), ('.bin", NULL', f'.bin", {options}'))
    assert "does not match its checksum" in printed if is_refused else printed == f"{-toy.TABLE[4, 0]:g}\n"
