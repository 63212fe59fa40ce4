"""How much of this machine a process and its children may use, given the limits of its control groups."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_memory(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> int:
    """The machine's memory, or the tightest limit of the process's control groups if that is less."""
    groups = _groups("memory", membership, mount)
    limits = (limit for group in groups for limit in _numbers(group, "memory.max", "memory.limit_in_bytes"))
    return min([_machines_memory(), *limits])


def usable_cpus(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> int:
    """The number of threads that a bundle takes by default, as `runtime/systems/quotas.c` works it out."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu", membership, mount):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def _machines_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX begins with its own size, and has the total next.
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _groups(controller: str, membership: Path, mount: Path) -> Iterator[Path]:
    """Yields the folder of each control group, from the process's own up to the root.

    Not all of the folders exist, since a container has its own group mounted as the root.
    """
    for line in membership.read_text().splitlines() if membership.exists() else ():
        # A line is "4:memory:/group" in version 1, and "0::/group" in version 2.
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, group = mount / controller if controllers else mount, PurePosixPath(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Returns the numbers in those of the files that exist. It skips "max" and -1, which stand for no limit."""
    texts = [(group / name).read_text() for name in names if os.access(group / name, os.R_OK)]
    return [int(word) for text in texts for word in text.split() if word.isdecimal()]
