"""The compile spec."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, Discriminator, Field, JsonValue, Tag, ValidationInfo, field_validator, model_validator

from compiler.errors import InvalidSpec, did_you_mean
from compiler.ir.expr import HOST
from compiler.ir.sizes import Dim, is_unbounded
from compiler.spec.tuning import Tuning
from compiler.target import SYSTEMS, GpuTarget, Target, resolve_device, resolve_target

Policy = Literal["priority", "cost"]
Precision = Literal["float32", "tf32", "float16", "bfloat16", "int8", "int4"]
Count = Annotated[int, Field(ge=0, lt=1 << 31, strict=True)]

_TAKEN_ON_WINDOWS = re.compile(r"con|prn|aux|nul|com\d|lpt\d|kernel32|kernelbase|ntdll|ucrtbase", re.IGNORECASE)


class _Strict(BaseModel):
    """Refuses an unknown field, and suggests the nearest known one."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _fields_are_known(cls, given: Any) -> Any:
        unknown = [key for key in given if key not in cls.model_fields] if isinstance(given, Mapping) else []
        if unknown:
            faults = (f"Unknown field {key!r}. {did_you_mean(key, cls.model_fields)}" for key in unknown[:20])
            raise ValueError(" ".join(faults))
        return given


class Range(_Strict):
    """The sizes that one library serves. Tiles are chosen for `typical`. Without `max`, memory follows each run."""

    min: Count = 0
    max: Count | None = None
    typical: Count | None = None

    @classmethod
    def of(cls, dim: Dim) -> Self:
        return cls(min=dim.low, max=None if is_unbounded(dim) else dim.high, typical=dim.typical)

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.max is not None and self.min > self.max:
            raise ValueError(f"min is {self.min}, which is above max, {self.max}.")
        if self.typical is not None and not self.min <= self.typical <= (math.inf if self.max is None else self.max):
            raise ValueError(f"typical is {self.typical}, which is outside {self.min}..{self.max or ''}.")
        return self


DEFAULT_TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}
DEFAULT_SIMILARITY = 0.99


class Tolerance(_Strict):
    """A value passes when `abs(got - want) <= rtol * abs(want) + atol * scale`, where `scale` is the output's."""

    rtol: float | None = Field(default=None, ge=0)
    atol: float | None = Field(default=None, ge=0)


class Require(_Strict):
    """The gates that a compile must pass. A missed gate fails the job, but keeps the report."""

    min_offload: float | None = Field(default=None, ge=0, le=1)
    max_copies: int | None = Field(default=None, ge=0)
    max_latency_ms: float | None = Field(default=None, gt=0, description="It implies `measure`.")
    max_memory_bytes: int | None = Field(default=None, ge=0)
    min_similarity: float | None = Field(
        default=None, ge=0, le=1, description="Each output's cosine with the float model's. Quantising implies 0.99."
    )
    verified: Literal["any", "native"] | None = None


class Measure(_Strict):
    """How to time the bundle, on the target's own hardware."""

    threads: int | None = Field(default=None, ge=1, le=1024, strict=True, description="By default, as for `measure`.")


class OnDevice(_Strict):
    """A pin. It holds for the nodes that all of its selectors match."""

    nodes: str | None = Field(default=None, max_length=1000, description="A glob over the nodes' names.")
    op: str | None = None
    tensor: str | None = Field(default=None, description="An output of the node.")
    scope: str | None = Field(default=None, description="A module's path, and all below it.")
    device: str
    backend: str | None = None
    is_fixed: bool = Field(default=False, description="Whether the nodes that read their results must run there too.")

    @property
    def selectors(self) -> dict[str, str]:
        return self.model_dump(include={"nodes", "op", "tensor", "scope"}, exclude_none=True)

    @model_validator(mode="after")
    def _selects(self) -> Self:
        if not self.selectors:
            raise ValueError('A pin needs at least one of "nodes", "op", "tensor" and "scope".')
        return self


class Generate(_Strict):
    """The names of a decoder's inputs and of its output. It need not have a mask or positions."""

    input_ids: str = "input_ids"
    attention_mask: str = "attention_mask"
    position_ids: str = "position_ids"
    logits: str = "logits"
    context: Count | None = Field(default=None, description="The most tokens, if the model's tables do not show it.")


class Tune(_Strict):
    """A search for faster schedules, by timing them on this machine."""

    seconds: float = Field(gt=0, le=86_400, description="The budget, which includes building the libraries.")
    threads: int | None = Field(default=None, ge=1, le=1024, description="By default, one for each CPU.")


def _explicit_device(given: dict[str, JsonValue]) -> dict[str, Any]:
    try:
        return resolve_device(given).describe()
    except InvalidSpec as error:
        raise ValueError(error.detail) from None


def _preset_as_object(given: Any) -> Any:
    return {"preset": given} if isinstance(given, str) else given


_Device = Annotated[
    dict[str, JsonValue],
    pydantic.BeforeValidator(_preset_as_object, json_schema_input_type=str | dict[str, JsonValue]),
    pydantic.AfterValidator(_explicit_device),
]


def _union_tag(given: Any) -> str:
    """Picks the member of a union to check a value against, so that a bad value gets one error and not several."""
    if isinstance(given, list):
        return "<list>"  # No union has this member, so the error lists the forms that there are.
    return "<object>" if isinstance(given, Mapping | BaseModel) else "<text>" if isinstance(given, str) else "<plain>"


def _one_of(expected: str) -> Discriminator:
    return Discriminator(_union_tag, custom_error_type="form", custom_error_message=f"Input should be {expected}")


_Number = Annotated[Count, Tag("<plain>")]
_Range = Annotated[Range, Tag("<object>")]
_Backend = Annotated[str, Field(max_length=128)]
_Name = Annotated[str, Tag("<text>")]
_A_RANGE = 'a range such as {"min": 1, "max": 8}'
Extent = Annotated[_Number | _Range, _one_of(f"a whole number, or {_A_RANGE}")]
ShapeEntry = Annotated[_Number | _Range | _Name, _one_of(f"a whole number, a name, or {_A_RANGE}")]
_Off = Annotated[Literal[False], Tag("<plain>")]
Verify = Annotated[Annotated[Tolerance, Tag("<object>")] | _Off, _one_of("an object or false")]
Generating = Annotated[Annotated[Generate, Tag("<object>")] | _Off, _one_of("an object, true or false")]

Measuring = Annotated[Annotated[Measure, Tag("<object>")] | _Off, _one_of("an object, true or false")]


class Spec(_Strict):
    """How to compile a model. Only `target` is required."""

    target: str | dict[str, JsonValue] | list[JsonValue] = Field(
        description="A preset, a preset with overrides, explicit attrs, or a list of x86 levels."
    )
    name: str = Field("model", pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$", description="Prefix of files and symbols.")
    dims: dict[str, Extent] = Field({}, description="Sizes or ranges of the model's named dimensions.")
    shapes: dict[str, list[ShapeEntry]] = Field({}, description="Whole shapes of inputs.")
    constants: dict[str, JsonValue] = Field({}, description="Inputs fixed to values, and so left out of the library.")
    bounds: dict[str, Count] = Field({}, description="Largest sizes of tensors whose size depends on data.")
    state: dict[str, str] = Field(
        {}, max_length=1000, description="Inputs that the library keeps, and the outputs that feed them."
    )
    generate: Generating = Field(False, description="Make a decoder take only tokens, and give the last one's logits.")
    backends: list[_Backend] = Field(
        [], max_length=32, description="External backends in priority order; `native` is always last."
    )
    devices: dict[str, _Device] = Field({}, max_length=8, description="Devices beside `cpu`, by name.")
    default_device: str | None = Field(None, validate_default=True, description="The first listed, or else `cpu`.")
    on_device: list[OnDevice] = Field([], max_length=1000, description="Pins of nodes to devices.")
    policy: Policy = Field("priority", description="The first backend that takes a node, or the least estimated time.")
    precision: Precision = Field("float32", description="What products may round to. int8 and int4 quantise the model.")
    tune: Tune | None = Field(None, description="Search for faster schedules by timing them, and write tuning.json.")
    tuning: Tuning | None = Field(None, description="The content of an earlier tuning.json, whose choices to take.")
    verify: Verify = Tolerance()
    require: Require = Require()
    measure: Measuring = Field(False, validate_default=True, description="Time the bundle, and write benchmark.json.")
    plan_only: bool = Field(False, description="Stop after placement.")

    @field_validator("target", mode="before")
    @classmethod
    def _make_explicit(cls, given: Any) -> dict[str, Any]:
        if not isinstance(given, str | Mapping | list):
            raise ValueError("Input should be a preset's name, an object, or a list of x86 levels.")
        try:
            return resolve_target(given).describe()
        except InvalidSpec as error:
            raise ValueError(error.detail) from None

    @field_validator("name")
    @classmethod
    def _windows_takes_the_name(cls, name: str, info: ValidationInfo) -> str:
        if info.data.get("target", {}).get("system") == "windows" and _TAKEN_ON_WINDOWS.fullmatch(name):
            raise ValueError(f"Windows keeps the name {name!r} for a device or a DLL of its own. Choose another.")
        return name

    @field_validator("devices")
    @classmethod
    def _devices_are_well_named(cls, devices: dict[str, Any]) -> dict[str, Any]:
        for name in devices:
            if name == HOST:
                raise ValueError(f"{HOST!r} is the name of the `target`. Give the device another.")
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,23}", name):
                raise ValueError(f"{name!r} is no name for a device. Use up to 24 letters, digits and underscores.")
        return devices

    @field_validator("default_device")
    @classmethod
    def _default_is_explicit(cls, given: str | None, info: ValidationInfo) -> str | None:
        """Fills in the first device, since the order of an object's keys does not survive every store."""
        if "devices" not in info.data:
            return given
        known = [*info.data["devices"], HOST]
        if given is not None and given not in known:
            raise ValueError(f"There is no device {given!r}. {did_you_mean(given, known)}")
        return given or known[0]

    @field_validator("on_device")
    @classmethod
    def _pins_name_known_places(cls, pins: list[OnDevice], info: ValidationInfo) -> list[OnDevice]:
        if not {"devices", "backends"} <= info.data.keys():
            return pins
        places = {name: [device["kind"]] for name, device in info.data["devices"].items()}
        places |= {name: ["triton", "cuda"] for name, device in info.data["devices"].items() if device.get("triton")}
        places[HOST] = [*info.data["backends"], "native"]
        for number, pin in enumerate(pins):
            if pin.device not in places:
                raise ValueError(f"Pin {number} names no device: {pin.device!r}. {did_you_mean(pin.device, places)}")
            if pin.backend is not None and pin.backend not in places[pin.device]:
                hint = did_you_mean(pin.backend, places[pin.device])
                raise ValueError(f"Pin {number}: this spec gives {pin.device!r} no backend {pin.backend!r}. {hint}")
        return pins

    @field_validator("precision")
    @classmethod
    def _float16_has_a_device(cls, given: Precision, info: ValidationInfo) -> Precision:
        if given == "float16" and not info.data.get("devices", True):
            raise ValueError("float16 is for devices, and the spec has none. On a CPU, ask for bfloat16.")
        return given

    @field_validator("verify", "generate", "measure", mode="before")
    @classmethod
    def _true_means_defaults(cls, given: Any) -> Any:
        return {} if given is True else given

    @field_validator("measure")
    @classmethod
    def _a_latency_gate_measures(cls, given: Measuring, info: ValidationInfo) -> Measuring:
        has_gate = "require" in info.data and info.data["require"].max_latency_ms is not None
        return given or (has_gate and Measure())

    @field_validator("tune", "measure")
    @classmethod
    def _timing_is_for_linux(cls, given: Any, info: ValidationInfo) -> Any:
        if given and "target" in info.data and (target := resolve_target(info.data["target"])).is_desktop:
            system = SYSTEMS[target.system].title
            raise ValueError(
                f"Only the target's own machine can time a library, and no compile runs on {system}."
                " The same CPU under Linux gets the same kernels: measure those, or give its tuning.json as `tuning`."
            )
        return given

    @property
    def stated_tolerance(self) -> dict[str, float]:
        """The values of `rtol` and `atol`, as far as the spec gives them."""
        return self.verify.model_dump(exclude_none=True) if self.verify else {}

    @property
    def has_tight_tolerance(self) -> bool:
        """Whether `verify` asks for more than the default does."""
        return any(limit < DEFAULT_TOLERANCE[name] for name, limit in self.stated_tolerance.items())

    @property
    def quantises(self) -> bool:
        return self.precision in ("int8", "int4")

    @property
    def min_similarity(self) -> float:
        return DEFAULT_SIMILARITY if self.require.min_similarity is None else self.require.min_similarity

    @property
    def host(self) -> Target:
        """The CPU that runs the library."""
        return resolve_target(self.target)

    @property
    def device_targets(self) -> dict[str, GpuTarget]:
        """The target of each device, with the default device first and the others sorted by name."""
        names = sorted(self.devices, key=lambda name: (name != self.default_device, name))
        return {name: resolve_device(self.devices[name]) for name in names}


def parse_spec(fields: Mapping[str, Any]) -> Spec:
    """Validates a spec and resolves its target. Up to 100 faults are listed, each with its field."""
    try:
        return Spec.model_validate(fields)
    except pydantic.ValidationError as error:
        faults = [
            {
                "field": ".".join(str(part) for part in fault["loc"] if part not in ("<object>", "<text>", "<plain>")),
                "message": fault["msg"].removeprefix("Value error, "),
            }
            for fault in error.errors()[:100]
        ]
        detail = "\n".join(f"{f['field']}: {f['message']}" if f["field"] else f["message"] for f in faults)
        raise InvalidSpec(detail, errors=faults) from None
