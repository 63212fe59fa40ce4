"""The thread pool, and how many threads it gets."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import pytest

from compiler.bundle.load import load_model
from compiler.bundle.systems import system_of
from compiler.bundle.toolchain import RUNTIME
from compiler.target import probe_host
from tests.bundle import toy
from tests.bundle.programs import need, need_gcc_with, run
from tests.support.kernels import compile_library

ALL_IS_WELL = "0 miscounted, 0 unaccounted\nplanted in first, then 0\n"
NO_QUOTA = ctypes.c_size_t(-1).value


def threads():
    return set(Path("/proc/self/task").iterdir())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met


def launches(folder, *flags):
    need("gcc")
    system = system_of(probe_host()).runtime_files
    sources = [Path(__file__).with_name("launches.c"), *(RUNTIME / name for name in ("pool.c", "error.c", *system))]
    run("gcc", "-O2", *flags, "-pthread", "-iquote", RUNTIME, *sources, "-o", folder / "launches")
    return run(folder / "launches")


def test_every_task_runs_once_and_every_thread_takes_part(tmp_path):
    assert launches(tmp_path) == ALL_IS_WELL


def test_the_thread_sanitizer_finds_no_race(tmp_path):
    empty = need_gcc_with("-fsanitize=thread", "libtsan", tmp_path)
    if any(subprocess.run(empty, capture_output=True).returncode for _ in range(8)):
        pytest.skip("This kernel randomises addresses further than the sanitizer can follow.")
    assert launches(tmp_path, "-g", "-fsanitize=thread") == ALL_IS_WELL


def test_idle_workers_sleep_and_closing_ends_them(toy_bundle):
    before = threads()
    model = load_model(toy_bundle, threads=4)
    toy.assert_right(model, toy.feeds())
    workers = threads() - before
    assert len(workers) == 3
    assert eventually(lambda: all("(sleeping)" in (worker / "status").read_text() for worker in workers))
    toy.assert_right(model, toy.feeds())
    model.close()
    assert eventually(lambda: not workers & threads())


def test_the_default_follows_the_affinity(toy_bundle):
    allowed, before = os.sched_getaffinity(0), threads()
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with load_model(toy_bundle) as model:
            toy.assert_right(model, toy.feeds())
            assert threads() <= before
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.fixture(scope="module")
def cpu_quota(tmp_path_factory):
    path = tmp_path_factory.mktemp("quota") / "libquota.so"
    source = """
        #include "systems/quotas.c"
        __attribute__((visibility("default"))) size_t quota(char *a, char *b) { return kiln_cpu_quota(a, b); }"""
    compile_library({"quota.c": source}, probe_host(), path)
    function = ctypes.CDLL(path).quota
    function.restype = ctypes.c_size_t
    return function


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, NO_QUOTA),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
        ("5:cpuset:/\n4:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, NO_QUOTA),
        ("nonsense", {}, NO_QUOTA),
    ],
)
def test_a_control_group_caps_the_default(cpu_quota, tmp_path, membership, files, cpus):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(bytes(tmp_path / "membership"), bytes(tmp_path)) == cpus
