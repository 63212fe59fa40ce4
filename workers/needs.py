"""What a job needs of a worker, and what a worker offers."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict

from compiler.spec import Extensions, Hardware, Spec
from compiler.spec.catalogue import Extension
from compiler.target import CudaAttrs, GpuTarget, Target, level_name, resolve_target

_FIRST_EXACT_CAPABILITY = 90


class Offer(BaseModel):
    build: str
    """A digest of all that shapes a result, apart from the request."""
    extensions: Extensions
    hardware: Hardware
    sandbox_shortfall: str | None = None
    """Why the worker cannot confine its compiles, if it cannot."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Device(_Frozen):
    """A device that a library opens when it is loaded."""

    kind: str
    index: int
    least_capability: int
    refuses_cpu: bool
    is_exact: bool = False
    """Whether a later card will not do. From sm_90 on, Triton uses instructions that only one architecture has."""

    @classmethod
    def of(cls, target: GpuTarget) -> Self:
        least = target.attrs.capability if isinstance(target.attrs, CudaAttrs) else 0
        is_exact = isinstance(target.attrs, CudaAttrs) and target.attrs.triton and least >= _FIRST_EXACT_CAPABILITY
        index, refuses_cpu = target.attrs.index, target.refuses_cpu
        return cls(kind=target.kind, index=index, least_capability=least, refuses_cpu=refuses_cpu, is_exact=is_exact)

    @property
    def name(self) -> str:
        """As in `cuda0-sm_89`, `cuda0-sm_90a` or `opencl0-gpu`."""
        arch = f"-sm_{self.least_capability}{'a' if self.is_exact else ''}" if self.least_capability else ""
        return f"{self.kind}{self.index}{arch}{'-gpu' if self.refuses_cpu else ''}"

    @property
    def description(self) -> str:
        arch = f" of sm_{self.least_capability}{'' if self.is_exact else ' or later'}" if self.least_capability else ""
        index = f" at index {self.index}" if self.index else ""
        return f"an attached {self.kind} device{arch}{index}{' that is not a CPU' if self.refuses_cpu else ''}"

    def is_in(self, hardware: Hardware) -> bool:
        found = (it for it in hardware.devices if (it.kind, it.index) == (self.kind, self.index))
        suits = operator.eq if self.is_exact else operator.ge
        fits = (it for it in found if suits(it.capability or 0, self.least_capability))
        return any(it.type != "cpu" or not self.refuses_cpu for it in fits)


class Machine(_Frozen):
    """The hardware on which a library runs without an emulator."""

    arch: str
    features: tuple[str, ...]
    devices: tuple[Device, ...] = ()

    @classmethod
    def of(cls, levels: Sequence[Target], devices: Sequence[GpuTarget] = ()) -> Self:
        features = sorted({feature for level in levels for feature in level.attrs.features})
        wanted = sorted(set(map(Device.of, devices)), key=lambda device: device.name)
        return cls(arch=levels[0].attrs.arch, features=tuple(features), devices=tuple(wanted))

    @property
    def cpu_name(self) -> str:
        if self.arch != "x86_64":
            return "+".join([self.arch, *self.features])
        return level_name(resolve_target({"kind": "cpu", "arch": self.arch, "features": self.features}))

    @property
    def name(self) -> str:
        return "+".join([self.cpu_name, *(device.name for device in self.devices)])

    def has_cpu_in(self, hardware: Hardware) -> bool:
        return hardware.arch == self.arch and set(self.features).issubset(hardware.features)

    def is_in(self, hardware: Hardware) -> bool:
        return self.has_cpu_in(hardware) and all(device.is_in(hardware) for device in self.devices)


class Needs(_Frozen):
    """A job's row holds these as JSON, which is equal for equal needs.

    A worker must have the `backends` and the tools for the `device_kinds` installed, and must be the `required`
    machine. One that is also the `preferred` machine can verify the library without an emulator.
    """

    backends: tuple[str, ...] = ()
    device_kinds: tuple[str, ...] = ()
    required: Machine | None = None
    preferred: Machine | None = None
    is_timed: bool = False
    """Whether the job measures or tunes, and so must have its worker to itself."""

    @classmethod
    def of(cls, spec: Spec) -> Self:
        """A plan builds and runs nothing. Of several x86 levels, timing needs only one, and verification all.

        Unless the model is quantised, only the library shows its similarity, and no emulator stands in for a device.
        """
        backends = tuple(sorted(set(spec.backends) - {"native"}))
        if spec.plan_only:
            return cls(backends=backends)
        levels, devices = spec.host.levels, list(spec.device_targets.values())
        whole, is_timed = Machine.of(levels, devices), bool(spec.measure or spec.tune)
        is_compared = spec.require.min_similarity is not None and not spec.quantises
        least = Machine.of(levels[:1], devices) if is_timed or (is_compared and devices) else None
        required = whole if spec.require.verified == "native" and not spec.host.is_desktop else least
        return cls(
            backends=backends,
            device_kinds=tuple(sorted({device.kind for device in devices})),
            required=required,
            preferred=whole if (spec.verify or is_timed or is_compared) and whole != required else None,
            is_timed=is_timed,
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.model_validate_json(text)

    @property
    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    @property
    def name(self) -> str:
        """A name that no other needs have, as in `any`, `prefer.aarch64+neon` or `time.x86-64-v3.with.dnnl`."""
        parts = ["time" if self.is_timed else "run", self.required.name] if self.required else []
        parts += ["prefer", self.preferred.name] if self.preferred else []
        parts = parts or ["any", *self.device_kinds]
        parts += ["with", "+".join(quote(name, safe="") for name in self.backends)] if self.backends else []
        return ".".join(parts)

    def are_met_by(self, offer: Offer) -> bool:
        return all(holds(offer) for holds in self._conditions().values())

    def suited_among(self, offers: Sequence[Offer]) -> list[Offer]:
        """Returns the offers that meet the needs, and of those only the preferred machines if there are any."""
        able = list(filter(self.are_met_by, offers))
        return [it for it in able if self.preferred and self.preferred.is_in(it.hardware)] or able

    def obstacle(self, offers: Sequence[Offer]) -> str | None:
        """Says what the workers lack, or returns None if one of them meets the needs."""
        if any(map(self.are_met_by, offers)):
            return None
        conditions = self._conditions()
        if not offers:
            return "No worker is ready." + (f" The job needs {' and '.join(conditions)}." if conditions else "")
        lacked = [what for what, holds in conditions.items() if not any(map(holds, offers))]
        return f"No worker has {' and '.join(lacked or conditions)}.{self._absent_features(offers)}"

    def _absent_features(self, offers: Sequence[Offer]) -> str:
        machine = self.required
        if machine and (alike := [it.hardware.features for it in offers if it.hardware.arch == machine.arch]):
            absent = sorted(set(machine.features).difference(*alike))
            return f" Their CPUs lack {', '.join(absent)}." if absent else ""
        return ""

    def _conditions(self) -> dict[str, Callable[[Offer], bool]]:
        """Returns each thing that a worker must have, in words, with the test for it."""
        found: dict[str, Callable[[Offer], bool]] = {}
        for name in self.backends:
            found[f"the backend {name!r}"] = partial(_has_backend, name)
        for name in self.device_kinds:
            found[f"the kind of device {name!r}"] = partial(_has_device_kind, name)
        if machine := self.required:
            found[f"a CPU that runs {machine.cpu_name}"] = lambda offer: machine.has_cpu_in(offer.hardware)
            found |= {device.description: partial(_has_attached, device) for device in machine.devices}
        return found


def _has_backend(name: str, offer: Offer) -> bool:
    return _is_available(name, offer.extensions.backends)


def _has_device_kind(name: str, offer: Offer) -> bool:
    return _is_available(name, offer.extensions.devices)


def _is_available(name: str, extensions: Sequence[Extension]) -> bool:
    return any(it.name == name and it.available for it in extensions)


def _has_attached(device: Device, offer: Offer) -> bool:
    return device.is_in(offer.hardware)
