"""Describes the linker's result, which is a whole model as C and constants, ready to be built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from compiler.codegen.device import DeviceKernel
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim, Size
from compiler.ir.types import Signature
from compiler.link.blocks import BlockPlan
from compiler.link.memory import Weight
from compiler.placement import Device, Library

DEVICE_TABLE = "devices.c"
"""The build writes this file, since it embeds the devices' images."""


@dataclass(frozen=True)
class LinkedDevice:
    """Holds the code and weights of one device. The runtime knows a kernel by its position in `kernels`."""

    device: Device
    source: str
    kernels: Mapping[LoopFunction, DeviceKernel]
    needs_float64: bool
    weights: Sequence[Weight]
    arena_bytes: int
    offsets: Mapping[str, Size]
    """Each buffer has an offset in the arena or in the weights. A kernel knows which of the two it is."""
    blocks: BlockPlan | None = None
    """With open sizes the arena is made of these blocks, and `arena_bytes` is its typical size."""
    starts: Sequence[Dim] = ()
    """Each run sets these to where each block starts, and to where the last one ends."""
    residents: Sequence[bool] | None = None
    """If this is the library's card, it says of each input and then each output whether that may lie here."""

    @property
    def name(self) -> str:
        return self.device.name


@dataclass(frozen=True)
class Linked:
    """`sources` holds C files and headers by name. Together they define `kiln_compiled_program`."""

    signature: Signature
    sources: Mapping[str, str]
    weights: Sequence[Weight]
    arena_bytes: int
    scratch_bytes: int
    state_bytes: int = 0
    libraries: Mapping[str, Library] = field(default_factory=dict)
    """These are the external libraries, by backend. Their C is among the sources."""
    backend_bytes: int = 0
    """The external libraries allocate this much memory for themselves."""
    runtime_links: Sequence[Path] = ()
    """The build adds these shared libraries of our own."""
    devices: Sequence[LinkedDevice] = ()
    """Only the devices on which some step runs are listed."""
    lower: Sequence["Linked"] = ()
    """This is the model for each lower x86 level, best first. Our `sources` and `libraries` include theirs."""

    @property
    def levels(self) -> list["Linked"]:
        return [self, *self.lower]

    @property
    def card(self) -> LinkedDevice | None:
        """The device on which the caller's tensors and the state may lie."""
        return next((device for device in self.devices if device.residents is not None), None)

    @property
    def c_files(self) -> list[str]:
        table = [DEVICE_TABLE] if self.devices else []
        return sorted([*(name for name in self.sources if name.endswith(".c")), *table])

    @property
    def links(self) -> dict[str, Path]:
        """Returns the shared libraries to link with, by their paths in the bundle."""
        theirs = {f"lib/{name}/{path.name}": path for name, each in self.libraries.items() for path in each.links}
        return theirs | {f"lib/{path.name}": path for path in self.runtime_links}

    @property
    def carried(self) -> dict[str, Path]:
        """Returns every file that goes into the bundle's `lib/`: the `links`, and the files that go with them."""
        others = {f"lib/{name}/{path.name}": path for name, each in self.libraries.items() for path in each.carries}
        return self.links | others

    @property
    def uses_openmp(self) -> bool:
        return any(library.openmp for library in self.libraries.values())

    @property
    def uses_dlopen(self) -> bool:
        return self.uses_openmp or bool(self.devices)


def backend_folder(backend: str) -> str:
    """Returns the folder in `src/` that has a backend's C."""
    return f"backends/{backend}"
