"""Takes a module through placement, lowering, linking and building, with the backends that one spec names.

A target of several x86 levels is placed and lowered once for each level, and linked into one library."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from compiler.backends import backends_on, devices_of, in_priority_order
from compiler.backends.installed import register_installed_intrinsics
from compiler.bundle.build import build_bundle
from compiler.bundle.manifest import memory_bytes
from compiler.frontend import import_model
from compiler.frontend.pins import PinsByPlace
from compiler.ir.graph import Fate, Module
from compiler.ir.loops import LoopFunction
from compiler.ir.steps import Launch, Program, launches
from compiler.ir.verify import verify
from compiler.link.levels import Level, levels_of
from compiler.link.linked import Linked
from compiler.link.linker import link, number_kernels
from compiler.lower.choices import Choices
from compiler.placement import Backend, Decision, Library, LibraryBackend, Options, annotate, decide, report_placement
from compiler.placement.device import Device, compile_region
from compiler.spec import Placement, Spec
from compiler.spec.tuning import options_of
from compiler.target import Target
from compiler.transform import simplify

Decisions = Mapping[Level, Decision]
Programs = Mapping[Level, Sequence[Program]]


def load(model: Path, spec: Spec, pins: PinsByPlace | None = None) -> Module:
    """Imports and simplifies the model. Constants are folded, and repeated calls shared, while its nodes are read."""
    module = import_model(model, spec, pins)
    verify(module.main, after="import")
    fates = dict(module.fates)
    main = simplify(module.main, fates)
    verify(main, after="simplify")
    return replace(module, main=main, fates=fates)


@dataclass(frozen=True)
class Driver:
    """`backends` are in priority order, and `libraries` are by the name of their backend."""

    model: Path
    spec: Spec
    backends: Sequence[Backend]
    libraries: Mapping[str, Library]
    devices: Sequence[Device]
    allows_winograd: bool
    choices: Choices
    submitted: Path | None = None
    """The user's file, if `model` was made from it."""
    as_submitted: Callable[[Placement], Placement] | None = None
    """Turns a placement of such a `model` into one of the user's."""

    @classmethod
    def of(cls, model: Path, spec: Spec) -> Self:
        """Winograd's convolution rounds a little more than the plain one, so a tight tolerance rules it out. It also
        has larger weights, which would undo much of what quantising is asked for."""
        (on_host, libraries), devices = in_priority_order(spec.backends, spec.host), devices_of(spec)
        on_devices = [backend for device in devices for backend in backends_on(device)]
        backends = sorted([*on_host, *on_devices], key=lambda each: each.device != spec.default_device)
        register_installed_intrinsics()
        choices = Choices(options_of(spec.tuning.choices) if spec.tuning else None)
        allows_winograd = not (spec.has_tight_tolerance or spec.quantises)
        return cls(model, spec, backends, libraries, devices, allows_winograd, choices)

    def for_target(self, target: Target) -> Self:
        return replace(self, spec=self.spec.model_copy(update={"target": target.describe()}))

    def place(self, module: Module) -> Decisions:
        decisions = {}
        for level in levels_of(self.spec.host):
            choices = self.choices.on(level.target, self.spec.precision)
            decisions[level] = decide(annotate(module.main, self.backends, level.target), self.spec.policy, choices)
        for plan in (decision.plan for decision in decisions.values()):
            verify(plan.function, after="insert_copies")
            for region in plan.regions:
                verify(region, after="partition")
        return decisions

    def write_placements(self, module: Module, decisions: Decisions, programs: Programs, out: Path) -> list[Placement]:
        placements = []
        for level, decision in decisions.items():
            placement = report_placement(module, decision, programs.get(level, ()))
            placement = self.as_submitted(placement) if self.as_submitted else placement
            placements.append(placement.model_copy(update={"level": level.name} if len(decisions) > 1 else {}))
            (out / level.placement).write_text(placements[-1].model_dump_json(indent=2) + "\n", encoding="utf-8")
        return placements

    def lower(self, decisions: Decisions) -> Programs:
        programs: dict[Level, list[Program]] = {}
        for level, decision in decisions.items():
            compiled = []
            for region in decision.plan.regions:
                backend = decision.plan.backend_of(region)
                # A library backend's own C is built only once, for the lowest level.
                target = self.spec.host.levels[0] if isinstance(backend, LibraryBackend) else level.target
                options = Options(target, self.spec.precision, self.allows_winograd, self.choices)
                compiled.append(compile_region(region, backend, options))
            programs[level] = number_kernels(compiled, first=len({each.kernel for each in _launches(programs)}))
        return programs

    def link(self, module: Module, programs: Programs) -> Linked:
        return link(module, programs, self.libraries, self.devices)

    def lower_and_link(self, module: Module, decisions: Decisions) -> tuple["Compiled", Linked]:
        """Winograd's convolution has larger weights, so it is left out where they would pass the spec's limit."""
        programs, most = self.lower(decisions), self.spec.require.max_memory_bytes
        linked = self.link(module, programs)
        fast = [x for x in _launches(programs) if isinstance(x.kernel, LoopFunction) and x.kernel.algorithm]
        if not fast or most is None or memory_bytes(linked) <= most:
            return Compiled(self, module, programs), linked
        fate = Fate("placed", "Winograd's convolution would take more memory than require.max_memory_bytes allows.")
        fates = {node: fate for launch in fast for node in launch.origins if "Conv" in node.op}
        plain = replace(self, allows_winograd=False)
        return plain.lower_and_link(replace(module, fates={**module.fates, **fates}), decisions)

    def build(self, linked: Linked, out: Path, digest: str | None = None) -> None:
        """`digest` is for the manifest, and is by default that of the user's file."""
        with (self.submitted or self.model).open("rb") as file:
            build_bundle(linked, self.spec, digest or hashlib.file_digest(file, "sha256").hexdigest(), out)


@dataclass(frozen=True)
class Compiled:
    """What a bundle was made of. Verification makes further libraries from it, in the same way."""

    driver: Driver
    module: Module
    programs: Programs

    def lower(self, module: Module, target: Target) -> Sequence[Program]:
        driver = self.driver.for_target(target)
        return driver.lower(driver.place(module))[Level(target)]

    def build(self, module: Module, programs: Sequence[Program], target: Target, out: Path) -> None:
        """Builds the programs' C for a target, which need not be the one that they were lowered for."""
        driver = self.driver.for_target(target)
        driver.build(driver.link(module, {Level(target): programs}), out, digest="0" * 64)


def _launches(programs: Programs) -> list[Launch]:
    return [launch for own in programs.values() for program in own for launch in launches(program.steps)]
