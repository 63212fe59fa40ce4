"""The backends: ours, one folder each, and those that are installed."""

import json
from collections.abc import Sequence

from compiler.backends.cuda import Cuda
from compiler.backends.dnnl import DNNL
from compiler.backends.gpu import GpuBackend
from compiler.backends.installed import BACKENDS_GROUP, declared, load_backend
from compiler.backends.native import NATIVE
from compiler.backends.opencl import OpenCl
from compiler.backends.triton import NAME as TRITON
from compiler.backends.triton import Triton
from compiler.errors import InvalidSpec, did_you_mean
from compiler.placement import Backend, Device, Library, LibraryBackend, Unavailable
from compiler.spec import Spec
from compiler.target import SYSTEMS, CudaAttrs, Target

__all__ = ["BACKENDS", "DEVICES", "NATIVE", "backends_on", "devices_of", "find", "in_priority_order", "library_of"]

BACKENDS: dict[str, Backend] = {NATIVE.name: NATIVE, DNNL.name: DNNL}
DEVICES: dict[str, type[Device]] = {"cuda": Cuda, "opencl": OpenCl}


def find(name: str) -> Backend:
    """Returns the backend of this name. Raises `Unavailable` if it is installed but cannot be loaded."""
    if name in BACKENDS:
        return BACKENDS[name]
    installed = declared(BACKENDS_GROUP)
    match [entry for entry in installed if entry.name == name]:
        case [] if name in DEVICES:
            example = json.dumps({"devices": {"gpu": {"kind": name, **({"arch": "sm_90"} if name == "cuda" else {})}}})
            raise InvalidSpec(f"backends: these are for the CPU, and {name!r} is a kind of device. Write {example}.")
        case [] if name == TRITON:
            example = json.dumps({"devices": {"gpu": "h100"}})
            raise InvalidSpec(f"backends: these are for the CPU. A CUDA device takes {name!r} by itself: {example}.")
        case []:
            hint = did_you_mean(name, [*BACKENDS, *(entry.name for entry in installed)])
            raise InvalidSpec(f"backends: there is no backend {name!r}. {hint}")
        case [entry]:
            return load_backend(entry)
        case rivals:
            raise Unavailable(f"{' and '.join(entry.value for entry in rivals)} have the same name. Uninstall one.")


def in_priority_order(names: Sequence[str], target: Target) -> tuple[list[Backend], dict[str, Library]]:
    """Returns the named backends with `native` last, and the library that each `LibraryBackend` needs on the target."""
    backends, libraries = [], {}
    for name in dict.fromkeys([*(name for name in names if name != NATIVE.name), NATIVE.name]):
        try:
            backends.append(backend := find(name))
            if isinstance(backend, LibraryBackend):
                libraries[name] = library_of(backend, target.levels[0])
        except Unavailable as error:
            raise InvalidSpec(f"backends: {name!r} is not available. {error}", backend=name) from None
    return backends, libraries


def devices_of(spec: Spec) -> list[Device]:
    if spec.devices and (spec.host.higher or spec.host.attrs.libc != "glibc"):
        why = "lists several levels" if spec.host.higher else _without_glibc(spec.host)
        raise InvalidSpec(f"devices: they need a target of one level, on Linux with glibc. This one {why}.")
    devices = [DEVICES[each.kind](name, each) for name, each in spec.device_targets.items()]
    for device in devices if not spec.plan_only else ():
        try:
            device.require_tools()
        except Unavailable as error:
            kind = device.target.kind
            raise InvalidSpec(f"devices: {kind!r} is not available. {error}", backend=kind) from None
    return devices


def backends_on(device: Device) -> list[Backend]:
    """Returns the device's backends in priority order. The last takes whatever the device can run."""
    wants_triton = isinstance(device.target.attrs, CudaAttrs) and device.target.attrs.triton
    return [Triton(device), GpuBackend(device)] if wants_triton else [GpuBackend(device)]


def library_of(backend: LibraryBackend, target: Target) -> Library:
    """Returns the backend's library for the target, after checking that its files exist and can be linked there."""
    with backend.answering("its library", Unavailable):
        library = backend.library(target)
        for path in (*library.links, *library.carries):
            path.stat()
    if target.attrs.libc != "glibc" and (library.links or library.needs or library.openmp):
        why = _without_glibc(target)
        raise Unavailable(f"It needs shared libraries, which only targets with glibc take. This {why}.")
    return library


def _without_glibc(target: Target) -> str:
    return f"is for {SYSTEMS[target.system].title}" if target.is_desktop else f"has {target.attrs.libc}"
