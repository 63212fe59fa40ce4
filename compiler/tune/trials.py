"""Builds the model with one set of choices, and times its kernels as they run in the whole model.

A kernel that is timed alone finds its operands in the cache, and so favours other configs than the real run does."""

import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from compiler.bundle.manifest import memory_bytes
from compiler.driver import Driver
from compiler.errors import InvalidSpec
from compiler.ir.graph import Module
from compiler.ir.origins import Origin
from compiler.ir.steps import Launch, launches
from compiler.lower.choices import Choice, Choices
from compiler.placement import report_placement
from compiler.runtime import Model
from compiler.spec import Spec
from compiler.target import Target, host_libc
from compiler.verify import gates
from compiler.verify.cases.case import Inputs, Seeder
from compiler.verify.compare import Limits, compare
from compiler.verify.model_analysis import facts_of
from compiler.verify.oracle.answers import Refusal, Tensors
from compiler.verify.running.emulation import why_not_native
from compiler.verify.running.in_child import ModelInChild
from compiler.verify.running.subject import load_for_trial, result_of
from compiler.verify.running.through_selftest import ModelServed
from compiler.verify.timing.workloads import typical_case
from compiler.verify.verdict import COARSE_LIMITS, DEFAULT_LIMITS

Profile = Mapping[str, float]
"""The seconds that each kernel takes in one run, by its name."""

_TURN_SECONDS = 0.01  # A small model is run until this much time has passed, so that a clock can resolve it.
_MOST_RUNS = 1000


def check_tunable(spec: Spec) -> None:
    if spec.tune and not spec.plan_only:
        require_hardware(spec)


def require_hardware(spec: Spec) -> Target:
    """Returns the best of the target's levels that this machine runs itself. An emulator's times would mislead."""
    obstacles = {level: why_not_native(level) for level in reversed(spec.host.levels)}
    if not (level := next((level for level, obstacle in obstacles.items() if not obstacle), None)):
        advice = "Tune on the target's own hardware, and give its tuning.json as `tuning` here."
        raise InvalidSpec(f"tune: this machine cannot time the library. {obstacles[spec.host.levels[0]]} {advice}")
    return level


@dataclass(frozen=True)
class Trial:
    """A loaded library, with the choices that it was built with and its results on the workload."""

    choices: Mapping[str, Choice]
    launches: list[Launch]
    library: Model | ModelInChild
    results: Tensors | Refusal
    limits: Mapping[str, Limits]

    def seconds_for(self, nodes: Collection[Origin], profile: Profile) -> float:
        """The time of the launches that do any of the nodes' work. Launches that share a kernel share its time."""
        each = Counter(x.kernel.name for x in self.launches)
        own = Counter(x.kernel.name for x in self.launches if any(node in nodes for node in x.origins))
        return sum(profile.get(name, 0) * count / each[name] for name, count in own.items())

    def fault_against(self, reference: "Trial") -> str | None:
        """Says how the results differ from those of the reference, if they do by more than verification allows."""
        assert not isinstance(reference.results, Refusal)
        if isinstance(self.results, Refusal):
            return self.results.reason
        for name, limits in self.limits.items():
            if fault := compare(self.results[name], reference.results[name], limits).fault:
                return f"Output {name!r} {fault}."
        return None


class Workload:
    """The model, with the inputs that it is timed on: the first sample, or else seeded ones of the typical sizes."""

    def __init__(self, driver: Driver, module: Module, inputs: Inputs, threads: int, scratch: Path) -> None:
        level = require_hardware(driver.spec)
        self._target = level.on_linux(host_libc())
        self._driver, self._module = driver.for_target(self._target), module
        self._threads, self._scratch, self._runs = threads, scratch, 1
        case = (
            typical_case(Seeder(module.signature, facts_of(module, ())), ())
            if isinstance(inputs, Mapping)
            else inputs[0]
        )
        self._feeds = case.feeds

    @contextmanager
    def built(self, stored: Mapping[str, str]) -> Iterator[Trial]:
        """Raises `GateFailed` if the library would miss a requirement of the spec."""
        driver, module = replace(self._driver, choices=Choices(stored)), self._module
        ((level, decision),) = driver.place(module).items()
        gates.check_placement(driver.spec.require, report_placement(module, decision, ()))
        compiled, linked = driver.lower_and_link(module, {level: decision})
        gates.check_memory(driver.spec.require, memory_bytes(linked))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder := Path(mkdtemp(dir=self._scratch)))
            driver.build(linked, folder, digest="0" * 64)
            library = stack.enter_context(load_for_trial(folder, self._target, self._threads))
            assert not isinstance(library, ModelServed), "it was built for this CPU and this libc"
            programs = compiled.programs[level]
            facts = facts_of(module, programs)
            coarse = {name: COARSE_LIMITS.get(precision) for name, precision in facts.precisions.items()}
            yield Trial(
                driver.choices.met,
                [launch for program in programs for launch in launches(program.steps)],
                library,
                result_of(library, self._feeds, module.signature.outputs),
                {name: Limits(limit, limit) if limit else DEFAULT_LIMITS for name, limit in coarse.items()},
            )

    def profile(self, trial: Trial) -> Profile:
        seconds: dict[str, float] = {}
        for kernel in trial.library.profile(self._feeds, self._runs)["kernels"]:
            seconds[kernel["name"]] = seconds.get(kernel["name"], 0) + kernel["seconds"]
        self._runs = min(int(_TURN_SECONDS / max(sum(seconds.values()), 1e-9)) + 1, _MOST_RUNS)
        return seconds
