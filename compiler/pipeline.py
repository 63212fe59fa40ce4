"""Every pass, in order.

import, with pins > simplify > annotate > decide > insert copies > partition > each region's backend > link > build
> verify

A target of several x86 levels goes from `annotate` to the backends once for each.
"""

import hashlib
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from compiler.backends import devices_of, in_priority_order
from compiler.backends.installed import register_installed_intrinsics
from compiler.bundle.build import build_bundle
from compiler.bundle.disks import reporting_a_full_disk
from compiler.bundle.levels import Level, levels_of
from compiler.bundle.link import link, number_kernels
from compiler.bundle.manifest import memory_bytes
from compiler.bundle.toolchain import working_folders
from compiler.errors import GateFailed, VerificationFailed
from compiler.frontend import import_model
from compiler.frontend.files import without_links
from compiler.ir.graph import Fate, Module, Origin, origins_of
from compiler.ir.steps import Launch, Program, launches
from compiler.ir.verify import verify
from compiler.placement import (
    Backend,
    Decision,
    DeviceBackend,
    Library,
    LibraryBackend,
    annotate,
    decide,
    report_placement,
)
from compiler.spec import Placement, Spec
from compiler.target import Target
from compiler.transform import simplify
from compiler.verify import gates
from compiler.verify.cases import Inputs
from compiler.verify.cost import modest_sizes, require_verifiable
from compiler.verify.facts import facts_of
from compiler.verify.samples import read_samples
from compiler.verify.subject import Compiled
from compiler.verify.verdict import verify_bundle

Progress = Callable[[str, float], None]

log = logging.getLogger(__name__)


def compile_model(
    model: Path, spec: Spec, out: Path, *, samples: Path | None = None, progress: Progress = lambda stage, done: None
) -> None:
    """Writes the bundle into the empty folder `out`. A failure leaves the reports that were reached."""
    with reporting_a_full_disk({"The output folder": out, **working_folders()}):
        _compile(model, spec, out, samples, progress)


def _compile(model: Path, spec: Spec, out: Path, samples: Path | None, progress: Progress) -> None:
    progress("import", 0.0)
    on_host, libraries = in_priority_order(spec.backends, spec.host)  # Like bad samples, a bad one is refused early.
    devices = devices_of(spec)
    backends = sorted([*on_host, *devices], key=lambda backend: backend.device != spec.default_device)
    register_installed_intrinsics()
    module = load(model, spec)
    inputs: Inputs = (
        read_samples(samples, module.signature) if samples else {} if spec.plan_only else modest_sizes(module)
    )
    if spec.verify and not spec.plan_only:
        require_verifiable(module, inputs)
    log.info("Imported %d nodes as %d calls.", len(module.nodes), len(module.main.calls))

    progress("place", 0.2)
    decisions = {level: place(module, backends, spec, level.target) for level in levels_of(spec.host)}
    for placement in _write_placements(module, decisions, {}, out):
        gates.check_placement(spec.require, placement)
    if spec.plan_only:
        return

    with model.open("rb") as file:
        job = _Job(model, hashlib.file_digest(file, "sha256").hexdigest(), spec, backends, libraries, devices, progress)
    progress("lower", 0.25)
    programs = lower(decisions, spec)
    try:
        job.finish(module, decisions, programs, inputs, out)
    except (GateFailed, VerificationFailed) as error:
        # Winograd's convolution takes more memory, and rounds a little more. A spec that forbids that does without.
        transformed = _transformed_nodes(programs)
        is_too_inexact = isinstance(error, VerificationFailed) and spec.stated_tolerance
        if not (transformed and (is_too_inexact or error.data.get("gate") == "max_memory_bytes")):
            raise
        log.warning("Compiling again without Winograd's convolution. %s", error.detail)
        fate = Fate("placed", f"Winograd's convolution was tried for it, and given up. {error.detail}")
        module = replace(module, fates={**module.fates, **{node: fate for node in transformed if "Conv" in node.op}})
        for path in out.iterdir():
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)
        replace(job, is_direct=True).finish(module, decisions, lower(decisions, spec, is_direct=True), inputs, out)


@dataclass(frozen=True)
class _Job:
    """What the steps from linking on need. Verification repeats some of them, for libraries of its own."""

    model: Path
    digest: str
    spec: Spec
    backends: Sequence[Backend]
    libraries: Mapping[str, Library]
    devices: Sequence[DeviceBackend]
    progress: Progress
    is_direct: bool = False

    def finish(
        self,
        module: Module,
        decisions: Mapping[Level, Decision],
        programs: Mapping[Level, Sequence[Program]],
        inputs: Inputs,
        out: Path,
    ) -> None:
        placement, *_ = _write_placements(module, decisions, programs, out)
        linked = link(module, programs, self.libraries, self.devices)
        log.info("Lowered %d regions to %d kernels.", len(placement.regions), len(placement.kernels))
        gates.check_memory(self.spec.require, memory_bytes(linked))

        self.progress("build", 0.85 if self.is_direct else 0.5)
        build_bundle(linked, self.spec, self.digest, out)

        self.progress("verify", 0.9 if self.is_direct else 0.8)
        facts = facts_of(module, [program for own in programs.values() for program in own])
        compiled = Compiled(module, programs, self._lower_for, self._build_for)
        with without_links(self.model, module.attrs["locations"] if self.spec.verify else ()) as model:
            report = verify_bundle(out, model, module.signature, self.spec, inputs, facts, compiled)
        log.info("Verification: %s. %s", report["status"], " ".join(report["summary"]))
        gates.check_verification(self.spec.require, report)

    def _lower_for(self, module: Module, target: Target) -> Sequence[Program]:
        decision = place(module, self.backends, self.spec, target)
        return lower({Level(target): decision}, self._alone(target), self.is_direct)[Level(target)]

    def _build_for(self, module: Module, programs: Sequence[Program], target: Target, out: Path) -> None:
        linked = link(module, {Level(target): programs}, self.libraries, self.devices)
        build_bundle(linked, self._alone(target), self.digest, out)

    def _alone(self, target: Target) -> Spec:
        return self.spec.model_copy(update={"target": target.describe()})


def load(model: Path, spec: Spec) -> Module:
    """Constants are folded, and common subexpressions shared, while the nodes are read."""
    module = import_model(model, spec)
    verify(module.main, after="import")
    fates = dict(module.fates)
    main = simplify(module.main, fates)
    verify(main, after="simplify")
    return replace(module, main=main, fates=fates)


def place(module: Module, backends: Sequence[Backend], spec: Spec, target: Target) -> Decision:
    decision = decide(annotate(module.main, backends, target), spec.policy)
    verify(decision.plan.function, after="insert_copies")
    for region in decision.plan.regions:
        verify(region, after="partition")
    return decision


def lower(decisions: Mapping[Level, Decision], spec: Spec, is_direct: bool = False) -> dict[Level, list[Program]]:
    """A backend's own C is built once, for the lowest level, so that is the target that it is told."""
    programs: dict[Level, list[Program]] = {}
    for level, decision in decisions.items():
        compiled = []
        for region in decision.plan.regions:
            backend = decision.plan.backend_of(region)
            told = region.with_attr("precision", spec.precision).with_attr("direct", is_direct)
            compiled.append(
                backend.compile(told, spec.host.levels[0] if isinstance(backend, LibraryBackend) else level.target)
            )
        programs[level] = number_kernels(compiled, first=len({launch.kernel for launch in _launches(programs)}))
    return programs


def _launches(programs: Mapping[Level, Sequence[Program]]) -> list[Launch]:
    return [launch for own in programs.values() for program in own for launch in launches(program.steps)]


def _transformed_nodes(programs: Mapping[Level, Sequence[Program]]) -> list[Origin]:
    """The nodes of the kernels that are steps of Winograd's convolution."""
    return [node for step in _launches(programs) if "algorithm" in step.kernel.attrs for node in origins_of(step)]


def _write_placements(
    module: Module, decisions: Mapping[Level, Decision], programs: Mapping[Level, Sequence[Program]], out: Path
) -> list[Placement]:
    placements = []
    for level, decision in decisions.items():
        placement = report_placement(module, decision, programs.get(level, ()))
        placements.append(placement.model_copy(update={"level": level.name} if len(decisions) > 1 else {}))
        (out / level.placement).write_text(placements[-1].model_dump_json(indent=2) + "\n", encoding="utf-8")
    return placements
