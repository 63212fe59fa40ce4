"""Every step of a compile, in order. `driver` has the middle ones, since verification repeats those."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from compiler.bundle import cache
from compiler.bundle.disks import reporting_a_full_disk
from compiler.bundle.manifest import memory_bytes
from compiler.bundle.toolchain import working_folders
from compiler.driver import Driver, load, write_placements
from compiler.quantise import Reference, quantise
from compiler.spec import Spec
from compiler.tune import require_hardware, tune, write_tuning
from compiler.verify import gates
from compiler.verify.inputs import inputs_for
from compiler.verify.timing.benchmark import check_measurable, measure
from compiler.verify.verdict import verify_library

Progress = Callable[[str, float], None]

log = logging.getLogger(__name__)


def compile_model(
    model: Path, spec: Spec, out: Path, *, samples: Path | None = None, progress: Progress = lambda stage, done: None
) -> None:
    """Writes the bundle into the empty folder `out`. A failure leaves the reports that were reached."""
    with reporting_a_full_disk({"The output folder": out, **working_folders()}), cache.in_use():
        progress("import", 0.0)
        check_measurable(spec)
        driver = Driver.of(model, spec)  # An unavailable backend is refused before the model is read.
        if spec.tune and not spec.plan_only:
            require_hardware(spec)
        module = load(model, spec)
        inputs = inputs_for(module, spec, samples)  # So are bad samples, before any code is generated.
        log.info("Imported %d nodes as %d calls.", len(module.nodes), len(module.main.calls))

        reference, retell = Reference(model, module, spec, inputs), None
        if spec.quantises:
            progress("quantise", 0.1)
            driver, module, inputs, retell = quantise(driver, reference, out)

        progress("place", 0.2)
        decisions = driver.place(module)
        for placement in write_placements(module, decisions, {}, out, retell):
            gates.check_placement(spec.require, placement)
        reference.check()
        if spec.plan_only:
            return

        tuning = spec.tuning and spec.tuning.model_copy(update={"search": None})
        if spec.tune:
            progress("tune", 0.2)
            driver, tuning = tune(driver, module, inputs, partial(_within, progress, "tune", 0.2, 0.7))
            decisions = driver.place(module)

        progress("lower", 0.7 if spec.tune else 0.25)
        compiled, linked = driver.lower_and_link(module, decisions)
        placement, *_ = write_placements(compiled.module, decisions, compiled.programs, out, retell)
        log.info("Lowered %d regions to %d kernels.", len(placement.regions), len(placement.kernels))
        gates.check_memory(spec.require, memory_bytes(linked))
        if tuning:
            write_tuning(tuning, driver.choices, out)

        progress("build", 0.75 if spec.tune else 0.5)
        driver.build(linked, out)

        progress("verify", 0.8)
        report = verify_library(out, compiled, inputs)
        log.info("Verification: %s. %s", report["status"], " ".join(report["summary"]))
        gates.check_verification(spec.require, report)
        if spec.quantises or spec.require.min_similarity is not None:
            reference.measure_library(out, report)
            reference.check()

        if spec.measure:
            progress("measure", 0.9)
            benchmark = measure(out, model, compiled, inputs)
            log.info("Latency: %g ms on %s.", benchmark.latency_ms, benchmark.hardware)
            gates.check_latency(spec.require, benchmark)


def _within(progress: Progress, stage: str, start: float, end: float, done: float) -> None:
    """Reports how much of one long stage is `done`, as a part of the whole compile."""
    progress(stage, start + (end - start) * done)
