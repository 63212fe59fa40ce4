"""Confines the process that parses a model and runs code made from it, together with all that it starts.

Landlock limits it to its job's folder, its tenant's compiler cache and the installed software. A seccomp filter takes
away the network. The process confines itself, and must have only one thread then, as a fresh fork has: only the
calling thread, and the threads and processes that it starts afterwards, are confined.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln_launcher import admit_pythonpath
from workers.sandbox import landlock, privileges, seccomp, software
from workers.sandbox.landlock import Access
from workers.workspace import Workspace


@dataclass(frozen=True)
class Policy:
    """`private` are the service's own stores, which stay out of reach even if they lie among the software."""

    cache: str
    private: Sequence[str]
    has_network: bool = False


def shortfall() -> str | None:
    """Why a compile on this machine is not wholly confined, or None if it is."""
    if not seccomp.is_available():
        return "The kernel or the container has no seccomp filters for this processor, so a compile is not confined."
    if not landlock.is_available():
        return (
            "The kernel or the container has no Landlock of Linux 5.19 or later, so a compile can read all that the "
            "service can, including other tenants' files."
        )
    return None


def confine(workspace: Workspace, policy: Policy) -> None:
    """Confines this process as far as the kernel allows. The worker reports any `shortfall`."""
    private, cache = [Path(each).resolve() for each in policy.private], Path(policy.cache)
    if software.plug_ins():
        admit_pythonpath()  # Once the process is confined, it could no longer list those folders.
    readable = software.installed(private) + _link_source_folders(workspace, private)
    with suppress(OSError):  # If the cache cannot be made, the toolchain reports that when it needs the cache.
        cache.mkdir(parents=True, exist_ok=True)
    # Drivers keep the kernels that they have built, and those are part of a tenant's model.
    caches = dict.fromkeys(["XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"], str(cache / "drivers"))
    os.environ.update(caches, KILN_CACHE_DIR=str(cache), TMPDIR=str(workspace.temporary))
    tempfile.tempdir = None  # An import in the fork server may have settled on another folder.

    if not seccomp.is_available():
        return
    privileges.drop()
    seccomp.restrict(has_network=policy.has_network, may_connect=landlock.governs_sockets())
    if landlock.is_available():
        landlock.restrict(
            [
                *((path, Access.READ) for path in [*readable, workspace.root]),
                *((path, Access.READ | Access.WRITE_FILE) for path in [*software.devices(), workspace.events]),
                # The worker reads this folder with its own rights, so nothing in it may lead elsewhere.
                (workspace.out, Access.READ | Access.WRITE),
                (cache, Access.READ | Access.WRITE | Access.LINK),
                (workspace.temporary, Access.READ | Access.WRITE | Access.LINK | Access.MAKE_SOCKET),
            ],
            has_network=policy.has_network,
        )


def _link_source_folders(workspace: Workspace, private: Sequence[Path]) -> list[Path]:
    """Puts a folder of links in the place of each source folder on Python's path, and returns what they lead to.

    A checkout may hold the service's data and an `.env` beside its packages. Python must list a folder to import from
    it, and Landlock can allow that only for a whole tree."""
    targets, stand_ins = list[Path](), dict[str, str]()
    for number, folder in enumerate(software.source_folders()):
        (links := workspace.root / f"python{number}").mkdir()
        for child in software.importable_in(Path(folder)):
            (links / child.name).symlink_to(child)
            targets += software.without_private(private, child)
        stand_ins[folder] = str(links)
    sys.path[:] = [stand_ins.get(entry, entry) for entry in sys.path]
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    return targets
