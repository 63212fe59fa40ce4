"""The targets of devices: hardware beside the CPU, with memory of its own, that runs blocks of threads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from compiler.errors import InvalidSpec, did_you_mean
from compiler.target.kinds import checked_attrs

CudaArch = Literal["sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121"]

MOST_SHARED_BYTES = {
    "sm_75": 64 << 10,
    **dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 99 << 10),
    **dict.fromkeys(("sm_80", "sm_87"), 163 << 10),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103"), 227 << 10),
}
"""The most shared memory that a block can ask for, on each arch."""

_STATIC_SHARED_BYTES = 48 << 10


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
    shared_bytes: int = Field(
        default=48 << 10, ge=16 << 10, description="Shared memory of a block. The default follows from `arch`."
    )
    triton: bool = Field(default=True, description="Whether Triton builds its kernels, where that is installed.")

    @model_validator(mode="before")
    @classmethod
    def _shared_memory_follows_arch(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Code for sm_80 also runs on sm_86 and sm_89, and so by default keeps to what those have."""
        arch = "sm_86" if given.get("arch") == "sm_80" else str(given.get("arch"))
        return {"shared_bytes": MOST_SHARED_BYTES[arch], **given} if arch in MOST_SHARED_BYTES else given

    @model_validator(mode="after")
    def _shared_memory_fits(self) -> Self:
        if self.shared_bytes > (most := MOST_SHARED_BYTES[self.arch]):
            raise ValueError(f"shared_bytes is {self.shared_bytes}, and a block of {self.arch} has at most {most}.")
        return self

    @property
    def capability(self) -> int:
        """The compute capability, times ten."""
        return int(self.arch.removeprefix("sm_"))


DEVICE_KINDS: Mapping[str, type[GpuAttrs]] = {"opencl": OpenClAttrs, "cuda": CudaAttrs}


def _card(arch: str, multiprocessors: int, gflops: int, memory: int, copy: int) -> dict[str, Any]:
    rates = {"gflops": gflops, "memory_gb_per_second": memory, "copy_gb_per_second": copy}
    shared = MOST_SHARED_BYTES[arch]
    return {"kind": "cuda", "arch": arch, "multiprocessors": multiprocessors, "shared_bytes": shared, **rates}


DEVICE_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "t4": _card("sm_75", 40, 8_100, 320, 12),
    "l4": _card("sm_89", 58, 30_300, 300, 24),
    "a100": _card("sm_80", 108, 19_500, 1_555, 24),
    "h100": _card("sm_90", 132, 67_000, 3_350, 48),
}
"""The rates are the maker's peaks, for the A100 of 40 GB and the H100 SXM. That of copies is 3/4 of the bus's."""


@dataclass(frozen=True)
class GpuTarget:
    kind: str
    attrs: GpuAttrs
    uses_triton: bool = False
    """Only the `triton` backend sets this, for the regions that it compiles."""

    warp: ClassVar[int] = 32
    """The threads that execute one instruction together."""
    warps_per_cycle: ClassVar[int] = 4
    """The warps that one multiprocessor can issue instructions for in a cycle."""
    registers: ClassVar[int] = 64 << 10
    """The registers that the resident threads of one multiprocessor share."""
    sector_bytes: ClassVar[int] = 32
    """The fewest bytes that a load from global memory transfers."""
    l2_bytes_per_cycle: ClassVar[int] = 40
    """The bytes that one multiprocessor gets from the second-level cache in a cycle."""

    @property
    def static_shared_bytes(self) -> int:
        """The shared memory that a kernel in CUDA C or OpenCL C can declare."""
        return min(self.attrs.shared_bytes, _STATIC_SHARED_BYTES)

    def tensor_speed(self, rows: int) -> float:
        """The speed of a multiprocessor's tensor cores on a tile of so many rows, where that of an A100's is 1. The
        instructions of Hopper and of the large Blackwells need 64 rows."""
        generation = self.attrs.capability // 10 if isinstance(self.attrs, CudaAttrs) else 0
        if generation in (9, 10):
            return 1 if rows < 64 else 2 if generation == 9 else 4
        return 1 if isinstance(self.attrs, CudaAttrs) and self.attrs.arch == "sm_80" else 0.5

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the previous one has ended, which CUDA calls a dependent launch."""
        return isinstance(self.attrs, CudaAttrs) and self.attrs.capability >= 90

    @property
    def busy_threads(self) -> int:
        """The number of threads, as a power of two, that the device needs to hide the latency of its memory."""
        return 1 << (512 * self.attrs.multiprocessors - 1).bit_length()

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that select schedules and intrinsics, most specific first. `sm_80` includes all later archs."""
        has_sm_80 = isinstance(self.attrs, CudaAttrs) and self.attrs.capability >= 80
        own = ("sm_80", self.kind, "gpu") if has_sm_80 else (self.kind, "gpu")
        return ("triton", *own) if self.uses_triton else own

    @property
    def refuses_cpu(self) -> bool:
        return isinstance(self.attrs, OpenClAttrs) and not self.attrs.allow_cpu

    def describe(self) -> dict[str, Any]:
        """The explicit form of this device in a spec."""
        return {"kind": self.kind, **self.attrs.model_dump(mode="json")}


def resolve_device(given: str | Mapping[str, Any]) -> GpuTarget:
    """Reads a preset's name, `{"preset": name, attrs}` or `{"kind": kind, attrs}`."""
    attrs = {"preset": given} if isinstance(given, str) else dict(given)
    if (preset := attrs.pop("preset", None)) is not None:
        if (name := str(preset).strip().lower()) not in DEVICE_PRESETS:
            raise InvalidSpec(f"There is no preset of a device {preset!r}. {did_you_mean(name, DEVICE_PRESETS)}")
        attrs = {**DEVICE_PRESETS[name], **attrs}
    if (kind := attrs.pop("kind", None)) is None:
        raise InvalidSpec('A device needs a "kind" or a "preset", as in {"kind": "opencl"} or {"preset": "h100"}.')
    if not isinstance(kind, str) or kind not in DEVICE_KINDS:
        raise InvalidSpec(f"There is no kind of device {kind!r}. {did_you_mean(str(kind), DEVICE_KINDS)}")
    subject = f"A device of the kind {kind}"
    return GpuTarget(kind, checked_attrs(DEVICE_KINDS[kind], attrs, subject, ["kind", "preset"]))
