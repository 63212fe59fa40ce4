"""The default limits follow the memory of the machine and of the control group."""

import os
import re
from pathlib import Path

import pytest

from compiler.target import usable_cpus, usable_memory
from workers import settings

GIB = 1 << 30
MACHINE = int(re.search(r"MemTotal: *(\d+)", Path("/proc/meminfo").read_text())[1]) << 10


@pytest.mark.parametrize(
    ("memory", "given", "concurrency", "limit"),
    [
        (64, {}, 2, 16),
        (16, {}, 2, 7.75),
        (8, {}, 1, 7.5),
        (0.5, {}, 1, 0.25),
        (8, {"KILN_CONCURRENCY": "4"}, 4, 1.875),
        (8, {"KILN_MEMORY_LIMIT_BYTES": "1GiB"}, 2, 1),
        (16, {"KILN_MEMORY_LIMIT_BYTES": "32GiB"}, 1, 32),
        (8, {"KILN_CONCURRENCY": "2", "KILN_MEMORY_LIMIT_BYTES": "16GiB"}, 2, 16),
    ],
)
def test_the_limits_that_are_not_set_fit_the_memory(monkeypatch, memory, given, concurrency, limit):
    monkeypatch.setattr(settings, "usable_memory", lambda: int(memory * GIB))
    for name in "KILN_CONCURRENCY", "KILN_MEMORY_LIMIT_BYTES":
        monkeypatch.setenv(name, given.get(name, ""))
    loaded = settings.load_settings()
    assert (loaded.concurrency, loaded.memory_limit_bytes) == (concurrency, limit * GIB)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 1000, "c/memory.max": 1}, 1000),
        ("0::/", {"memory.max": 2000}, 2000),
        ("0::/a", {"a/memory.max": "max"}, MACHINE),
        ("5:cpu:/c\n4:memory:/a:b\n0::/", {"memory/a:b/memory.limit_in_bytes": 3000}, 3000),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 4000}, 4000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, MACHINE),
        (None, {}, MACHINE),
    ],
)
def test_the_tightest_control_group_counts(tmp_path, membership, files, expected):
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    if membership:
        (tmp_path / "cgroup").write_text(f"{membership}\n")
    assert usable_memory(tmp_path / "cgroup", tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 50000, "cpu/a/cpu.cfs_period_us": 100000}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_a_quota_of_cpu_time_limits_the_threads(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    for name, text in {**files, "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cpus(tmp_path / "cgroup", tmp_path) == expected
