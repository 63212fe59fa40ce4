"""Decides whether a library is right on one case. Each step is taken only if the one before it could not say yes.

1. **Outputs.** They are within the tolerance of onnxruntime's.
2. **Sensitivity.** They are as near to a more precise run as that is to runs with disturbed rounding, and those stay
   so near that a fault would show.
3. **Kernels.** Every tensor that the library stores follows from those before it. A failure here names its node.

A tolerance that the spec states is a bar for the outputs, and no sensitivity excuses missing it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from compiler.errors import KilnError
from compiler.ir.dtypes import Array, DType
from compiler.ir.graph import Module
from compiler.ir.steps import Program
from compiler.ir.types import Port
from compiler.verify.cases import Case
from compiler.verify.compare import Comparison, Expected, Limits, compare, distance, largest_finite, match, scale_of
from compiler.verify.emulation import CannotRun
from compiler.verify.facts import ModelFacts
from compiler.verify.forked import Crashed, in_fork
from compiler.verify.kernels import KERNEL_LIMITS, Divergence, Findings, KernelCheck
from compiler.verify.nodewise import Nodewise, Run
from compiler.verify.noise import MARGIN, Noise
from compiler.verify.oracle import Refusal, Refused, Tensors
from compiler.verify.probe import Probe
from compiler.verify.subject import Compiled, Subject

T = TypeVar("T")

_SHARP = 2.0**-8  # A sensitivity below this share of an output's scale hides no fault that matters.
_CANNOT_CHECK = (CannotRun, Crashed, KilnError, Refused, RuntimeError)


class _Unlike(Exception):
    """The shipped library and its probe disagree. They have the same kernels, so the fault lies between those."""


@dataclass(frozen=True)
class Outcome:
    """What became of one case. `outputs` compares it with the answers that came nearest.

    `sensitivities` say how far rounding alone moves each output, as a share of its largest value."""

    case: Case
    status: Literal["passed", "failed", "oracle_refused", "not_run"]
    reason: str | None = None
    outputs: Mapping[str, Comparison] = field(default_factory=dict)
    judged_by: Literal["outputs", "sensitivity", "kernels"] | None = None
    sensitivities: Mapping[str, float] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)


Answers = Mapping[str, Expected]
"""What the self-test expects. An output of which nothing can be expected is left out."""


@dataclass(frozen=True)
class Sensitivity:
    """A precise run's outputs, and how far disturbed runs moved each. A change of shape counts as infinitely far."""

    centre: Tensors
    spreads: Mapping[str, float]

    @property
    def shares(self) -> dict[str, float]:
        """The spreads, as shares of each output's largest value, up to 1."""
        return {y: min(x / (largest_finite(self.centre[y]) or x), 1.0) if x else 0.0 for y, x in self.spreads.items()}

    def is_sharp(self, name: str) -> bool:
        values = self.centre[name]
        room = max(_SHARP, 4 * float(np.finfo(values.dtype).eps)) * scale_of(values) if values.dtype.kind == "f" else 0
        return MARGIN * self.spreads[name] <= room


@dataclass
class Judge:
    """`limits` are by output. With `is_strict`, they are the spec's own.

    Outputs are `telling` if a fault would show in them. Otherwise the kernels are checked even where they match."""

    model: Path
    facts: ModelFacts
    limits: Mapping[str, Limits]
    is_strict: bool
    is_telling: bool
    subject: Subject
    compiled: Compiled | None
    scratch: Path
    _is_too_sensitive: bool = False
    _probed: tuple[Probe, Subject] | None = None

    def __call__(
        self, case: Case, got: Tensors | Refusal, want: Tensors, *, is_recorded: bool
    ) -> tuple[Outcome, Answers]:
        """A case that `is_recorded` needs answers for the self-test, which may run on other hardware than is here."""
        answers = self._within(want)
        if isinstance(got, Refusal):
            return Outcome(case, "failed", got.reason), answers
        outcome = _compared(case, got, answers, "outputs")
        if outcome.status == "passed" and self.is_telling:
            is_elsewhere = is_recorded and (self.subject.obstacle or self.subject.hardware)
            return outcome, self.answers_elsewhere(case, want) if is_elsewhere else answers

        is_strict = self.is_strict and not case.is_stress
        is_worth_measuring = is_recorded or is_strict or not self._is_too_sensitive
        if outcome.status == "failed" and is_worth_measuring and (sensitivity := self._sensitivity(case)):
            spreads = {y: 0.0 if is_strict else MARGIN * spread for y, spread in sensitivity.spreads.items()}
            wider = self._within(sensitivity.centre, spreads)
            answers = {y: wider[y] if outcome.outputs[y].fault else answers[y] for y in want}
            is_sharp = is_strict or all(sensitivity.is_sharp(y) for y in want if outcome.outputs[y].fault)
            outcome = replace(_compared(case, got, answers, "sensitivity"), sensitivities=sensitivity.shares)
            if outcome.status == "passed" and is_sharp and self.is_telling:
                return outcome, answers
            answers = answers if is_strict else wider
            self._is_too_sensitive |= not (is_sharp or case.is_stress)
        return self._by_kernels(outcome, got, answers, is_strict)

    def answers_elsewhere(self, case: Case, want: Tensors) -> Answers:
        """What any right implementation gives, for a library that will run on hardware which is not here."""
        if (self.is_strict and not case.is_stress) or not (sensitivity := self._sensitivity(case)):
            return self._within(want)
        return _useful(self._within(sensitivity.centre, {y: MARGIN * x for y, x in sensitivity.spreads.items()}))

    def _within(self, want: Tensors, spreads: Mapping[str, float] = {}) -> Answers:
        return {y: Expected.within(values, self.limits[y], spreads.get(y, 0.0)) for y, values in want.items()}

    def _ask(self, work: Callable[[Nodewise], T]) -> T:
        return in_fork(lambda: work(Nodewise(self.model, self.facts)))

    def _sensitivity(self, case: Case) -> Sensitivity | None:
        try:
            return self._ask(partial(_measured, feeds=case.feeds, names=list(self.limits), facts=self.facts))
        except (Crashed, Refused):
            return None  # The check of the kernels meets the same obstacle, and reports it.

    # Kernel by kernel

    def _by_kernels(self, outcome: Outcome, got: Tensors, answers: Answers, is_strict: bool) -> tuple[Outcome, Answers]:
        case, is_near = outcome.case, outcome.status == "passed"
        try:
            findings = self._check(case, got, self._probe())
        except _Unlike as error:
            return replace(outcome, status="failed", reason=f"{outcome.reason or ''} {error}".strip()), answers
        except _CANNOT_CHECK as error:
            reason = f"{outcome.reason or ''} Its kernels could not be checked one by one: {error}".strip()
            return replace(outcome, reason=reason), answers
        outcome = replace(outcome, findings=findings)
        if findings.divergence:
            found, hint = self._opened(case, findings.divergence)
            blame = f"The first node that diverges is {found.node}: {found.tensor!r} {found.fault.rstrip('.')}.{hint}"
            reason = f"{outcome.reason or ''} {blame}".strip()
            failed = replace(outcome, status="failed", reason=reason, findings=replace(findings, divergence=found))
            return failed, answers
        if is_strict and not is_near:
            advice = (
                "Every kernel is right, so the model amplifies rounding. Widen the spec's `verify`, or leave it out."
            )
            return replace(outcome, reason=f"{outcome.reason} {advice}"), answers
        # The self-test must pass on this library, which has just been shown to be right.
        reach = {y: 2 * _farthest(got[y], each.values) for y, each in answers.items()}
        answers = {y: replace(each, slack=max(float(each.slack), reach[y])) for y, each in answers.items()}
        outputs = {y: replace(x, fault=None, finite=int(np.isfinite(got[y]).sum())) for y, x in outcome.outputs.items()}
        return replace(outcome, status="passed", reason=None, outputs=outputs, judged_by="kernels"), _useful(answers)

    def _probe(self) -> tuple[Probe, Subject] | None:
        """It is built when it is first needed. A library that was not compiled here has only its outputs to show."""
        if self.compiled and not self._probed:
            self._probed = self._built(self.compiled.module, self.compiled.programs[self.subject.level])
        return self._probed

    def _built(self, module: Module, programs: Sequence[Program]) -> tuple[Probe, Subject]:
        assert self.compiled
        probe = Probe(module, programs)
        return probe, self.subject.rebuilt(self.compiled, probe.module, probe.programs, self.scratch)

    def _check(self, case: Case, got: Tensors, probed: tuple[Probe, Subject] | None) -> Findings:
        """`got` are the shipped library's outputs. They stand in for the probe's, so the check ends at them."""
        loosest = max(self.limits.values(), key=lambda each: each.rtol + each.atol)
        limits = loosest if self.is_strict and loosest.atol > KERNEL_LIMITS.atol else KERNEL_LIMITS

        def check(oracle: Nodewise) -> Findings:
            taps = [tap for tap in probed[0].taps if oracle.position(tap.name) >= 0] if probed else []
            taps.sort(key=lambda tap: oracle.position(tap.name))
            stored: Iterator[Array] = iter(())
            if probed:
                again, stored = probed[0].observe(partial(_run, *probed), case, taps)
                _require_same(got, again, self.limits)
            tapped = {tap.name for tap in taps}
            names = sorted([*(tap.name for tap in taps), *(y for y in got if y not in tapped)], key=oracle.position)
            values = (next(stored) if name in tapped else got[name] for name in names)
            halves = (
                {y.name for y in self.compiled.module.main.producers if y.dtype == DType.FLOAT16}
                if self.compiled
                else set()
            )
            return KernelCheck(oracle, self.facts, limits)(case.feeds, names, values, halves)

        return self._ask(check)

    def _opened(self, case: Case, found: Divergence) -> tuple[Divergence, str]:
        """Looks inside the kernel, by a build in which its inner tensors are outputs, and so are not fused away."""
        if not self.compiled:
            return found, ""
        module, wanted = self.compiled.module, {*found.inner, found.tensor}
        values = tuple(y for y in module.main.producers if y.name in wanted)
        if len(values) < 2:
            return found, ""
        signature = replace(module.signature, outputs=tuple(Port(y.name, y.type) for y in values))
        variant = replace(module, signature=signature, main=replace(module.main, outputs=values))
        try:
            probed = self._built(variant, self.compiled.lower(variant, self.subject.level.target))
            inner = self._check(case, {}, probed).divergence
        except _CANNOT_CHECK as error:
            return found, f" The search within its kernel failed: {error}"
        return (inner, "") if inner else (found, " It is right when it is not fused with the nodes before it.")


def _compared(case: Case, got: Tensors, answers: Answers, by: Literal["outputs", "sensitivity"]) -> Outcome:
    outputs = {name: match(got[name], expected) for name, expected in answers.items()}
    faults = [f"Output {name!r} {comparison.fault}." for name, comparison in outputs.items() if comparison.fault]
    return Outcome(case, "failed" if faults else "passed", " ".join(faults[:3]) or None, outputs, by)


def is_telling(want: Tensors) -> bool:
    """Whether some output is of floats that differ. A class's number or a saturated map can be right by luck."""

    def differ(values: Array) -> bool:
        if values.size <= 1:
            return largest_finite(values) > 0
        return bool(np.fmin.reduce(values, None) < np.fmax.reduce(values, None))

    return any(differ(values) for values in want.values() if values.dtype.kind == "f")


def _measured(oracle: Nodewise, feeds: Tensors, names: Sequence[str], facts: ModelFacts) -> Sensitivity:
    centre, spreads = oracle.outputs(feeds, names, Run()), dict.fromkeys(names, 0.0)
    for number in range(2):
        try:
            moved = oracle.outputs(feeds, names, Run(noise=Noise(number, facts.roundings)))
        except Refused:
            return Sensitivity(centre, dict.fromkeys(names, np.inf))
        spreads = {y: max(spread, _farthest(moved[y], centre[y])) for y, spread in spreads.items()}
    return Sensitivity(centre, spreads)


def _farthest(a: Array, b: Array) -> float:
    """The largest distance that no relative tolerance covers. A mask's own rounding must not count."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return np.inf
    share = max(KERNEL_LIMITS.rtol, float(np.finfo(a.dtype).eps)) if a.dtype.kind == "f" else 0
    parts = zip(np.array_split(a.ravel(), a.size // (1 << 20) + 1), np.array_split(b.ravel(), a.size // (1 << 20) + 1))
    with np.errstate(invalid="ignore"):
        return max(float(np.max(d := distance(x, y), initial=0, where=~(d < share * np.abs(y)))) for x, y in parts)


def _useful(answers: Answers) -> Answers:
    """Without those whose slack would let zeros pass."""
    return {y: x for y, x in answers.items() if not x.slack or float(x.slack) < max(largest_finite(x.values), 1e-37)}


def _run(probe: Probe, subject: Subject, feeds: Tensors) -> Tensors:
    (result,) = subject.results([feeds], [port.name for port in probe.module.signature.outputs], afresh=True)
    if isinstance(result, Refusal):
        raise RuntimeError(result.reason)
    return result


def _require_same(shipped: Tensors, probed: Tensors, limits: Mapping[str, Limits]) -> None:
    for name, values in shipped.items():
        if fault := compare(values, probed[name], limits[name]).fault:
            raise _Unlike(f"Beside a second build of the same kernels, output {name!r} {fault}.")
