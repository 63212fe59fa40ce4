"""A whole model as C and constants, ready to be built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from compiler.codegen.device import DeviceKernel
from compiler.ir.dtypes import Array
from compiler.ir.loops import LoopFunction
from compiler.ir.types import Signature
from compiler.placement import Device, Library

DEVICE_TABLE = "devices.c"
"""The build writes this file, since it embeds the devices' images."""


@dataclass(frozen=True)
class Weight:
    """A constant at its offset in its section of the weights. It is computed when it is written, one at a time."""

    offset: int
    bytes: int
    compute: Callable[[], Array]


@dataclass(frozen=True)
class LinkedDevice:
    """What runs on one device, and lies in its memory. Kernels go by their places in `kernels`."""

    device: Device
    source: str
    kernels: Mapping[LoopFunction, DeviceKernel]
    needs_float64: bool
    weights: Sequence[Weight]
    arena_bytes: int

    @property
    def name(self) -> str:
        return self.device.name

    @property
    def kind(self) -> str:
        return self.device.target.kind


@dataclass(frozen=True)
class Linked:
    """`sources` holds C files and headers by name. Together they define `kiln_compiled_program`."""

    signature: Signature
    sources: Mapping[str, str]
    weights: Sequence[Weight]
    arena_bytes: int
    scratch_bytes: int
    libraries: Mapping[str, Library] = field(default_factory=dict)
    """By backend. Their C is among the sources."""
    backend_bytes: int = 0
    """What those allocate for themselves."""
    runtime_links: Sequence[Path] = ()
    """Shared libraries of our own, which the build adds."""
    devices: Sequence[LinkedDevice] = ()
    """Those on which some step runs."""
    lower: Sequence["Linked"] = ()
    """The same model for each lower x86 level, in falling order. Their C and their backends are among this one's."""

    @property
    def levels(self) -> list["Linked"]:
        return [self, *self.lower]

    @property
    def c_files(self) -> list[str]:
        return sorted([*(name for name in self.sources if name.endswith(".c")), *[DEVICE_TABLE] * bool(self.devices)])

    @property
    def links(self) -> dict[str, Path]:
        """The shared libraries to link with, by their paths in the bundle."""
        theirs = {_carried(name, path): path for name, each in self.libraries.items() for path in each.links}
        return theirs | {f"lib/{path.name}": path for path in self.runtime_links}

    @property
    def carried(self) -> dict[str, Path]:
        """Those, and the files that go with them."""
        others = {_carried(name, path): path for name, each in self.libraries.items() for path in each.carries}
        return self.links | others

    @property
    def uses_openmp(self) -> bool:
        return any(library.openmp for library in self.libraries.values())

    @property
    def uses_dlopen(self) -> bool:
        return self.uses_openmp or bool(self.devices)


def backend_folder(backend: str) -> str:
    """Where a backend's C is among the sources."""
    return f"backends/{backend}"


def _carried(backend: str, path: Path) -> str:
    return f"lib/{backend}/{path.name}"
