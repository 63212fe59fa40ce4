"""Proves a bundle against the original model, and leaves the evidence in it.

    cases  >  the oracle's answers  >  the library's results  >  judge  >  verification.json, selftest

Answers and results wait on disk, and only one of the oracle and the library is loaded at a time.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from compiler.driver import Compiled
from compiler.errors import InvalidSamples, VerificationFailed
from compiler.frontend.files import for_oracles
from compiler.frontend.ports.decoder import make_generator
from compiler.ir.sizes import is_open
from compiler.ir.types import Signature
from compiler.limits import TRIAL_BYTES
from compiler.link.levels import levels_of
from compiler.spec import Spec
from compiler.spec.request import DEFAULT_TOLERANCE
from compiler.verify.cases.branches import explore, reached
from compiler.verify.cases.case import Case, Inputs, Seeder, input_bytes, sizes_of, typical_of
from compiler.verify.cases.columns import find_columns, reads_columns
from compiler.verify.cases.cost import cost_of_sizes
from compiler.verify.cases.paths import sizes_for_paths
from compiler.verify.cases.sizes import Sizes
from compiler.verify.cases.steps import in_session, step_cases
from compiler.verify.compare import Limits
from compiler.verify.inspection import Inspector
from compiler.verify.judge import Judge, Outcome, reveals_faults
from compiler.verify.kernels import KERNEL_LIMITS
from compiler.verify.model_analysis import Arm, ModelFacts, Precision, facts_of
from compiler.verify.oracle.answers import NoOracle, OracleRun, Refusal, consult
from compiler.verify.oracle.nodewise import Nodewise, Run
from compiler.verify.report import Attempt, Report, has_values, worst_of
from compiler.verify.running.forked import Crashed, in_fork
from compiler.verify.running.subject import Subject, devices_of, subject_of
from compiler.verify.selftest import Recording, Trial
from compiler.verify.spool import Spool

DEFAULT_LIMITS = Limits(**DEFAULT_TOLERANCE)
_MODEST_RUN_BYTES = 32 << 20

# If a spec states only one of its two limits, the other comes from here, by the precision of the output.
COARSE_LIMITS: Mapping[Precision, float] = {"tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2, "quantised": 5e-2}


def verify_library(out: Path, compiled: Compiled, inputs: Inputs) -> dict[str, Any]:
    """Verifies a bundle that has just been compiled, and whose kernels can therefore be checked one by one."""
    module, spec = compiled.module, compiled.driver.spec
    facts = facts_of(module, [program for own in compiled.programs.values() for program in own])
    change = partial(make_generator, spec=spec) if spec.generate and spec.verify else None
    with for_oracles(compiled.driver.model, module.data_files if spec.verify else (), change) as model:
        return verify_bundle(out, model, module.signature, spec, inputs, facts, compiled)


def verify_bundle(
    out: Path,
    model: Path,
    signature: Signature,
    spec: Spec,
    inputs: Inputs,
    facts: ModelFacts,
    compiled: Compiled | None = None,
) -> dict[str, Any]:
    """Writes verification.json and the self-test, also under `verify: false`, and returns the former.

    On a mismatch it writes both files all the same, and raises `VerificationFailed`, with the `case` that failed and
    the `node` where it went wrong.
    """
    with TemporaryDirectory(prefix="kiln-") as scratch:
        found = _Verification(out, model, signature, spec, facts, compiled, Path(scratch)).run(inputs)
    (out / "verification.json").write_text(json.dumps(found, indent=2) + "\n", encoding="utf-8")
    if found["status"] == "failed":
        case = next(case["name"] for case in found["cases"] if case["status"] == "failed")
        raise VerificationFailed(found["reason"], case=case, node=found["node"])
    return found


@dataclass
class _Verification:
    out: Path
    model: Path
    signature: Signature
    spec: Spec
    facts: ModelFacts
    compiled: Compiled | None
    scratch: Path

    def __post_init__(self) -> None:
        self.outputs = list(dict.fromkeys(port.name for port in self.signature.outputs))
        self.compared = [name for name in self.outputs if name not in self.facts.random_tensors]
        self.stated = self.spec.stated_tolerance
        self.recording = Recording(self.signature, self.spec)

    def run(self, inputs: Inputs) -> dict[str, Any]:
        is_seeded, levels = isinstance(inputs, Mapping), levels_of(self.spec.host)
        if doubt := self._why_skipped():
            subjects = [Subject(level, None, level.target) for level in levels]
        else:
            subjects = [subject_of(self.out, level, self.spec, self.compiled, self.scratch) for level in levels]
        cases = self._seeded(inputs, subjects[-1], is_thorough=not doubt) if isinstance(inputs, Mapping) else inputs
        oracle_run = None
        if not doubt:
            oracle_run, doubt = self._ask_oracle(cases, is_seeded)

        if oracle_run:
            attempts = [self._attempt(subject, cases, oracle_run, is_seeded) for subject in subjects]
        else:
            attempts = [Attempt(subject, [Outcome(case, "not_run") for case in cases], doubt) for subject in subjects]
            for case in cases:
                self.recording.add(Trial(case, {}))
        files = self.recording.write(self.out)
        seen = self._reached([each.case for each in worst_of(attempts).passed])
        tolerance = self._limits(self.facts.precision)
        report = Report(attempts, self.signature, self.facts, oracle_run, tolerance, seen, is_seeded)
        return report.fields(devices_of(self.out)) | {"files": files}

    def _why_skipped(self) -> str | None:
        if self.spec.verify is False:
            return "The spec turns verification off."
        if not self.compared:
            return "Every output depends on a random operator in a subgraph or a function, so none can be compared."
        return None

    def _limits(self, precision: Precision) -> Limits:
        unstated = COARSE_LIMITS.get(precision) if self.stated else None
        return replace(Limits(unstated, unstated) if unstated else DEFAULT_LIMITS, **self.stated)

    # Cases

    def _seeded(self, sizes: Mapping[str, Sizes], subject: Subject, *, is_thorough: bool) -> list[Case]:
        """Returns the seeded cases. If `is_thorough`, it adds cases for branches, other values and kernels' paths."""
        most_bytes = self._modest_memory(sizes, subject)

        def fits(case: Case) -> bool:
            """The library is asked first, since the oracle knows no bounds and might take any amount of memory."""
            if most_bytes and not subject.runs_within(case.feeds, most_bytes):
                return False
            if not (self.spec.bounds and subject.folder):
                return True
            (result,) = subject.results([case.feeds], self.signature, afresh=True)
            return not (isinstance(result, Refusal) and "see `bounds`" in result.reason)

        seeder = Seeder(self.signature, self.facts, fits)
        if is_thorough and sizes and self.compiled and any(reads_columns(x.op) for x in self.compiled.module.nodes):
            feeds = seeder.case("any", next(iter(sizes.values())), 0).feeds
            with suppress(Crashed):  # The oracle then crashes on the cases too, and the report says so.
                seeder = replace(seeder, columns=in_fork(lambda: find_columns(Nodewise(self.model, self.facts), feeds)))
        cases = seeder.at_sizes(sizes)
        if not (cases and is_thorough):
            return cases
        typical, odd = typical_of(cases)[-1], [case for case in cases if case.name.endswith("odd")]
        if self.facts.switches:
            try:
                found = in_fork(lambda: explore(Nodewise(self.model, self.facts), seeder, cases, self.outputs))
            except Crashed:
                found = []  # The report then says that the branches are not known to have been reached.
            cases += filter(fits, found)
            # The typical case itself may take a branch that the model refuses at these sizes.
            typical = next((case for case in cases[::-1] if case.dims == typical.dims), typical)
        cases += seeder.variations(typical, odd[-1] if odd else None)
        cases += step_cases(seeder, typical, subject) if self.signature.state and subject.folder else ()
        return [*cases, *filter(fits, self._path_cases(seeder, cases))]

    def _modest_memory(self, sizes: Mapping[str, Sizes], subject: Subject) -> int | None:
        """Returns the working memory that a case may take, where data decides open sizes and no estimate holds."""
        if not (self.signature.is_open and any(map(is_open, self.signature.data_dims)) and subject.folder and sizes):
            return None
        least = min(sizes.values(), key=lambda each: input_bytes(self.signature, each))
        feeds, needed = Seeder(self.signature, self.facts).case("least", least, 0).feeds, _MODEST_RUN_BYTES // 2
        while needed < TRIAL_BYTES.most and not subject.runs_within(feeds, needed):
            needed *= 2
        return 2 * needed

    def _path_cases(self, seeder: Seeder, cases: Sequence[Case]) -> Iterator[Case]:
        """Yields cases for the paths through the kernels that the sizes of `cases` do not take."""
        if self.compiled:
            programs = [program for own in self.compiled.programs.values() for program in own]
            seeded = {case.name: sizes_of(case, self.signature) for case in cases}
            cost = cost_of_sizes(self.compiled.module)
            found = sizes_for_paths(programs, self.signature, self.facts.conditions, seeded, cost)
            for seed, (name, sizes) in enumerate(found.items(), len(cases)):
                yield seeder.case(name, sizes, seed)

    def _reached(self, cases: Sequence[Case]) -> set[Arm] | None:
        """Returns the branches that the cases take, or None if the oracle cannot tell."""

        def arms() -> list[set[Arm] | None]:
            oracle = Nodewise(self.model, self.facts)
            return [reached(oracle, case, self.outputs) for case in cases]

        try:
            found = [each for each in in_fork(arms) if each is not None] if self.facts.switches and cases else []
        except Crashed:
            return None
        return set[Arm]().union(*found) if found else None

    # The oracle

    def _ask_oracle(self, cases: Sequence[Case], is_seeded: bool) -> tuple[OracleRun | None, str | None]:
        """Returns the oracle's answers, or else the reason why there are none."""
        if not cases:
            return None, "No size that was tried gives every input a valid shape. Supply samples."

        def by_nodes() -> Any:
            oracle = Nodewise(self.model, self.facts)
            return lambda names, feeds: list(oracle.outputs(feeds, names, Run(is_precise=False)).values())

        feeds = [{**self.facts.constants, **case.feeds} for case in cases]
        opener = by_nodes if self.facts.needs_oracle_by_nodes else None
        labels = {port.name: port.labels for port in self.signature.outputs}
        try:
            oracle_run = consult(self.model, feeds, self.compared, Spool(self.scratch), opener, labels)
        except NoOracle as error:
            return None, str(error)
        for case, answer in zip(cases, oracle_run.answers) if oracle_run.is_authoritative and not is_seeded else ():
            if isinstance(answer, Refusal):
                detail = f"The original model cannot run on {case.name}. Correct or remove it. {answer.reason}"
                raise InvalidSamples(detail)
        return oracle_run, None

    # The library

    def _attempt(self, subject: Subject, cases: Sequence[Case], oracle_run: OracleRun, is_seeded: bool) -> Attempt:
        limits = {name: self._limits(self.facts.precisions.get(name, "float32")) for name in self.compared}
        reveal = any(reveals_faults(answer) for answer in oracle_run.answers if not isinstance(answer, Refusal))
        # A spec that lets the outputs be less accurate lets the kernels be so too.
        loosest = max([KERNEL_LIMITS, *(limits.values() if self.stated else ())], key=lambda each: each.atol)
        inspector = Inspector(self.model, self.facts, loosest, subject, self.compiled, self.scratch)
        judge = Judge(limits, bool(self.stated), reveal, inspector)
        outcomes = list(self._outcomes(judge, cases, oracle_run))
        return Attempt(subject, outcomes, self._doubt(outcomes, oracle_run, is_seeded, bool(subject.folder)))

    def _outcomes(self, judge: Judge, cases: Sequence[Case], oracle_run: OracleRun) -> Iterator[Outcome]:
        """Judges each case and records it for the self-test. The cases after the first failure are not run."""
        subject = judge.inspector.subject
        taken = [n for n, answer in enumerate(oracle_run.answers) if not isinstance(answer, Refusal)]
        runs = subject.results([cases[n].feeds for n in taken], self.signature, afresh=bool(self.facts.draws))
        results = Spool(self.scratch, runs if subject.folder else ())
        steps = [case for case in cases if case.is_step and not self.facts.draws]
        kept = in_session(subject, self.signature, steps) if steps and subject.folder else {}
        has_failed = False
        for position, (case, want) in enumerate(zip(cases, oracle_run.answers)):
            if isinstance(want, Refusal):
                yield Outcome(case, "oracle_refused", want.reason)
                continue
            is_recorded = self.recording.has_room_for(case, want)
            if has_failed or not subject.folder:
                if is_recorded and not has_failed:
                    self.recording.add(Trial(case, judge.answers_elsewhere(case, want)))
                yield Outcome(case, "not_run")
                continue
            got, own = results[taken.index(position)], kept.get(case.name, {})
            if not isinstance(got, Refusal):  # A step's outputs are judged as its session gave them.
                got = own if isinstance(own, Refusal) else {**got, **own}
            outcome, answers = judge(case, got, want, is_recorded=is_recorded)
            has_failed = outcome.status == "failed"
            self.recording.add(Trial(case, answers), is_failure=has_failed)
            yield outcome

    def _doubt(self, outcomes: Sequence[Outcome], oracle_run: OracleRun, is_seeded: bool, has_run: bool) -> str | None:
        """Returns the reason why the outcomes prove nothing, if there is one."""
        refused = [each for each in outcomes if each.status == "oracle_refused"]
        if len(refused) == len(outcomes):
            return f"{oracle_run.oracle} refuses every input that was tried. Supply samples. {refused[0].reason}"
        typical = [case.dims for case in typical_of([each.case for each in outcomes])]
        if is_seeded and all(each.status == "oracle_refused" for each in outcomes if each.case.dims in typical):
            return f"{oracle_run.oracle} refuses the typical case. Supply samples. {outcomes[0].reason}"
        can_hold = [port.name for port in self.signature.outputs if port.type.max_bytes]
        of_data = [name for name in can_hold if name not in self.facts.size_outputs] or can_hold
        if has_run and of_data and not any(has_values(name, outcomes) for name in of_data):
            why = "Every output of the model's data is empty, not finite, random, or decided by rounding"
            return f"{why}, so no value was compared. Supply other samples."
        return None
