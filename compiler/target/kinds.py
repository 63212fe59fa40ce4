"""A target: a kind, attrs checked against that kind's schema, and the keys that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from compiler.errors import InvalidSpec, did_you_mean

Attrs = TypeVar("Attrs", bound=BaseModel)

# Features go by the names that clang and gcc give them. Each x86 level lists what it adds to the one before.
X86_LEVELS = {
    "x86-64-v2": ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"),
    "x86-64-v3": ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"),
    "x86-64-v4": ("avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
}
_X86_DOTS = ("avx512bf16", "avx512vnni", "avxvnni")
AMX = ("amx-bf16", "amx-int8", "amx-tile")
ARM_DOTS = ("i8mm", "bf16", "dotprod")
FEATURES = {
    "x86_64": tuple(feature for added in X86_LEVELS.values() for feature in added) + _X86_DOTS + AMX,
    "aarch64": ("neon", *ARM_DOTS),
    "riscv64": (),
    "wasm32": ("simd128",),
}


class _System(NamedTuple):
    """An operating system's name in a sentence, the architectures that it has, and its C libraries, the usual first."""

    title: str
    archs: tuple[str, ...]
    libcs: tuple[str, ...]


SYSTEMS = {
    "linux": _System("Linux", ("x86_64", "aarch64", "riscv64"), ("glibc", "musl")),
    "windows": _System("Windows", ("x86_64",), ("ucrt",)),
    "macos": _System("macOS", ("x86_64", "aarch64"), ("libsystem",)),
    "wasi": _System("WASI", ("wasm32",), ("wasi",)),
}


class CpuAttrs(BaseModel):
    """The schema of the `cpu` kind."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    arch: Literal["x86_64", "aarch64", "riscv64", "wasm32"]
    system: Literal["linux", "windows", "macos", "wasi"] = Field(default="linux", description="wasm32 has `wasi`.")
    libc: Literal["glibc", "musl", "ucrt", "libsystem", "wasi"] = Field(
        default="glibc", description="Only Linux has a choice. For any other system it follows from that."
    )
    features: tuple[str, ...] = ()
    l1_bytes: int = Field(default=32 << 10, ge=4 << 10, le=1 << 30, description="First-level data cache of one core.")
    l2_bytes: int = Field(default=512 << 10, ge=32 << 10, le=1 << 30, description="Second-level cache of one core.")

    @model_validator(mode="before")
    @classmethod
    def _system_and_libc_imply_each_other(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name, system in SYSTEMS.items():
            if given.get("system") == name or ("system" not in given and given.get("libc") in system.libcs):
                return {"system": name, "libc": system.libcs[0], **given}
        return {"system": "wasi", "libc": "wasi", **given} if given.get("arch") == "wasm32" else given

    @model_validator(mode="after")
    def _system_fits(self) -> Self:
        title, archs, libcs = SYSTEMS[self.system]
        if self.libc not in libcs:
            raise ValueError(f"{self.system} does not go with {self.libc}: {title} has {' or '.join(libcs)}.")
        if self.arch not in archs:
            raise ValueError(f"{self.arch} does not go with {self.libc}: targets for {title} are {', '.join(archs)}.")
        if self.system == "macos" and set(self.features).intersection(AMX):
            raise ValueError("No Mac has AMX. Leave out its features.")
        return self

    def describe(self) -> dict[str, Any]:
        """The system is left out where it is the default, so that a target reads the same in every release."""
        return self.model_dump(mode="json", exclude={"system"} if self.system in ("linux", "wasi") else None)

    @model_validator(mode="after")
    def _features_are_known(self) -> Self:
        for feature in self.features:
            if feature not in FEATURES[self.arch]:
                hint = did_you_mean(feature, FEATURES[self.arch])
                raise ValueError(f"{self.arch} has no feature {feature!r}. {hint}")
        return self


@dataclass(frozen=True)
class Target:
    """Hardware that code is generated for. It never depends on the machine that compiles."""

    kind: Literal["cpu"]
    attrs: CpuAttrs
    higher: tuple[CpuAttrs, ...] = ()
    """For a target of several x86 levels, `attrs` is the lowest level, and these are the others in rising order."""
    cache_line_bytes: ClassVar[int] = 64

    @property
    def levels(self) -> tuple["Target", ...]:
        """Each level as a target of its own, the lowest first."""
        return tuple(Target(self.kind, attrs) for attrs in (self.attrs, *self.higher))

    @property
    def is_wasm(self) -> bool:
        return self.attrs.arch == "wasm32"

    @property
    def system(self) -> str:
        return self.attrs.system

    @property
    def is_desktop(self) -> bool:
        """Whether it is for Windows or macOS, on which the compiler itself does not run."""
        return self.system in ("windows", "macos")

    def on_linux(self, libc: str) -> "Target":
        """The same CPU under Linux. The same C is generated for it."""
        attrs = (each.model_copy(update={"system": "linux", "libc": libc}) for each in (self.attrs, *self.higher))
        return Target(self.kind, next(attrs), tuple(attrs))

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that select schedules and intrinsics, most specific first."""
        has = set(self.attrs.features)
        if self.attrs.arch == "aarch64":
            return (*(name for name in ARM_DOTS if name in has), "neon", "arm", "cpu")
        if self.attrs.arch == "riscv64":
            return ("riscv", "cpu")
        if self.is_wasm:
            return (*has, "wasm", "cpu")
        avx512 = ("avx512",) if has >= {"avx512f", "avx512dq", "avx512vl"} else ()
        avx2 = ("avx2",) if has >= {"avx2", "fma"} else ()
        dots = (name for name in _X86_DOTS if name in has and (avx512 if "512" in name else avx2))
        # AMX takes only large products. The others, in the same types, need AVX-512's dot products.
        amx = ("amx",) if avx512 and has >= {*AMX, "avx512bf16", "avx512vnni"} else ()
        return (*amx, *dots, *avx512, *avx2, "x86", "cpu")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512" in self.keys else 32 if "avx2" in self.keys else 16

    def describe(self) -> dict[str, Any]:
        """The explicit form of this target in a spec."""
        higher = {"higher_levels": [attrs.describe() for attrs in self.higher]} if self.higher else {}
        return {"kind": self.kind, **self.attrs.describe(), **higher}


def x86_level(target: Target) -> tuple[str, list[str]]:
    """The highest level whose features the target has, and the features that it has beyond it."""
    level, rest = "x86-64", set(target.attrs.features)
    for name, added in X86_LEVELS.items():
        if not rest.issuperset(added):
            break
        level, rest = name, rest.difference(added)
    return level, sorted(rest)


def checked_attrs(schema: type[Attrs], attrs: Mapping[str, Any], subject: str, beside: Sequence[str]) -> Attrs:
    """Validates `attrs` against `schema`. Errors begin with `subject`, and may suggest the keys `beside` too."""
    for key in attrs:
        if key not in schema.model_fields:
            hint = did_you_mean(key, [*beside, *schema.model_fields])
            raise InvalidSpec(f"{subject} has no attribute {key!r}. {hint}")
    try:
        return schema.model_validate(attrs)
    except ValidationError as error:
        faults = [(*map(str, fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")) for fault in error.errors()]
        raise InvalidSpec("; ".join(map(": ".join, faults))) from None
