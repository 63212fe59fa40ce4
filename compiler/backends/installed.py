"""Backends and intrinsics that other packages bring, through entry points.

A backend is loaded only when it is named, so one that is broken costs nothing until then."""

import logging
import re
import subprocess
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from compiler.placement import LibraryBackend, Unavailable
from compiler.schedule.intrinsics import TensorIntrin, register
from compiler.schedule.intrinsics.registry import REGISTRY
from tensorkiln_launcher import admit_pythonpath, python_command

BACKENDS_GROUP = "tensorkiln.backends"
INTRINSICS_GROUP = "tensorkiln.intrinsics"

_IMPORT_SECONDS = 60
_TRIAL_IMPORT = """
import importlib, sys
try:
    importlib.import_module(sys.argv[1])
finally:
    print("survived", flush=True)
"""

log = logging.getLogger(__name__)


def declared(group: str) -> list[EntryPoint]:
    return sorted(entry_points(group=group), key=lambda entry: (entry.name, entry.value))


def load_backend(entry: EntryPoint) -> LibraryBackend:
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", entry.name):
        raise _broken(entry, "a backend's name must be lower-case letters, digits, '_' and '-'")
    backend = _load(entry)
    if not isinstance(backend, LibraryBackend):
        raise _broken(entry, f"its type is {type(backend).__name__}, and must be a subclass of LibraryBackend")
    if backend.name != entry.name:
        raise _broken(entry, f"the backend calls itself {backend.name!r}, and must have its entry point's name")
    return backend


@cache
def load_intrinsics(entry: EntryPoint) -> list[str]:
    """Registers all of the entry point's intrinsics or none, and returns their names."""
    intrinsics = _load(entry)
    if not isinstance(intrinsics, Mapping) or not all(
        isinstance(name, str) and isinstance(each, TensorIntrin) for name, each in intrinsics.items()
    ):
        raise _broken(entry, "it must be a dict of TensorIntrin by name")
    if taken := [name for name in intrinsics if name in REGISTRY]:
        raise _broken(entry, f"there is an intrinsic {taken[0]!r} already")
    for name, intrin in intrinsics.items():
        register(name, intrin)
    return list(intrinsics)


def register_installed_intrinsics() -> None:
    """Registers every installed intrinsic. No request names them, so a failure to load is only a warning."""
    for entry in declared(INTRINSICS_GROUP):
        try:
            load_intrinsics(entry)
        except Unavailable as error:
            log.warning("The intrinsics %r are not used. %s", entry.name, error)


def _load(entry: EntryPoint) -> object:
    admit_pythonpath()
    if cause := _why_fatal(entry.module):
        raise _broken(entry, cause)
    try:
        return entry.load()
    except (Exception, SystemExit) as error:
        raise _broken(entry, f"{type(error).__name__}: {error}") from error


@cache
def _why_fatal(module: str) -> str | None:
    """Imports the module in another process, and returns the reason if that ends or hangs it, as a vendor's may."""
    command = python_command("-c", _TRIAL_IMPORT, module)
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"importing it takes over {_IMPORT_SECONDS} seconds"
    return None if b"survived" in done.stdout else f"importing it ends the process, with status {done.returncode}"


def _broken(entry: EntryPoint, cause: str) -> Unavailable:
    package = f" of the package {entry.dist.name}" if entry.dist else ""
    return Unavailable(f"{entry.value}{package} cannot be loaded: {cause.rstrip('.')}.")
