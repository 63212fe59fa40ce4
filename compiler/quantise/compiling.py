"""Quantises a model as a step of its compile. The steps after it see an ordinary quantised model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.driver import Driver, load
from compiler.ir.graph import Module
from compiler.placement import report_placement
from compiler.quantise.quantiser import quantise_file
from compiler.quantise.reference import Reference
from compiler.quantise.report import as_submitted, result_types
from compiler.quantise.trials import unmeasurable
from compiler.verify.cases.case import Inputs
from compiler.verify.cases.inputs import inputs_for
from compiler.verify.running.forked import Crashed, in_fork

GRAPH = "quantised.onnx"


def quantise(driver: Driver, reference: Reference, out: Path) -> tuple[Driver, Module, Inputs]:
    """Writes the quantised graph and accuracy.json into `out`, and returns what the compile goes on with.

    A plan keeps only accuracy.json."""
    spec, submitted, graph = driver.spec, reference.module, out.absolute() / GRAPH
    original = report_placement(submitted, next(iter(driver.place(submitted).values())), ())
    with TemporaryDirectory(prefix="kiln-") as scratch:
        arguments = reference.model, spec, submitted, original, reference.split, Path(scratch), graph
        try:
            outcome = in_fork(partial(quantise_file, *arguments))
        except Crashed as crash:
            raise unmeasurable(spec, f"onnxruntime cannot run the model. {crash}") from None
    reference.record(outcome.accuracy, out)

    # `generate` has appended nodes to the submitted graph, and appends the same ones to the quantised graph.
    sources, first = dict(outcome.sources), sum(path is None for path, _ in outcome.sources)
    appended = [node for node in submitted.nodes if node.path is None][outcome.submitted_nodes :]
    sources |= {(None, index): (None, node.index) for index, node in enumerate(appended, first)}
    pins = {node.place: pin for node, pin in submitted.pins.items()}
    module = load(graph, spec, {place: pins[source] for place, source in sources.items() if source in pins})
    for name in (GRAPH, *module.data_files) if spec.plan_only else ():
        (out / name).unlink()

    inputs = inputs_for(module, spec, None) if isinstance(reference.inputs, Mapping) else reference.inputs
    retell = partial(as_submitted, original, result_types(submitted), sources, outcome.verdicts)
    return replace(Driver.of(graph, spec), submitted=reference.model, as_submitted=retell), module, inputs
