"""The placement report: where every node of the submitted graph went, and why."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from compiler.ir.sizes import is_unbounded
from compiler.ir.types import Port
from compiler.spec.request import Policy, Precision, Range

_ESTIMATED = Field(description="Estimated for one thread at typical sizes, and never measured.")
Estimate = Annotated[float, _ESTIMATED]
OptionalEstimate = Annotated[float | None, _ESTIMATED]

PrecisionCode = Literal["quantised", "accuracy", "speed", "operands", "op"]


def _is_none(value: object) -> bool:
    return value is None


def duration(seconds: float) -> str:
    """Formats a time to three digits, in s, ms or us."""
    scale, unit = next(((s, u) for s, u in ((1, "s"), (1e3, "ms")) if seconds * s >= 0.9995), (1e6, "us"))
    return f"{seconds * scale:.3g} {unit}" if 0.01 <= seconds * scale < 999.5 else f"{seconds * scale:.0f} {unit}"


class TensorReport(BaseModel):
    """An input or output of the library. An entry of `shape` is a number, or a formula over the names in `dims`.
    An entry of `max_shape` is null if the size is open."""

    name: str
    dtype: str
    shape: list[int | str]
    max_shape: list[int | None]
    kind: Literal["strings", "maps"] | None = Field(
        default=None, exclude_if=lambda kind: kind is None, description="What a classifier's output stands for."
    )
    labels: list[int | str] | None = Field(
        default=None,
        exclude_if=lambda labels: labels is None,
        description="The strings that the elements are positions in, or the maps' key for each column.",
    )

    @classmethod
    def of(cls, port: Port) -> Self:
        shape = [extent if isinstance(extent, int) else str(extent) for extent in port.type.shape]
        most = [None if is_unbounded(extent) else n for extent, n in zip(port.type.shape, port.type.max_shape)]
        plain = cls(name=port.name, dtype=port.type.dtype.value, shape=shape, max_shape=most)
        if port.labels:
            plain.kind, plain.labels = port.labels.kind, list(port.labels.values)
        return plain


class OpenSizes(BaseModel):
    """The sizes to which the spec gives no maximum. The library takes its memory for what they are in each run."""

    dims: list[str] = Field(description="Names in `dims`. The `min` and `max` there are what the model allows.")
    tensors: list[str] = Field(description="Outputs of nodes whose size data decides. `bounds` can limit them.")


class Declined(BaseModel):
    """Why a backend did not get a node."""

    by: str
    device: str
    code: str
    reason: str
    estimate_seconds: OptionalEstimate = None


class NodeReport(BaseModel):
    index: int = Field(description="The node's position in its graph.")
    path: str | None = Field(default=None, exclude_if=lambda path: path is None, description="Names a subgraph.")
    name: str
    op: str
    scope: str
    inputs: list[str]
    outputs: list[str]
    fate: Literal["placed", "folded", "removed"]
    device: str | None = None
    backend: str | None = None
    region: int | None = None
    pattern: str | None = Field(default=None, description="The backend's pattern that it is a part of.")
    kernels: list[str] = []
    flops: int | None = None
    estimate_seconds: OptionalEstimate = None
    reason: str
    declined: list[Declined] = []
    precision: str | None = Field(default=None, exclude_if=_is_none, description="Only if the compile quantised.")
    precision_code: PrecisionCode | None = Field(default=None, exclude_if=_is_none)
    precision_reason: str | None = Field(default=None, exclude_if=_is_none)


class RegionReport(BaseModel):
    id: int
    device: str
    backend: str
    inputs: list[str]
    outputs: list[str]
    flops: int
    estimate_seconds: Estimate
    crossing_estimate_seconds: Estimate


class KernelReport(BaseModel):
    """One function of the library. Work is counted for one launch, at typical sizes."""

    name: str
    device: str
    backend: str
    op_pattern: str
    schedule: str = Field(description="How the loops were arranged, or why they were not tensorized.")
    intrinsics: list[str]
    precision: Precision | None = Field(default=None, description="What it rounds the operands of a product to.")
    launches: int = Field(description="How many places in the model share this kernel.")
    flops: int
    bytes: int
    tasks: int | None = Field(default=None, description="How many parts the host's threads can share, if known.")
    estimate_seconds: OptionalEstimate = None


class Copy(BaseModel):
    """A copy that each run makes. One of its ends is `cpu`."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    tensor: str
    source: str = Field(alias="from")
    to: str
    bytes: int = Field(description="At typical sizes.")
    boundary: bool = Field(description="Whether it brings an input to a device, or an output to the host.")


class Summary(BaseModel):
    offload: float = Field(description="The share of FLOPs outside `native`, at typical sizes.")
    flops: int
    placed: int
    folded: int
    removed: int
    policy: Policy
    estimate_seconds: Estimate
    other_plans_estimate_seconds: dict[str, float] = Field(description="Of `native` where pins allow, and `priority`.")


class Placement(BaseModel):
    format: Literal[1] = 1
    level: str | None = Field(default=None, exclude_if=lambda level: level is None, description="One of several.")
    inputs: list[TensorReport]
    outputs: list[TensorReport]
    dims: dict[str, Range]
    open_sizes: OpenSizes | None = Field(
        default=None, exclude_if=lambda sizes: sizes is None, description="Absent if a run allocates nothing."
    )
    nodes: list[NodeReport]
    regions: list[RegionReport]
    kernels: list[KernelReport]
    copies: list[Copy]
    summary: Summary

    @property
    def inner_copies(self) -> int:
        """How many copies are not of the model's own inputs and outputs."""
        return sum(not copy.boundary for copy in self.copies)
