"""Builds a library's probe, runs the check of its kernels on it, and finds the node that is at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from compiler.driver import Compiled
from compiler.errors import KilnError
from compiler.ir.dtypes import Array, DType, convert
from compiler.ir.graph import Module
from compiler.ir.steps import Program
from compiler.ir.types import Port
from compiler.verify.cases.case import Case
from compiler.verify.compare import Limits, compare
from compiler.verify.kernels import Divergence, Findings, KernelCheck
from compiler.verify.model_analysis import ModelFacts
from compiler.verify.oracle.answers import Refusal, Refused, Tensors
from compiler.verify.oracle.nodewise import Nodewise
from compiler.verify.probe import Probe
from compiler.verify.running.emulation import CannotRun
from compiler.verify.running.forked import Crashed, in_fork
from compiler.verify.running.subject import Subject

CANNOT_CHECK = (CannotRun, Crashed, KilnError, Refused, RuntimeError)
"""The check raises one of these if the probe cannot be built or run, or the oracle cannot run a node alone."""

_Built = tuple[Probe, Subject]


class ProbeMismatch(Exception):
    """The shipped library and its probe disagree. They have the same kernels, so the fault is outside the kernels."""


@dataclass
class Inspector:
    """Checks a library kernel by kernel. Without `compiled` there is no probe, and only the outputs can be checked."""

    model: Path
    facts: ModelFacts
    limits: Limits
    subject: Subject
    compiled: Compiled | None
    scratch: Path

    def check(self, case: Case, shipped: Tensors) -> Findings:
        """Checks the kernels on one case. It judges the `shipped` library's outputs, and not those of the probe."""
        found = self._check(case, shipped, self._probe)
        return replace(found, divergence=self._narrowed(case, found.divergence)) if found.divergence else found

    @cached_property
    def _probe(self) -> _Built | None:
        if not self.compiled:
            return None
        return self._built(self.compiled.module, self.compiled.programs[self.subject.level])

    def _built(self, module: Module, programs: Sequence[Program]) -> _Built:
        assert self.compiled
        probe = Probe(module, programs)
        return probe, self.subject.rebuilt(self.compiled, probe.module, probe.programs, self.scratch)

    def _check(self, case: Case, shipped: Tensors, built: _Built | None) -> Findings:
        values = built[0].module.main.producers if built else ()
        halves = {value.name: value.dtype for value in values if value.dtype.is_half}

        def check() -> Findings:
            oracle = Nodewise(self.model, self.facts)
            taps = {tap.name: tap for tap in built[0].taps if oracle.position(tap.name) >= 0} if built else {}
            names = sorted(dict.fromkeys([*taps, *shipped]), key=oracle.position)
            stored: Iterator[Array] = iter(())
            if built:
                outputs, stored = built[0].observe(partial(_run, *built), case, [taps[x] for x in names if x in taps])
                for name, got in shipped.items():
                    if fault := compare(got, outputs[name], self.limits).fault:
                        raise ProbeMismatch(f"Beside a second build of the same kernels, output {name!r} {fault}.")
            seen = (self._value_to_judge(next(stored), shipped.get(x)) if x in taps else shipped[x] for x in names)
            narrowed = {x: tap.buffer.dtype for x, tap in taps.items() if tap.is_narrowed}
            return KernelCheck(oracle, self.limits)(case.feeds, names, seen, halves, narrowed)

        return in_fork(check)

    def _value_to_judge(self, stored: Array, output: Array | None) -> Array:
        """Returns the value to judge: the stored tensor, or the output if that should be a copy of it and is not."""
        if output is None or not compare(output, convert(stored, DType(output.dtype.name)), self.limits).fault:
            return stored
        return output

    def _narrowed(self, case: Case, found: Divergence) -> Divergence:
        """Finds the faulty node within a kernel, by a build that has its inner tensors as outputs, and so unfused."""
        wanted = {*found.inner, found.tensor}
        values = tuple(y for y in self.compiled.module.main.producers if y.name in wanted) if self.compiled else ()
        if not (self.compiled and values[1:]):
            return found
        module = self.compiled.module
        signature = replace(module.signature, outputs=tuple(Port(y.name, y.type) for y in values), state_count=0)
        variant = replace(module, signature=signature, main=replace(module.main, outputs=values, state=()))
        try:
            built = self._built(variant, self.compiled.lower(variant, self.subject.level.target))
            inner = self._check(case, {}, built).divergence
        except CANNOT_CHECK as error:
            return replace(found, note=f"The search within its kernel failed: {error}")
        return inner or replace(found, note="It is right when it is not fused with the nodes before it.")


def _run(probe: Probe, subject: Subject, feeds: Tensors) -> Tensors:
    (result,) = subject.results([feeds], probe.module.signature, afresh=True)
    if isinstance(result, Refusal):
        raise RuntimeError(result.reason)
    return result
