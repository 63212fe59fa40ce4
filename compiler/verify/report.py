"""Builds verification.json, with the sentences that say what was checked."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from compiler.errors import counted
from compiler.ir.types import Signature
from compiler.verify.cases.branches import unreached
from compiler.verify.compare import Limits
from compiler.verify.judge import Outcome
from compiler.verify.model_analysis import BRANCHES, Arm, ModelFacts, Switch
from compiler.verify.oracle.answers import OracleRun
from compiler.verify.running.subject import Subject

FORMAT = 1

_DEPLOYED = "Run `selftest` where the bundle is deployed."
_MOST_NAMED = 3


@dataclass(frozen=True)
class Attempt:
    """The outcomes of one level's cases. `doubt` says why they prove nothing, although none of them failed."""

    subject: Subject
    outcomes: Sequence[Outcome]
    doubt: str | None = None

    @property
    def failure(self) -> Outcome | None:
        return next((outcome for outcome in self.outcomes if outcome.status == "failed"), None)

    @property
    def passed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "passed"]

    @property
    def is_stand_in(self) -> bool:
        return bool(self.subject.obstacle and self.subject.folder)

    @property
    def status(self) -> str:
        return "failed" if self.failure else "not_run" if self.subject.obstacle or self.doubt else "passed"


def worst_of(attempts: Sequence[Attempt]) -> Attempt:
    order = "failed", "not_run", "passed"
    return min(attempts, key=lambda each: (order.index(each.status), not each.subject.emulator))


@dataclass(frozen=True)
class Report:
    """`seen` are the branches that the worst level's passing cases took, or None if the oracle could not tell."""

    attempts: Sequence[Attempt]
    signature: Signature
    facts: ModelFacts
    oracle_run: OracleRun | None
    tolerance: Limits
    seen: set[Arm] | None
    is_seeded: bool

    def fields(self, devices: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Returns the report, in which a bundle has the result of its worst level. `devices` are the manifest's."""
        attempts, oracle, worst = self.attempts, self.oracle_run, worst_of(self.attempts)
        verdict = _verdict(worst, self.is_seeded)
        if verdict["reason"] and len(attempts) > 1 and oracle:
            verdict["reason"] = f"Level {worst.subject.level.name}: {verdict['reason']}"
        shipped = [x for each in attempts if each.failure or not each.subject.obstacle for x in each.outcomes]
        branches = _branches(self.facts.switches, self.seen)
        found = {
            "format": FORMAT,
            **verdict,
            "summary": [] if worst.failure else _summary(worst, self.facts, branches, self._outputs(worst.outcomes)),
            "node": _node(worst.failure),
            "oracle": oracle and {"name": oracle.oracle, "version": oracle.version, "note": oracle.note},
            "inputs": "seeded" if self.is_seeded else "samples",
            "precision": self.facts.precision,
            "tolerance": asdict(self.tolerance),
            "outputs": self._outputs(shipped),
            "cases": [_case(each, has_run=not worst.subject.obstacle) for each in worst.outcomes],
            "branches": branches,
        }
        if len(attempts) > 1:
            found["levels"] = [{"name": x.subject.level.name, **_verdict(x, self.is_seeded)} for x in attempts]
        if devices:
            found["devices"] = [_device(each["name"], each["kind"], worst.subject) for each in devices]
        return found

    def _outputs(self, outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
        return [_output(port.name, outcomes, self.facts) for port in self.signature.outputs]


def _device(name: str, kind: str, subject: Subject) -> dict[str, Any]:
    return {"name": name, "kind": kind, "ran_on": subject.hardware.get(name), "type": subject.hardware_types.get(name)}


def _node(failure: Outcome | None) -> dict[str, Any] | None:
    if not (failure and (found := failure.findings.divergence)):
        return None
    return {"index": found.node.index, "name": found.node.name, "op": found.node.op, "tensor": found.tensor}


def _verdict(attempt: Attempt, is_seeded: bool) -> dict[str, Any]:
    subject, has_run = attempt.subject, attempt.status != "not_run" and not attempt.subject.obstacle
    stand_in = {"status": "failed" if attempt.failure else "not_run" if attempt.doubt else "passed"}
    return {
        "status": attempt.status,
        "how": ("emulated" if subject.emulator else "native") if has_run else None,
        "emulator": subject.emulator if has_run else None,
        "reason": _reason(attempt, is_seeded),
        "stand_in": {**stand_in, "arch": subject.target.attrs.arch} if attempt.is_stand_in else None,
    }


def _reason(attempt: Attempt, is_seeded: bool) -> str | None:
    obstacle, failure = attempt.subject.obstacle, attempt.failure
    if failure:
        sizes = ", ".join(f"{name} = {size}" for name, size in failure.case.dims.items())
        where = f" in a build of the same C for {_stand_in_machine(attempt.subject)}" if obstacle else ""
        heading = f"Case {failure.case.name!r}{f' ({sizes})' if sizes else ''} failed{where}."
        return f"{heading} {failure.reason} {_advice(failure, is_seeded)}".strip()
    unrun = ["It has not run on a Mac."] if attempt.subject.level.target.system == "macos" else []
    if obstacle and attempt.is_stand_in and not attempt.doubt:
        instead = f"The same generated C passed when it was built for {_stand_in_machine(attempt.subject)}."
        return " ".join([obstacle, *(unrun or ["The shipped binary was never run."]), instead, _DEPLOYED])
    return " ".join(filter(None, [obstacle, attempt.doubt, *unrun, _DEPLOYED if obstacle else None])) or None


def _stand_in_machine(subject: Subject) -> str:
    if subject.emulator:
        return f"Linux on {subject.target.attrs.arch}, under {subject.emulator}"
    return "the compiling machine"


def _advice(failure: Outcome, is_seeded: bool) -> str:
    advice = ["If the model is not meant for such inputs, give it real ones with `--samples`."] if is_seeded else []
    if failure.findings.divergence:
        advice.append("To get round a faulty kernel, try another `target`, or pin its node to another backend.")
    return " ".join(advice)


def _summary(
    attempt: Attempt, facts: ModelFacts, branches: Sequence[Mapping[str, Any]], outputs: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Returns sentences that say what was really checked."""
    passed = attempt.passed
    if not passed:
        return []
    where = " on the stand-in" if attempt.is_stand_in else ""
    lines = [f"{len(passed)} of {counted(len(attempt.outcomes), 'case')} passed{where}."]
    if dims := {name: [each.case.dims[name] for each in passed] for name in passed[0].case.dims}:
        spans = (f"{name} {_span(min(own), max(own))}" for name, own in dims.items())
        lines.append(f"{'They have' if passed[1:] else 'It has'} {', '.join(spans)}.")
    if refused := [each.case.name for each in attempt.outcomes if each.status == "oracle_refused"]:
        lines.append(f"The original model does not take these: {_listed(refused)}.")
    if measured := [each for each in passed if each.judged_by == "sensitivity"]:
        lines.append(f"{len(measured)} needed a more precise oracle, or the model's own sensitivity to rounding.")
    if by_kernels := [each for each in passed if each.judged_by == "kernels"]:
        checked = counted(max(len(each.findings.judged) for each in by_kernels), "stored tensor")
        verdict = f"could not be judged by the outputs, and passed kernel by kernel, on {checked}"
        lines.append(f"{len(by_kernels)} {verdict}.")
        if worst := max((share for each in by_kernels for share in each.sensitivities.values()), default=0):
            lines.append(f"In those, rounding alone moves an output by up to {worst:.2g} of its largest value.")
        if vague := max(each.findings.vague for each in by_kernels):
            why = "most values are too sensitive, or left open by ONNX, to be judged"
            lines.append(f"In up to {vague} of the tensors, {why}.")
    if steps := sum(each.case.is_step for each in passed):
        lines.append(f"{steps} of them are the first steps of a sequence, whose state was compared after each.")
    if facts.draws:
        lines.append(f"The oracle was given the library's own numbers for {counted(len(facts.draws), 'random node')}.")
    if left_out := [each["name"] for each in outputs if each["status"] == "not_compared"]:
        lines.append(f"These outputs were not compared: {_listed(left_out)}.")
    for state, text in (False, "No case reached"), (None, "It is not known whether a case reached"):
        if named := [f"the {each['branch']} of {each['node']}" for each in branches if each["reached"] is state]:
            lines.append(f"{text} {_listed(named)}.")
    if branches and all(each["reached"] for each in branches):
        lines.append("Both branches of every If were run.")
    caveat = "so no GPU or accelerator ran the nodes that count as offloaded to it"
    cpus = [name for name, kind in attempt.subject.hardware_types.items() if kind == "cpu"]
    return lines + [f"The device {name} was a CPU, {caveat}." for name in cpus]


def _branches(switches: Sequence[Switch], seen: set[Arm] | None) -> list[dict[str, Any]]:
    """Says of each branch whether a case reached it. The Ifs within a function are reported together, as its call."""
    missing = {(arm.place, arm.branch) for arm in unreached(switches, seen or set())}
    met = {arm.place for arm in seen or ()}
    rows = []
    for node, branch in product(dict.fromkeys(each.node for each in switches), BRANCHES):
        place = node.path, node.index
        reached = None if seen is None else place in met and (place, branch) not in missing
        rows.append({"node": str(node), "index": node.index, "path": node.path, "branch": branch, "reached": reached})
    return rows


def _case(outcome: Outcome, *, has_run: bool) -> dict[str, Any]:
    """Returns a case's entry. A case that passed only on a stand-in is reported as not run."""
    status = outcome.status if has_run or outcome.status != "passed" else "not_run"
    facts = {"status": status, "reason": outcome.reason, "judged_by": outcome.judged_by if status == "passed" else None}
    return {"name": outcome.case.name, "dims": outcome.case.dims, **facts}


def _output(name: str, outcomes: Sequence[Outcome], facts: ModelFacts) -> dict[str, Any]:
    """Returns an output's entry, with its worst errors over all the cases."""
    head = {"name": name, "precision": facts.precisions.get(name, "float32")}
    found = [outcome.outputs[name] for outcome in outcomes if name in outcome.outputs]
    fault = next((comparison.fault for comparison in found if comparison.fault), None)
    if not (fault or has_values(name, outcomes)):
        reason = "No case gave it a finite value that could be judged." if found else None
        if not found and name in facts.random_tensors:
            reason = "It depends on a random operator in a subgraph or a function."
        return {**head, "status": "not_compared", "reason": reason}
    return {
        **head,
        "status": "failed" if fault else "passed",
        "reason": fault and f"It {fault}.",
        "max_abs_error": max(comparison.error for comparison in found),
        "max_scaled_error": max((each.error / each.peak for each in found if each.peak), default=0.0),
        "sensitivity": max((each.sensitivities[name] for each in outcomes if name in each.sensitivities), default=None),
    }


def has_values(name: str, outcomes: Sequence[Outcome]) -> bool:
    return any(name in each.outputs and each.outputs[name].finite for each in outcomes)


def _span(least: int, most: int) -> str:
    return f"of {least}" if least == most else f"from {least} to {most}"


def _listed(names: Sequence[str]) -> str:
    return "; ".join(names[:_MOST_NAMED]) + (f"; and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")
