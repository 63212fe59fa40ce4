"""The thread pool, and how many threads it gets."""

import ctypes
import os
import time
from pathlib import Path

import pytest

from compiler.bundle.load import load_model
from compiler.bundle.toolchain import RUNTIME, compile_library
from compiler.target import probe_host
from tests.bundle import toy
from tests.bundle.programs import need, run

NO_QUOTA = ctypes.c_size_t(-1).value


def threads():
    return set(Path("/proc/self/task").iterdir())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met


@pytest.mark.parametrize("flags", [["-O2"], ["-O1", "-g", "-fsanitize=thread"]], ids=["plain", "sanitized"])
def test_every_task_runs_once_and_every_thread_takes_part(tmp_path, flags):
    need("gcc")
    sources = [Path(__file__).with_name("launches.c"), RUNTIME / "pool.c", RUNTIME / "error.c"]
    run("gcc", *flags, "-pthread", "-iquote", RUNTIME, *sources, "-o", tmp_path / "launches")
    assert run(tmp_path / "launches") == "0 miscounted, 0 unaccounted\nplanted in first, then 0\n"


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
        #include "cpu_count.c"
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
