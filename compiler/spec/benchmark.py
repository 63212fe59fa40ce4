"""benchmark.json: how fast a bundle ran, and on what hardware."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class AttachedDevice(BaseModel):
    kind: str
    index: int = Field(description="What a spec gives as `index` to choose it.")
    name: str = Field(description="The driver's name for it.")
    type: Literal["gpu", "accelerator", "cpu"]
    capability: int | None = Field(
        default=None, exclude_if=lambda it: it is None, description="A CUDA card's compute capability, times ten."
    )


class Hardware(BaseModel):
    """A machine. Times can be compared only between machines for which this is equal."""

    model_config = ConfigDict(extra="allow")  # What a later release adds must count in that comparison too.

    cpu: str = Field(description="The processor's name.")
    cpus: int = Field(description="How many CPUs the process may use.")
    arch: str
    features: list[str]
    libc: str
    devices: list[AttachedDevice] = []

    def __str__(self) -> str:
        return " and ".join([self.cpu, *(device.name for device in self.devices)])


class KernelTime(BaseModel):
    """What one kernel takes of one run."""

    name: str
    region: int
    launches: Amount
    seconds: Amount


class CaseTime(BaseModel):
    name: str
    dims: dict[str, int]
    runs: int
    latency_ms: Milliseconds
    p99_ms: Milliseconds
    onnxruntime_latency_ms: Milliseconds | None


class PeerTime(BaseModel):
    """onnxruntime on the submitted model, with the same inputs and threads. Without figures, `reason` says why."""

    version: str
    latency_ms: Milliseconds | None = None
    p99_ms: Milliseconds | None = None
    peak_memory_bytes: int | None = None
    reason: str | None = None


class Benchmark(BaseModel):
    """The figures outside `cases` are those of the first case, which has the typical sizes."""

    format: Literal[1] = 1
    work_sha256: str = Field(description="A digest of the model and of the first case's inputs.")
    hardware: Hardware = Field(description="Its `devices` are those that the bundle ran on.")
    level: str | None = Field(description="The x86 level that ran, if the bundle has several.")
    threads: int
    latency_ms: Milliseconds = Field(description="The median of all runs.")
    p99_ms: Milliseconds
    noise: Amount = Field(description="How far the rounds' medians scatter, as a share of `latency_ms`.")
    peak_memory_bytes: int = Field(description="The resident memory that loading and running added to a process.")
    cases: list[CaseTime] = Field(min_length=1)
    kernels: list[KernelTime]
    profile_runs: int = Field(description="How many further runs the kernels' times are the median of.")
    onnxruntime: PeerTime
    notes: list[str] = Field(description="Sentences on what the figures do not show.")
