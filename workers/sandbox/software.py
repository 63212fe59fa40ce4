"""Where this machine keeps what a compile needs: Python, the toolchain, emulators, drivers and plug-ins."""

import os
import site
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

# A prefix may also hold an application's own files, as /usr/src/app does, so only these parts of it are software.
_PARTS = ("bin", "sbin", "lib*", "include", "share", "*-linux-*", "cuda*", "pyvenv.cfg")
_SYSTEM = (
    *("proc", "sys", "nix/store", "opt/amdgpu*", "opt/cuda*", "opt/intel", "opt/nvidia", "opt/rocm*"),
    *("etc/ld.so.*", "etc/localtime", "etc/os-release", "etc/OpenCL", "etc/ssl/openssl.cnf"),
)
_DEVICES = ("null", "zero", "random", "urandom", "nvidia*", "dri", "kfd", "dxg", "mali*")
_NOT_SOFTWARE = ("HOME", "XDG_CACHE_HOME", "KILN_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "PYTHONPATH")
_PLUG_IN_GROUPS = ("tensorkiln.backends", "tensorkiln.intrinsics")


def installed(private: Sequence[Path]) -> list[Path]:
    """The files and folders that a compile may read, none of which leads into the `private` ones."""
    prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
    paths = [
        *(path for prefix in prefixes for part in _PARTS for path in Path(prefix).glob(part)),
        *(path for pattern in _SYSTEM for path in Path("/").glob(pattern)),
        *map(Path, set(sys.path).difference(source_folders())),
        Path(site.getuserbase(), "lib"),
        *_emulators(),
        *_named_by_variables(),
        *_plug_in_code(),
    ]
    return [part for path in paths if path.is_absolute() for part in without_private(private, path)]


def devices() -> list[Path]:
    """The files that a compile may also write to."""
    found = [path for pattern in _DEVICES for path in Path("/dev").glob(pattern)]
    # NVIDIA's driver fails to start unless it can name its threads, whose files under /proc do not exist yet.
    return [*found, Path("/proc")] if Path("/dev/nvidiactl").exists() else found


@cache
def plug_ins() -> list[EntryPoint]:
    declared = entry_points()
    return [entry for group in _PLUG_IN_GROUPS for entry in declared.select(group=group)]


def source_folders() -> list[str]:
    """The folders on Python's path that are not part of an installation, such as an editable checkout."""
    libraries = [Path(prefix, sys.platlibdir) for prefix in (sys.prefix, sys.base_prefix, site.getuserbase())]
    folders = (entry for entry in dict.fromkeys(sys.path) if Path(entry).is_dir())
    return [entry for entry in folders if not any(map(Path(entry).is_relative_to, libraries))]


def importable_in(folder: Path) -> Iterator[Path]:
    """Yields the folder's modules and packages, and the metadata and libraries that an installer puts beside them."""
    for child in folder.iterdir():
        is_package = child.name.isidentifier() and any(any(child.glob(each)) for each in ("*.py", "*/__init__.py"))
        if is_package or child.suffix in (".py", ".so", ".dist-info", ".egg-info", ".libs"):
            yield child


def without_private(private: Sequence[Path], path: Path) -> Iterator[Path]:
    """The path itself, or if something private lies below it, the largest parts of it that hold nothing private."""
    real = Path(os.path.realpath(path))
    if not any(each.parts[: len(real.parts)] == real.parts for each in private):  # `is_relative_to` is far slower.
        yield real
    elif real not in private and real.is_dir():
        for child in real.iterdir():
            yield from () if child.is_symlink() else without_private(private, child)


def _emulators() -> Iterator[Path]:
    """Yields each emulator on the PATH and its libraries.

    A program there may be a link to an installation elsewhere.
    """
    for folder in os.get_exec_path():
        for program in (
            each.resolve() for pattern in ("node", "qemu-*", "wine") for each in Path(folder).glob(pattern)
        ):
            yield from (program, program.parent.parent / "lib")


def _named_by_variables() -> Iterator[Path]:
    """Yields the paths in the environment, which has only variables for the toolchain, drivers and plug-ins."""
    for name, value in os.environ.items():
        if name not in _NOT_SOFTWARE:
            yield from map(Path, value.split(os.pathsep))


def _plug_in_code() -> Iterator[Path]:
    """Yields each plug-in's code. An editable plug-in may be found by an import hook, and not on Python's path."""
    for entry in plug_ins():
        package = entry.value.partition(":")[0].partition(".")[0].strip()
        if package.isidentifier() and (found := find_spec(package)):
            yield from map(Path, found.submodule_search_locations or [found.origin or ""])
