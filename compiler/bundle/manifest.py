"""Writes manifest.json, which says what a bundle is, what it needs, and the digests of its files."""

import hashlib
import json
from itertools import compress
from pathlib import Path
from typing import Any

from compiler import __version__
from compiler.bundle.systems import GLIBC, library_file, system_of
from compiler.bundle.weights import section_bytes
from compiler.ir.types import Port, Signature
from compiler.link.levels import Level, levels_of
from compiler.link.linked import Linked, LinkedDevice
from compiler.spec import Range, Spec, TensorReport

FORMAT = 1
ABI_VERSION = 1

# The manifest cannot hold its own digest, and the evidence may differ between two builds of one request.
_UNLISTED = {"manifest.json", "verification.json", "selftest.bin", "tuning.json", "accuracy.json"}


def memory_bytes(linked: Linked) -> int:
    """Returns the memory that the model takes with one context of one thread, on the host and its devices together,
    apart from the caller's tensors. Only one level is ever in use, so the level that takes most counts."""
    return max(map(_level_bytes, linked.levels))


def run_limit_bytes(linked: Linked, spec: Spec) -> int | None:
    """Returns the working memory that the spec leaves a run with open sizes, or None if it sets no limit."""
    if (most := spec.require.max_memory_bytes) is None or not linked.signature.is_open:
        return None
    constant = memory_bytes(linked) - linked.arena_bytes - linked.scratch_bytes - linked.state_bytes
    return max(most - constant, 1)


def _level_bytes(linked: Linked) -> int:
    host = section_bytes(linked.weights) + linked.arena_bytes + linked.scratch_bytes + linked.backend_bytes
    return (
        host + linked.state_bytes + sum(section_bytes(device.weights) + device.arena_bytes for device in linked.devices)
    )


def _memory_report(linked: Linked) -> dict[str, Any]:
    """All contexts share the weights. Each has an arena on each device, and scratch memory for each of its threads."""
    devices = {
        device.name: {"weights_bytes": section_bytes(device.weights), "arena_bytes": device.arena_bytes}
        for device in linked.devices
    }
    return {
        "total_bytes": _level_bytes(linked),
        "weights_bytes": section_bytes(linked.weights),
        "arena_bytes": linked.arena_bytes,
        "scratch_bytes_per_thread": linked.scratch_bytes,
        "backend_bytes": linked.backend_bytes,
        **({"state_bytes": linked.state_bytes} if linked.signature.state_count else {}),
        **({"follows_the_run": True} if linked.signature.is_open else {}),
        **({"devices": devices} if devices else {}),
    }


def _level_report(level: Level, linked: Linked) -> dict[str, Any]:
    needs = level.target.attrs.features
    return {"name": level.name, "cpu_features": needs, "placement": level.placement, "memory": _memory_report(linked)}


def _system_libraries(linked: Linked) -> list[str]:
    theirs = {name for library in linked.libraries.values() for name in library.needs}
    return sorted(theirs | {device.device.driver for device in linked.devices})


def _device_needs(device: LinkedDevice) -> dict[str, Any]:
    """Returns what the kernels need of the device, which may be less than the spec allowed them."""
    given = device.device.target.describe()
    return {
        "name": device.name,
        **{key: given[key] for key in ("kind", "index", "arch", "allow_cpu") if key in given},
        "threads": max((kernel.threads for kernel in device.kernels.values()), default=0),
        "float64": device.needs_float64,
    }


def _card_report(card: LinkedDevice, signature: Signature) -> dict[str, Any]:
    """Returns the inputs and outputs that may lie in the card's memory. Those of a state are listed if it does."""
    residents, count = card.residents or (), len(signature.inputs)
    return {
        "device": card.name,
        "index": card.device.target.attrs.index,
        "inputs": [port.name for port in compress(signature.inputs, residents[:count])],
        "outputs": [port.name for port in compress(signature.outputs, residents[count:])],
    }


def _port(port: Port) -> dict[str, Any]:
    return TensorReport.of(port).model_dump()


def write_manifest(linked: Linked, spec: Spec, model_sha256: str, out: Path) -> None:
    """Describes the bundle in `out`, whose other files must be there already."""
    signature, target = linked.signature, spec.host
    files = sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    manifest = {
        "format": FORMAT,
        "name": spec.name,
        "abi_version": ABI_VERSION,
        "compiler": {"name": "tensorkiln", "version": __version__},
        "model": {"sha256": model_sha256},
        "target": target.describe(),
        "requires": {
            "os": target.system,
            **({"os_version": oldest} if (oldest := system_of(target).oldest_version) else {}),
            "arch": target.attrs.arch,
            "cpu_features": target.attrs.features,
            "libc": target.attrs.libc,
            "glibc": GLIBC if target.attrs.libc == "glibc" else None,
            "libraries": _system_libraries(linked),
            **({"devices": list(map(_device_needs, linked.devices))} if linked.devices else {}),
        },
        "library": library_file(spec.name, target),
        "links": list(linked.links),
        "inputs": list(map(_port, signature.visible[0])),
        "outputs": list(map(_port, signature.visible[1])),
        **({"state": [{"input": _port(x), "output": _port(y)} for x, y in signature.state]} if signature.state else {}),
        **({"generate": {"context": signature.context}} if spec.generate else {}),
        **({"card": _card_report(linked.card, signature)} if linked.card else {}),
        "dims": {dim.name: Range.of(dim).model_dump() for dim in signature.dims},
        "memory": _memory_report(max(linked.levels, key=_level_bytes)),
        **({"run_limit_bytes": limit} if (limit := run_limit_bytes(linked, spec)) else {}),
        **({"levels": list(map(_level_report, levels_of(target), linked.levels))} if target.higher else {}),
        "files": {name: describe_file(out / name) for name in files if name not in _UNLISTED},
    }
    (out / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"size": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
