"""Every step of a compile, in order. `driver` has the middle ones, since verification repeats those."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from compiler.bundle import cache
from compiler.bundle.disks import reporting_a_full_disk
from compiler.bundle.manifest import memory_bytes
from compiler.bundle.toolchain import working_folders
from compiler.driver import Driver, load
from compiler.quantise import Reference, quantise
from compiler.spec import Spec
from compiler.tune import check_tunable, tune, write_tuning
from compiler.verify import gates
from compiler.verify.cases.inputs import inputs_for, to_verify
from compiler.verify.timing.benchmark import check_measurable, measure
from compiler.verify.verdict import verify_library

Progress = Callable[[str, float], None]

# These say how much of a compile is done when each stage begins.
_STARTS = {"import": 0, "quantise": 0.1, "place": 0.2, "lower": 0.25, "build": 0.5, "verify": 0.8, "measure": 0.9}
_STARTS_IF_TUNED = _STARTS | {"tune": 0.2, "lower": 0.7, "build": 0.75}

log = logging.getLogger(__name__)


def compile_model(
    model: Path, spec: Spec, out: Path, *, samples: Path | None = None, progress: Progress = lambda stage, done: None
) -> None:
    """Writes the bundle into the empty folder `out`. A failure leaves the reports that were reached."""
    stage = partial(_report, progress, spec)
    with reporting_a_full_disk({"The output folder": out, **working_folders()}), cache.in_use():
        stage("import")
        check_measurable(spec)
        check_tunable(spec)
        driver = Driver.of(model, spec)  # An unavailable backend is refused before the model is read.
        module = load(model, spec)
        inputs = inputs_for(module, spec, samples)  # So are bad samples, before any code is generated.
        reference = Reference(model, module, spec, inputs)
        log.info("Imported %d nodes as %d calls.", len(module.nodes), len(module.main.calls))

        if spec.quantises:
            stage("quantise")
            driver, module, inputs = quantise(driver, reference, out)

        stage("place")
        decisions = driver.place(module)
        for placement in driver.write_placements(module, decisions, {}, out):
            gates.check_placement(spec.require, placement)
        reference.check()
        if spec.plan_only:
            return

        tuned = None
        if spec.tune:
            stage("tune")
            driver, tuned = tune(driver, module, inputs, partial(stage, "tune"))
            decisions = driver.place(module)

        stage("lower")
        compiled, linked = driver.lower_and_link(module, decisions)
        placement, *_ = driver.write_placements(compiled.module, decisions, compiled.programs, out)
        log.info("Lowered %d regions to %d kernels.", len(placement.regions), len(placement.kernels))
        gates.check_memory(spec.require, memory_bytes(linked))
        write_tuning(driver, tuned, out)

        stage("build")
        driver.build(linked, out)

        stage("verify")
        report = verify_library(out, compiled, to_verify(inputs, spec))
        log.info("Verification: %s. %s", report["status"], " ".join(report["summary"]))
        gates.check_verification(spec.require, report)
        reference.check_library(out, report)

        if spec.measure:
            stage("measure")
            gates.check_latency(spec.require, measure(out, model, compiled, inputs))


def _report(progress: Progress, spec: Spec, stage: str, done: float = 0.0) -> None:
    """Reports that so much of a stage is `done`, as a share of the whole compile."""
    starts = _STARTS_IF_TUNED if spec.tune else _STARTS
    end = min((start for start in starts.values() if start > starts[stage]), default=1)
    progress(stage, starts[stage] + (end - starts[stage]) * done)
