"""The float model as the reference for accuracy, which the finished library is measured against."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from compiler.frontend.files import for_oracles
from compiler.frontend.ports.decoder import make_generator
from compiler.ir.graph import Module
from compiler.link.levels import levels_of
from compiler.quantise.accuracy import Accuracy
from compiler.quantise.cases import Split, seeded_split, split_samples
from compiler.quantise.similarity import Similarity
from compiler.quantise.trials import compared_outputs, required_answer, unmeasurable
from compiler.spec import Spec
from compiler.verify.cases.case import Case, Inputs
from compiler.verify.oracle.answers import NoOracle, Refusal, Tensors, consult
from compiler.verify.running.subject import Subject, subject_of
from compiler.verify.spool import Spool

log = logging.getLogger(__name__)


@dataclass
class Reference:
    """`module` and `inputs` are those of the submitted `model`. `accuracy` is the latest measurement."""

    model: Path
    module: Module
    spec: Spec
    inputs: Inputs
    accuracy: Accuracy | None = None

    @cached_property
    def split(self) -> Split:
        """Seeded inputs may steer how weights are rounded to 4 bits, but they never decide an activation's range."""
        if not isinstance(self.inputs, Mapping):
            if not self.spec.quantises:
                return Split("samples", [], self.inputs)
            return split_samples(self.inputs, self.module.signature)
        if not (split := seeded_split(self.module, calibrates=self.spec.precision == "int4")).held_out:
            raise unmeasurable(self.spec, "No size that was tried gives every input a valid shape. Supply samples.")
        return split

    def record(self, accuracy: Accuracy, out: Path) -> None:
        self.accuracy = accuracy
        accuracy.write(out)

    def check(self) -> None:
        """Holds the latest measurement, if there is one, to `require.min_similarity`."""
        if self.accuracy:
            log.info("%s", " ".join(self.accuracy.summary))
            self.accuracy.check()

    def check_library(self, out: Path, verification: Mapping[str, Any]) -> None:
        """Measures the finished library and holds it to `require.min_similarity`, if the spec states or implies one."""
        if self.spec.quantises or self.spec.require.min_similarity is not None:
            self._measure_library(out, verification)
            self.check()

    def _measure_library(self, out: Path, verification: Mapping[str, Any]) -> None:
        """A quantised graph's own figure stands unless the library has just been seen to run on this machine."""
        is_random = any(call.definition.is_random for call in self.module.main.calls)
        if self.accuracy and (is_random or verification["how"] != "native"):
            return
        if is_random:
            raise unmeasurable(self.spec, "The model draws random numbers, so no two runs are alike.")
        with TemporaryDirectory(prefix="kiln-") as folder:
            subjects = [subject_of(out, level, self.spec, None, Path(folder)) for level in levels_of(self.spec.host)]
            if not (runnable := [each for each in subjects if each.folder]):
                raise unmeasurable(self.spec, str(subjects[0].obstacle))
            answers = self._answers(Path(folder))
            found = min((self._similarity(each, answers) for each in runnable), key=lambda each: each.least)
        accuracy = Accuracy.of(found, compared_outputs(self.module, self.spec), self.spec, self.split, "library")
        if self.accuracy:
            earlier = self.accuracy
            accuracy = replace(accuracy, before_widening=earlier.before_widening, ranked_on=earlier.ranked_on)
        self.record(accuracy, out)

    def _answers(self, scratch: Path) -> Spool[Tensors]:
        module, spec, cases = self.module, self.spec, self.split.held_out
        feeds = [{**module.fixed_inputs, **case.feeds} for case in cases]
        labels = {port.name: port.labels for port in module.signature.outputs}
        change = partial(make_generator, spec=spec) if spec.generate else None
        with for_oracles(self.model, module.data_files, change) as model:
            try:
                answers = consult(model, feeds, compared_outputs(module, spec), Spool(scratch), labels=labels).answers
            except NoOracle as error:
                raise unmeasurable(spec, str(error)) from None
        return Spool(scratch, (required_answer(answer, case, spec) for answer, case in zip(answers, cases)))

    def _similarity(self, subject: Subject, answers: Spool[Tensors]) -> Similarity:
        def succeeded(result: Tensors | Refusal, case: Case) -> Tensors:
            if isinstance(result, Refusal):
                raise unmeasurable(self.spec, f"The library gives no result for {case.name}. {result.reason}")
            return result

        cases = self.split.held_out
        results = subject.results([case.feeds for case in cases], self.module.signature, afresh=False)
        return Similarity.of(map(succeeded, results, cases), answers, compared_outputs(self.module, self.spec))
