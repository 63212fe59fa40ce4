"""How much memory this process and its children may use."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_memory(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or the tightest limit of the process's control groups if that is less."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [file.read_text().strip() for file in _limit_files(membership, mount) if os.access(file, os.R_OK)]
    return min([machine, *(int(limit) for limit in limits if limit != "max")])


def _limit_files(membership: Path, mount: Path) -> Iterator[Path]:
    """Yields the file with the memory limit of each control group, from the process's own up to the root.

    Not all of the files exist, since a container has its own group mounted as the root.
    """
    for line in membership.read_text().splitlines() if membership.exists() else ():
        # A line is "4:memory:/group" in version 1, and "0::/group" in version 2.
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for folder in group, *group.parents:
            if not controllers:
                yield mount / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield mount / "memory" / folder / "memory.limit_in_bytes"
