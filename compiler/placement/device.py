"""A device is hardware beside the CPU. It owns a memory, a queue, and the copies between that memory and the host's.

The kernels that run on it come from backends, which never see a copy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from compiler.codegen.device import DeviceKernel
from compiler.ir.devices import DEVICE_COPY
from compiler.ir.expr import HOST, Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.steps import KernelFacts, Launch, Program, Transfer
from compiler.lower.work import bytes_of
from compiler.placement.backend import Backend, Options
from compiler.target import GpuTarget

_COPY_SECONDS = 10e-6  # A copy takes this long to start, whatever its size.


@dataclass(frozen=True)
class KernelModule:
    """Kernels that a driver loads together. Its files in a bundle are named `stem` and a suffix."""

    stem: str
    kernels: Sequence[str]
    source: tuple[str, str]
    """This is the suffix of the source's file, and its text."""
    images: Mapping[str, bytes]
    """What the driver can load, by suffix, in the order in which the runtime tries them."""
    shared_bytes: int = 0
    """The shared memory that a launch must ask for, beyond what the kernel declares."""


@dataclass(frozen=True)
class Device(ABC):
    """Each kind of device is a subclass, and `name` is what the spec calls this one."""

    name: str
    target: GpuTarget

    driver: ClassVar[str]
    """The shared library that a bundle opens when it is loaded."""
    runtime_files: ClassVar[tuple[str, ...]]
    """The files of our runtime that call that driver."""
    source_suffix: ClassVar[str]
    has_addresses: ClassVar[bool] = False
    """Whether its memory has addresses that a caller can pass. The first such device of a bundle is its **card**."""

    @abstractmethod
    def images(self, source: str) -> Mapping[str, bytes]:
        """Builds source in the device's own language into the `images` of a `KernelModule`."""

    def modules(self, source: str, kernels: Mapping[str, DeviceKernel]) -> list[KernelModule]:
        """Builds the kernels, which go by their names. `source` has those that are in the device's own language."""
        return [KernelModule(self.name, list(kernels), (self.source_suffix, source), self.images(source))]

    @classmethod  # noqa: B027
    def require_installed(cls) -> None:
        """Raises `Unavailable` if this machine cannot build images for any device of the kind."""

    def require_tools(self) -> None:  # noqa: B027
        """Raises `Unavailable` if this machine cannot build images for this particular device."""

    def copy_seconds(self, tensor: Buffer) -> float:
        return _COPY_SECONDS + bytes_of((tensor,)) / (self.target.attrs.copy_gb_per_second * 1e9)


def compile_region(region: Function, backend: Backend, options: Options) -> Program:
    """Has the backend compile the region's own calls, and puts the region's copies around the result.

    All that comes in is copied first, and all that leaves is copied last, so that the host waits only once."""
    copies = [call for call in region.calls if call.op == DEVICE_COPY]
    incoming = [call for call in copies if call.given[0].device == HOST]
    outgoing = [call for call in copies if call.given[0].device != HOST]
    calls = tuple(call for call in region.calls if call.op != DEVICE_COPY)
    computed = {result for call in calls for result in call.results}
    inputs = (*region.inputs, *(call.results[0] for call in incoming))
    needed = dict.fromkeys((*region.outputs, *(call.given[0] for call in outgoing)))
    inner = replace(region, inputs=inputs, outputs=tuple(y for y in needed if y in computed), calls=calls)
    program = backend.compile(inner, options)
    steps = (*map(_transfer, incoming), *program.steps, *map(_transfer, outgoing))
    return replace(program, steps=steps, device=backend.device)


def _transfer(copy: Call) -> Launch:
    (source,), (result,) = copy.given, copy.results
    kernel = Transfer(f"copy_to_{result.device}", (replace(source, name="x0"),), (replace(result, name="y0"),))
    facts = KernelFacts(f"A copy from {source.device} to {result.device}.", bytes=bytes_of((source,)))
    return Launch(kernel, (source, result), facts)
