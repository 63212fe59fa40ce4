"""Decides whether a library is right on one case. Each step is taken only if the step before could not pass the case.

1. **Outputs.** They are within the tolerance of onnxruntime's.
2. **Sensitivity.** They are as near to a more precise run as runs with rounding noise are, and those stay so near that
   a fault would show.
3. **Kernels.** Every tensor that the library stores follows from those before it. A failure here names its node.

A tolerance that the spec states is strict: the outputs must meet it, however sensitive the model is. It is meant for
the model's own kind of input, so it is not strict in a stress case.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from compiler.ir.dtypes import Array
from compiler.verify.cases.case import Case
from compiler.verify.compare import Comparison, Expected, Limits, holds_floats, largest_finite, match
from compiler.verify.inspection import CANNOT_CHECK, Inspector, ProbeMismatch
from compiler.verify.kernels import Findings
from compiler.verify.oracle.answers import Refusal, Refused, Tensors
from compiler.verify.oracle.nodewise import Nodewise
from compiler.verify.oracle.sensitivity import Sensitivity, farthest, measure
from compiler.verify.running.forked import Crashed, in_fork

Step = Literal["outputs", "sensitivity", "kernels"]

Answers = Mapping[str, Expected]
"""The expected value of each output. An output for which nothing can be expected is left out."""

_MOST_UNPROMPTED = 16  # At most this many cases have their kernels checked although their outputs match.
_FEW_RUNS, _MANY_RUNS = 2, 16  # These count runs with noise. It takes many to tip a near tie.


@dataclass(frozen=True)
class Outcome:
    """The result of one case. `outputs` compares each output with the answers that came nearest.

    `sensitivities` say how far rounding alone moves each output, as a share of its largest value."""

    case: Case
    status: Literal["passed", "failed", "oracle_refused", "not_run"]
    reason: str | None = None
    outputs: Mapping[str, Comparison] = field(default_factory=dict)
    judged_by: Step | None = None
    sensitivities: Mapping[str, float] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)

    def failing(self, why: str) -> "Outcome":
        return replace(self, status="failed", reason=f"{self.reason or ''} {why}".strip())


@dataclass
class Judge:
    """`limits` are by output, and `is_stated` says that they are the spec's own.

    `outputs_reveal` says that a fault would show in the outputs. If not, the kernels are checked even on a match."""

    limits: Mapping[str, Limits]
    is_stated: bool
    outputs_reveal: bool
    inspector: Inspector
    _inspections: int = 0
    _is_too_sensitive: bool = False
    """Whether an ordinary case has shown that the second step cannot decide for this model."""

    def __call__(
        self, case: Case, got: Tensors | Refusal, want: Tensors, *, is_recorded: bool
    ) -> tuple[Outcome, Answers]:
        """Returns the outcome, and the answers for the self-test, which are usable only if the case `is_recorded`."""
        answers = self._within(want)
        if isinstance(got, Refusal):
            return Outcome(case, "failed", got.reason), answers
        outcome = _compared(case, got, answers, "outputs")
        missed = [name for name, comparison in outcome.outputs.items() if comparison.fault]
        if not missed and (self.outputs_reveal or self._inspections >= _MOST_UNPROMPTED):
            subject = self.inspector.subject
            runs_elsewhere = is_recorded and (subject.obstacle or subject.hardware)
            return outcome, self.answers_elsewhere(case, want) if runs_elsewhere else answers

        is_strict = self._is_strict(case)
        is_worth_measuring = missed and (is_recorded or is_strict or not self._is_too_sensitive)
        if sensitivity := self._sensitivity(case, _FEW_RUNS) if is_worth_measuring else None:
            precise = self._within(sensitivity.centre, {} if is_strict else sensitivity.slacks)
            answers = {**answers, **{name: precise[name] for name in missed}}
            outcome = replace(_compared(case, got, answers, "sensitivity"), sensitivities=sensitivity.shares)
            is_narrow = is_strict or all(map(sensitivity.is_narrow, missed))
            if outcome.status == "passed" and is_narrow and self.outputs_reveal:
                return outcome, answers
            self._is_too_sensitive |= not (is_narrow or case.is_stress)

        self._inspections += 1
        outcome = self._by_kernels(outcome, got, sensitivity)
        return outcome, _admitting(got, answers) if outcome.judged_by == "kernels" else answers

    def answers_elsewhere(self, case: Case, want: Tensors) -> Answers:
        """Returns answers that any right implementation meets, for a library that will run on other hardware."""
        if self._is_strict(case) or not (sensitivity := self._sensitivity(case, _FEW_RUNS)):
            return self._within(want)
        return _without_vacuous(self._within(sensitivity.centre, sensitivity.slacks))

    def _is_strict(self, case: Case) -> bool:
        return self.is_stated and not case.is_stress

    def _within(self, want: Tensors, slacks: Mapping[str, float] = {}) -> Answers:
        return {y: Expected.within(values, self.limits[y], slacks.get(y, 0.0)) for y, values in want.items()}

    def _sensitivity(self, case: Case, runs: int) -> Sensitivity | None:
        model, facts = self.inspector.model, self.inspector.facts
        try:
            return in_fork(lambda: measure(Nodewise(model, facts), case.feeds, [*self.limits], runs))
        except (Crashed, Refused):
            return None  # The check of the kernels meets the same obstacle, and reports it.

    def _by_kernels(self, outcome: Outcome, got: Tensors, sensitivity: Sensitivity | None) -> Outcome:
        """Takes the third step: returns the outcome as the check of the kernels decides it."""
        case, shipped = outcome.case, {name: got[name] for name in self.limits}
        try:
            findings = self.inspector.check(case, shipped)
        except ProbeMismatch as error:
            return outcome.failing(str(error))
        except CANNOT_CHECK as error:
            return replace(outcome, reason=f"{outcome.reason or ''} Its kernels could not be checked: {error}".strip())
        outcome = replace(outcome, findings=findings)
        if findings.divergence:
            return outcome.failing(str(findings.divergence))
        if outcome.status == "failed" and self._is_strict(case):
            advice = "Widen the spec's `verify`, or leave it out."
            return outcome.failing(f"Every kernel is right, so the model amplifies rounding. {advice}")
        if _is_far(shipped, sensitivity) and _is_far(shipped, self._sensitivity(case, _MANY_RUNS)):
            return outcome.failing("No one kernel is at fault, but rounding does not move the outputs that far.")
        # An output counts as compared only as far as the check could judge it.
        outputs = {y: replace(x, fault=None, finite=findings.judged.get(y, 0)) for y, x in outcome.outputs.items()}
        return replace(outcome, status="passed", reason=None, outputs=outputs, judged_by="kernels")


def reveals_faults(want: Tensors) -> bool:
    """Whether some output holds floats that vary. A class's number, a saturated map or a byte can be right by luck."""

    def differ(values: Array) -> bool:
        if values.size <= 1:
            return largest_finite(values) > 0
        return bool(np.fmin.reduce(values, None) < np.fmax.reduce(values, None))

    return any(differ(values) for values in want.values() if holds_floats(values) and values.itemsize > 1)


def _compared(case: Case, got: Tensors, answers: Answers, step: Step) -> Outcome:
    outputs = {name: match(got[name], expected) for name, expected in answers.items()}
    faults = [f"Output {name!r} {comparison.fault}." for name, comparison in outputs.items() if comparison.fault]
    return Outcome(case, "failed" if faults else "passed", " ".join(faults[:3]) or None, outputs, step)


def _is_far(got: Tensors, sensitivity: Sensitivity | None) -> bool:
    return sensitivity is not None and any(sensitivity.is_far(name, values) for name, values in got.items())


def _admitting(got: Tensors, answers: Answers) -> Answers:
    """Widens the answers to admit `got`, since the self-test must pass on a library whose kernels are right."""
    reaches = {name: 2 * farthest(got[name], each.values) for name, each in answers.items()}
    return _without_vacuous(
        {name: replace(each, slack=max(float(each.slack), reaches[name])) for name, each in answers.items()}
    )


def _without_vacuous(answers: Answers) -> Answers:
    """Drops the answers whose slack is so wide that an output of zeros would pass."""
    return {y: x for y, x in answers.items() if not x.slack or float(x.slack) < max(largest_finite(x.values), 1e-37)}
