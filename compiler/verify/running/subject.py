"""Loads the library under test: the shipped one, or a stand-in if this machine cannot run that."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from compiler.bundle.load import load_model
from compiler.driver import Compiled
from compiler.errors import BackendFailed, LimitExceeded
from compiler.ir.graph import Module
from compiler.ir.steps import Program
from compiler.ir.types import Port, Signature
from compiler.link.levels import Level
from compiler.runtime import Model, Session
from compiler.spec import Spec
from compiler.target import Target, host_libc, level_name, probe_host, resolve_target
from compiler.verify.oracle.answers import Refusal, Tensors
from compiler.verify.oracle.labels import as_tensor
from compiler.verify.running.emulation import CannotRun, runner_for, why_not_native
from compiler.verify.running.in_child import ModelInChild, load_in_child
from compiler.verify.running.through_selftest import ModelServed, load_served

Library = Model | ModelInChild | ModelServed

_BAD_CPU, _NO_RESOURCES, _NO_DEVICE = 5, 6, 9  # These are statuses of kiln_types.h.


@dataclass(frozen=True)
class Subject:
    """One level of a bundle, as it can be run here. `target` is what the bundle in `folder` was built for.

    An `obstacle` is why the shipped library cannot run. `folder` is then that of a stand-in, or None."""

    level: Level
    folder: Path | None
    target: Target
    obstacle: str | None = None
    emulator: str | None = None
    hardware: Mapping[str, str] = field(default_factory=dict)
    hardware_types: Mapping[str, str] = field(default_factory=dict)

    def results(self, feeds: Sequence[Tensors], signature: Signature, *, afresh: bool) -> Iterator[Tensors | Refusal]:
        """Runs each of `feeds`. With `afresh`, each run gets a new context, and so draws the same random numbers."""
        assert self.folder
        for batch in [[each] for each in feeds] if afresh else [feeds]:
            with load_for_trial(self.folder, self.target) as library:
                yield from (result_of(library, each, signature.outputs) for each in batch)

    def runs_within(self, feeds: Tensors, most_bytes: int) -> bool:
        """Whether a run needs no more working memory than this. A library that runs in a child is not asked."""
        assert self.folder
        manifest = _manifest(self.folder)
        if self.emulator or self.target.attrs.libc != host_libc() or devices_of(self.folder):
            return True
        level = level_name(self.target) if "levels" in manifest else None
        with load_model(self.folder, level=level, max_memory_bytes=most_bytes, skip_checksum=True) as library:
            try:
                library.run(None, feeds)
            except (ValueError, RuntimeError) as error:
                return getattr(error, "status", None) != _NO_RESOURCES
        return True

    def rebuilt(self, compiled: Compiled, module: Module, programs: Sequence[Program], scratch: Path) -> "Subject":
        """Builds other programs for the same target, and returns the subject that runs them."""
        compiled.build(module, programs, self.target, folder := Path(mkdtemp(dir=scratch)))
        return replace(self, folder=folder)


def subject_of(out: Path, level: Level, spec: Spec, compiled: Compiled | None, scratch: Path) -> Subject:
    """Returns the level as it can run here. If the CPU or the system is lacking, the same C is built as a stand-in."""
    try:
        return _opened(Subject(level, out, level.target), spec)
    except CannotRun as error:
        absent = Subject(level, None, level.target, f"The machine that compiled the library cannot run it. {error}")
    is_foreign = level.target.attrs.arch != (host := probe_host()).attrs.arch
    if not (compiled and why_not_native(level.target)) or (is_foreign and _manifest(out).get("links")):
        return absent
    # The same CPU under Linux is the nearest, since its kernels use the very same instructions.
    twin = level.target.on_linux("glibc" if is_foreign else host_libc())
    tries_twin = level.target.is_desktop and (is_foreign or not why_not_native(twin))
    for target in (twin, host) if tries_twin else (host,):
        with suppress(CannotRun):  # An emulator, one of its features or a device is lacking too.
            runner_for(target, _manifest(out))
            stand_in = replace(absent, target=target)
            return _opened(stand_in.rebuilt(compiled, compiled.module, compiled.programs[level], scratch), spec)
    return absent


def load_for_trial(
    bundle: Path, level: Target | None = None, threads: int | None = None
) -> AbstractContextManager[Library]:
    """Loads the level here, or in a child if it needs a driver, an emulator or another libc. Raises `CannotRun`."""
    manifest = _manifest(bundle)
    name = level_name(level) if level and "levels" in manifest else None
    level = level or resolve_target(manifest["target"])
    runner = runner_for(level, manifest)
    if runner.emulator or level.attrs.libc != host_libc():
        return load_served(bundle, manifest, level, runner, name, threads)
    return load_in_child(bundle) if devices_of(bundle) else load_model(bundle, threads, name)


def devices_of(bundle: Path) -> list[dict[str, Any]]:
    """Returns what the manifest requires of each device that the bundle runs on."""
    return list(_manifest(bundle)["requires"].get("devices", ()))


def _manifest(bundle: Path) -> dict[str, Any]:
    return dict(json.loads((bundle / "manifest.json").read_bytes()))


def result_of(library: Library | Session, feeds: Tensors, outputs: Sequence[Port]) -> Tensors | Refusal:
    try:
        given = zip(outputs, library.run(None, feeds), strict=True)
        results = [(port, as_tensor(value, port.labels)) for port, value in given]
    except ValueError as error:
        return Refusal(f"The library refuses inputs that the oracle takes. {error}")
    except RuntimeError as error:
        return Refusal(f"The run failed. {error}")
    by_name = {port.name: values for port, values in results}
    for port, values in results:
        if values is not by_name[port.name] and values.tobytes() != by_name[port.name].tobytes():
            return Refusal(f"Output {port.name!r} is listed twice, and its two copies differ.")
    return by_name


def _opened(subject: Subject, spec: Spec) -> Subject:
    """Loads the library once, and returns the subject with the emulator and the devices that it runs on."""
    assert subject.folder
    with ExitStack() as stack:
        try:
            library = stack.enter_context(load_for_trial(subject.folder, subject.target))
        except (OSError, RuntimeError) as error:
            raise _load_error(error, subject.folder, spec) from None
        emulator = runner_for(subject.target, _manifest(subject.folder)).emulator
        hardware, types = library.get_devices(), library.get_device_types()
    return replace(subject, emulator=emulator, hardware=hardware, hardware_types=types)


def _load_error(error: Exception, out: Path, spec: Spec) -> Exception:
    """Returns the exception to raise for a bundle that failed to load with `error`."""
    kinds = list(dict.fromkeys(device["kind"] for device in devices_of(out)))
    if getattr(error, "status", None) == _BAD_CPU:  # The CPU has the features, but Linux has refused the use of one.
        return CannotRun(str(error))
    if kinds and getattr(error, "status", None) in (_NO_DEVICE, _NO_RESOURCES):
        return CannotRun(str(error))
    if getattr(error, "status", None) == _NO_RESOURCES:
        advice = 'Narrow the ranges in `dims` and `bounds`, or set "verify": false.'
        return LimitExceeded(f"The library is too large to verify here. {error} {advice}")
    if kinds and isinstance(error, RuntimeError):
        return BackendFailed(f"The bundle does not load on {' and '.join(kinds)} here. {error}", backend=kinds[0])
    if carriers := [name for name in spec.backends if (out / "lib" / name).exists()]:
        detail = f"The bundle, with the libraries of {' and '.join(carriers)}, does not load here. {error}"
        return BackendFailed(detail, backend=carriers[0])
    return error
