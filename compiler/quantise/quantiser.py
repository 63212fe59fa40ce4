"""The steps of quantising, in order.

    find the layers  >  calibrate  >  take each layer's narrowest form  >  measure  >  widen, if need be  >  export

They run in a fork, since onnxruntime may crash on a model, and so that their memory is given back before the compile.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from compiler.ir.graph import Module
from compiler.ir.origins import Place
from compiler.quantise.accuracy import Accuracy, Ranking
from compiler.quantise.calibration import calibrate
from compiler.quantise.cases import Split
from compiler.quantise.forms import Form, Ladder, ladder_of
from compiler.quantise.layers import Layer, find_layers
from compiler.quantise.model_files import ModelFolder
from compiler.quantise.operands import Operands
from compiler.quantise.reasons import Verdict, verdicts_of
from compiler.quantise.rewrite import Plan, Switchable, rewritten, sources_of
from compiler.quantise.search import Widening, holds, widen
from compiler.quantise.similarity import Similarity
from compiler.quantise.trials import Examination, Run, Trials
from compiler.spec import Placement, Spec
from compiler.verify.cases.case import Case

_PROBE_FLOPS = 4e12  # Trying every layer alone may take about so many operations in all.
_MOST_PROBES = 8
_LEAST_SHOWN = 1 / 3  # Calibration's cases serve as probes only if they show this share of the held-out loss.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """`sources` is by the places of the quantised graph, and `verdicts` by those of the submitted one, whose main
    graph has so many `submitted_nodes`."""

    submitted_nodes: int
    sources: Mapping[Place, Place]
    verdicts: Mapping[Place, Verdict]
    accuracy: Accuracy


def quantise_file(
    model: Path, spec: Spec, module: Module, placement: Placement, split: Split, scratch: Path, result: Path
) -> Outcome:
    """Writes the quantised graph to `result`. `module` and `placement` are those of the float model."""
    threadpool_limits(1)  # numpy's products here are small, and their last digits must not depend on the threads.
    folder = ModelFolder(model, scratch)
    trials = Trials(folder, module, spec, [*split.calibration, *split.held_out])
    layers, obstacles = find_layers(folder, module, placement)
    ladders = {layer: ladder_of(layer, spec, has_samples=bool(split.calibration)) for layer in layers}
    chosen = [layer for layer in layers if ladders[layer].forms[0] is not Form.FLOAT]

    wanted = [use.activation for layer in chosen for use in layer.uses if use.activation]
    correlated = {use.activation for x in chosen for use in x.uses if use.activation and Form.INT4 in ladders[x].forms}
    seen = calibrate(trials, split.calibration, wanted, correlated)
    operands = Operands(folder, chosen, seen, has_ranges=spec.precision == "int8")
    ladders = {layer: _as_calibrated(ladder, layer, operands) for layer, ladder in ladders.items()}

    fed = module.given_inputs
    held_out, plan = trials.examination(split.held_out), {layer: ladders[layer].forms[0] for layer in chosen}
    graph = rewritten(operands, plan, fed)
    found = Widening(plan, first := held_out.similarity(trials.open(graph)))
    log.info("With %d layers quantised, the similarity is %s.", len(chosen), first.least)

    ranking = None
    if chosen and not holds(first, spec.min_similarity):
        forms = {layer: ladders[layer].forms for layer in chosen}
        probes = int(np.clip(_PROBE_FLOPS / max(placement.summary.flops * len(chosen), 1), 1, _MOST_PROBES))
        search = _Search(Switchable(operands, forms, fed), trials, held_out, probes, spec.min_similarity)
        found, ranking = search.run(found, split.calibration)
        graph = rewritten(operands, found.plan, fed)
        log.info("With %d of them widened, it is %s.", len(found.alone), found.similarity.least)

    folder.export(graph, result)
    accuracy = Accuracy.of(found.similarity, trials.outputs, spec, split, "quantised graph")
    accuracy = replace(accuracy, before_widening=first.least if ranking else None, ranked_on=ranking)
    verdicts = verdicts_of(ladders, found, obstacles, spec)
    return Outcome(len(folder.model.graph.node), sources_of(graph), verdicts, accuracy)


def _as_calibrated(ladder: Ladder, layer: Layer, operands: Operands) -> Ladder:
    """Leaves out the form with a calibrated range where calibration has found no good one."""
    if Form.STATIC not in ladder.forms:
        return ladder
    others = [form for form in ladder.forms if form is not Form.STATIC]
    if any(use.activation not in operands.seen for use in layer.uses if use.activation):
        return Ladder(others, "Its activation was empty in every sample.")
    if operands.prefers_rows(layer):
        return Ladder(others, "Its activation has rare large values, which one calibrated range would serve badly.")
    return ladder


@dataclass(frozen=True)
class _Search:
    """The layers are tried alone on so many `probes`, which are the cases that do worst."""

    switchable: Switchable
    trials: Trials
    held_out: Examination
    probes: int
    required: float

    def run(self, start: Widening, calibration: Sequence[Case]) -> tuple[Widening, Ranking]:
        """The probes are calibration's own cases, so that the held-out ones say no more than when to stop. But if only
        the held-out cases show the loss, as when they exceed a calibrated range, only they can tell its source."""
        if calibration:
            seen = self.trials.examination(calibration[: max(len(self.held_out.cases), self.probes)])
            similarity = self._measure(seen, None, start.plan)
            shows_loss = 1 - similarity.least >= _LEAST_SHOWN * (1 - start.similarity.least)
            if shows_loss and (found := self._widen(start, seen, similarity)):
                return found, "calibration"
        found = self._widen(start, self.held_out, start.similarity)
        assert found
        return found, "held_out"

    def _widen(self, start: Widening, ranked: Examination, similarity: Similarity) -> Widening | None:
        worst = np.argsort(similarity.by_case.min(1), kind="stable")[: self.probes].tolist()
        tries = partial(self._measure, ranked, worst), partial(self._measure, self.held_out, None)
        return widen(start, self.switchable.ladders, self.required, *tries, may_give_up=ranked is not self.held_out)

    def _measure(self, examination: Examination, positions: Sequence[int] | None, plan: Plan) -> Similarity:
        switches = self.switchable.feeds(plan)
        return examination.similarity(lambda feeds: self._session({**feeds, **switches}), positions)

    @cached_property
    def _session(self) -> Run:
        return self.trials.open(self.switchable.model, switches=self.switchable.switches.values())
