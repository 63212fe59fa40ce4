"""The targets of devices: hardware beside the CPU, with memory of its own, that runs blocks of threads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from compiler.errors import InvalidSpec, did_you_mean
from compiler.target.kinds import checked_attrs

CudaArch = Literal["sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121"]


class GpuAttrs(BaseModel):
    """The attrs of every kind of device. The rates serve only estimates, and default to those of a modest card."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    index: int = Field(default=0, ge=0, lt=256, description="Which of the machine's devices of this kind.")
    max_threads: Literal[64, 128, 256] = Field(default=256, description="The most threads in a block.")
    shared_bytes: int = Field(default=32 << 10, ge=16 << 10, le=48 << 10, description="Shared memory of a block.")
    multiprocessors: int = Field(default=108, ge=1, le=1 << 12, description="How many blocks can run side by side.")
    float64: bool = Field(default=True, description="Whether it computes in float64.")
    gflops: float = Field(default=5000, ge=1e-3, description="Its peak in float32.")
    memory_gb_per_second: float = Field(default=300, ge=1e-3, description="Within its own memory.")
    copy_gb_per_second: float = Field(default=10, ge=1e-3, description="To and from the host's memory.")


class OpenClAttrs(GpuAttrs):
    """The schema of the `opencl` kind."""

    allow_cpu: bool = Field(default=True, description="Whether a CPU that has an OpenCL driver may serve as it.")


class CudaAttrs(GpuAttrs):
    """The schema of the `cuda` kind."""

    arch: CudaArch
    shared_bytes: int = Field(default=48 << 10, ge=16 << 10, le=48 << 10, description="Shared memory of a block.")

    @property
    def capability(self) -> int:
        """The compute capability, times ten."""
        return int(self.arch.removeprefix("sm_"))


DEVICE_KINDS: Mapping[str, type[GpuAttrs]] = {"opencl": OpenClAttrs, "cuda": CudaAttrs}


@dataclass(frozen=True)
class GpuTarget:
    kind: str
    attrs: GpuAttrs

    warp: ClassVar[int] = 32
    """The threads that execute one instruction together."""
    warps_per_cycle: ClassVar[int] = 4
    """The warps that one multiprocessor can issue instructions for in a cycle."""
    registers: ClassVar[int] = 64 << 10
    """The registers that the resident threads of one multiprocessor share."""
    sector_bytes: ClassVar[int] = 32
    """The fewest bytes that a load from global memory transfers."""

    @property
    def busy_threads(self) -> int:
        """The number of threads, as a power of two, that the device needs to hide the latency of its memory."""
        return 1 << (512 * self.attrs.multiprocessors - 1).bit_length()

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that select schedules and intrinsics, most specific first. `sm_80` includes all later archs."""
        has_sm_80 = isinstance(self.attrs, CudaAttrs) and self.attrs.capability >= 80
        return ("sm_80", self.kind, "gpu") if has_sm_80 else (self.kind, "gpu")

    @property
    def refuses_cpu(self) -> bool:
        return isinstance(self.attrs, OpenClAttrs) and not self.attrs.allow_cpu

    def describe(self) -> dict[str, Any]:
        """The explicit form of this device in a spec."""
        return {"kind": self.kind, **self.attrs.model_dump(mode="json")}


def resolve_device(given: Mapping[str, Any]) -> GpuTarget:
    """Reads `{"kind": kind, attrs}`."""
    attrs = dict(given)
    if (kind := attrs.pop("kind", None)) is None:
        raise InvalidSpec('A device needs a "kind", as in {"kind": "opencl"} or {"kind": "cuda", "arch": "sm_90"}.')
    if not isinstance(kind, str) or kind not in DEVICE_KINDS:
        raise InvalidSpec(f"There is no kind of device {kind!r}. {did_you_mean(str(kind), DEVICE_KINDS)}")
    return GpuTarget(kind, checked_attrs(DEVICE_KINDS[kind], attrs, f"A device of the kind {kind}", ["kind"]))
