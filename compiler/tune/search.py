"""Searches the options of a model's choices within a budget of time.

Building a library takes far longer than timing it. So one library tries a new option for many choices at once, and
each is judged by the time of its own nodes' kernels:

                 product   attention   norm
    library 1    option 1  option 1    option 1
    library 2    option 2  option 2             <- the norm has no more options
    library 3    option 3  option 3
    the winners  option 3  the default option 1    are built together, and kept if the whole model is faster

Plans come first, then algorithms, and then schedules, since each decides which of the later choices there are.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from compiler.driver import Driver
from compiler.errors import GateFailed, InvalidSamples, InvalidSpec
from compiler.ir.graph import Module
from compiler.ir.origins import Origin
from compiler.lower.choices import Choice, Choices, Kind
from compiler.spec import Search, TunedChoice, Tuning
from compiler.spec.tuning import options_of
from compiler.target import usable_cpus
from compiler.tune.race import Race
from compiler.tune.trials import Trial, Workload
from compiler.verify.cases.case import Inputs
from compiler.verify.oracle.answers import Refusal
from compiler.verify.running.emulation import CannotRun

log = logging.getLogger(__name__)

_LEAST_SHARE = 0.005  # A choice whose kernels take less of the run than this cannot gain more than the noise.
_EARLY_SHARE = 1 / 3  # Plans and algorithms each get this share of the time that is left, and schedules the rest.
_RESERVED_LIBRARIES = 2  # The winners are built once, and again without any that a longer race does not confirm.
_LONGEST_FAULT = 1000

# An option goes on if it wins four pairs of five. Most options that are no faster still fail the second, longer race.
_FIRST_PAIRS, _FIRST_CHANCE = 5, 0.2
_FINAL_PAIRS, _FINAL_CHANCE = 13, 0.05


def tune(driver: Driver, module: Module, inputs: Inputs, progress: Callable[[float], None]) -> tuple[Driver, Tuning]:
    """Returns the driver with the choices that were found, which go on from those of the spec's `tuning`."""
    spec, began = driver.spec, time.monotonic()
    assert spec.tune
    threads = spec.tune.threads or (spec.measure and spec.measure.threads) or usable_cpus()
    with TemporaryDirectory(prefix="kiln-") as scratch, ExitStack() as libraries:
        workload = Workload(driver, module, inputs, threads, Path(scratch))
        kept = dict(spec.tuning.choices) if spec.tuning else {}
        try:
            reference = libraries.enter_context(workload.built(options_of(kept)))
        except CannotRun as error:
            raise InvalidSpec(f"tune: this machine cannot time the library. {error}") from None
        if isinstance(reference.results, Refusal):
            raise InvalidSamples(f"There is nothing to tune on. Supply samples. {reference.results.reason}")
        clock = _Clock(began, began + spec.tune.seconds, time.monotonic() - began, progress)
        search = _Search(workload, clock, libraries, reference, kept)
        for kind in get_args(Kind):
            search.improve(kind, clock.after(1 if kind == "schedule" else _EARLY_SHARE))
    counts = {"libraries": search.built, "options": search.tried, "untried": search.untried}
    seconds, speedup = round(time.monotonic() - began, 1), round(search.speedup, 3)
    summary = Search(threads=threads, seconds=seconds, speedup=speedup, rejected=search.rejected, **counts)
    log.info("Tuning kept %d choices. The model is %.3f times as fast.", len(search.kept), speedup)
    tuned = replace(driver, choices=Choices(options_of(search.kept)))
    return tuned, Tuning(format=1, choices=search.kept, search=summary)


@dataclass
class _Clock:
    """`per_library` is how long it last took to build and time one library."""

    began: float
    end: float
    per_library: float
    progress: Callable[[float], None]

    def after(self, share: float) -> float:
        """The time by which this share of what is left will have passed."""
        return time.monotonic() + (self.end - time.monotonic()) * share

    def allows_another(self, deadline: float) -> bool:
        """Whether a library fits before the deadline, and those that confirm the winners before the end."""
        now = time.monotonic()
        return now + self.per_library <= deadline and now + (1 + _RESERVED_LIBRARIES) * self.per_library <= self.end

    @contextmanager
    def timing_a_library(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.per_library = time.monotonic() - start
        self.progress(min((time.monotonic() - self.began) / (self.end - self.began), 1))


@dataclass
class _Search:
    """`reference` is the library of the choices that have been `kept` so far. `libraries` closes it in the end."""

    workload: Workload
    clock: _Clock
    libraries: ExitStack
    reference: Trial
    kept: dict[str, TunedChoice]
    speedup: float = 1.0
    built: int = 1
    tried: int = 0
    untried: int = 0
    rejected: list[str] = field(default_factory=list)

    def improve(self, kind: Kind, deadline: float) -> None:
        choices, profile = self.reference.choices, self.workload.profile(self.reference)
        seconds = {key: self.reference.seconds_for(x.nodes, profile) for key, x in choices.items() if x.kind == kind}
        hot = [key for key, each in seconds.items() if each > _LEAST_SHARE * sum(profile.values())]
        left = {key: [option for option in choices[key].options() if option != choices[key].taken] for key in hot}
        tries, winners = dict.fromkeys(hot, 0), dict[str, TunedChoice]()
        while any(left.values()) and self.clock.allows_another(deadline):
            # Choices that share a node take turns, and the one with more time at stake gets more of them.
            waiting = sorted((key for key in hot if left[key]), key=lambda key: -seconds[key] / (1 + tries[key]))
            varied = {key: left[key].pop(0) for key in _apart(waiting, choices)}
            tries |= {key: tries[key] + 1 for key in varied}
            with self.clock.timing_a_library(), self._race(varied, _FIRST_PAIRS) as race:
                faster = _faster(race, varied, _FIRST_CHANCE) if race else {}
            winners |= {key: x for key, x in faster.items() if _speedup(x) > _speedup(winners.get(key))}
            log.info("Library %d tried %d %ss, of which %d were faster.", self.built, len(varied), kind, len(faster))
        self.tried, self.untried = self.tried + sum(tries.values()), self.untried + sum(map(len, left.values()))
        self._confirm(options_of(winners))

    def _confirm(self, winners: Mapping[str, str]) -> None:
        """Keeps the winners if a longer race finds the whole model faster. Those that gain nothing in it go first."""
        for is_last in (False, True) if winners else ():
            with ExitStack() as stack:
                if not (race := stack.enter_context(self._race(winners, _FINAL_PAIRS))):
                    return
                confirmed = _faster(race, winners, 1 if is_last else _FIRST_CHANCE)
                if (is_last or len(confirmed) == len(winners)) and race.whole.holds(_FINAL_CHANCE):
                    self.libraries.close()
                    self.libraries.push(stack.pop_all())
                    self.reference, self.speedup = race.new, self.speedup * race.whole.speedup
                    self.kept |= {key: _entry(race, key, option) for key, option in winners.items()}
                    return
            if len(confirmed) in (0, len(winners)):
                return
            winners = options_of(confirmed)

    @contextmanager
    def _race(self, varied: Mapping[str, str], pairs: int) -> Iterator[Race | None]:
        """Races the reference against the same library with the `varied` options, unless that one is of no use."""
        with ExitStack() as stack:
            try:
                trial = stack.enter_context(self.workload.built({**options_of(self.kept), **varied}))
                fault = trial.fault_against(self.reference)
            except GateFailed as error:
                fault = error.detail
            except (OSError, MemoryError):  # The machine is at fault, and not an option.
                raise
            except Exception as error:
                # The reference was built, so the model compiles well without these options.
                fault = f"It could not be built. {type(error).__name__}: {error}"[:_LONGEST_FAULT]
                log.warning("Tuning passes over %d options whose library could not be built.", len(varied))
            self.built += 1
            if fault:
                self.rejected.append(f"Library {self.built}: {fault}")
                log.info("Library %d is rejected. %s", self.built, fault)
            yield None if fault else Race.run(self.workload, self.reference, trial, pairs)


def _apart(keys: list[str], choices: Mapping[str, Choice]) -> Iterator[str]:
    """Yields each key whose choice shares no node with an earlier one that was yielded."""
    busy: set[Origin] = set()
    for key in keys:
        if busy.isdisjoint(choices[key].nodes):
            busy.update(choices[key].nodes)
            yield key


def _faster(race: Race, varied: Mapping[str, str], most_chance: float) -> dict[str, TunedChoice]:
    won = (key for key in varied if race.on(race.old.choices[key].nodes).holds(most_chance))
    return {key: _entry(race, key, varied[key]) for key in won}


def _entry(race: Race, key: str, option: str) -> TunedChoice:
    choice = race.old.choices[key]
    first, *others = choice.nodes
    nodes = f"{str(first)[:200]}{f' and {len(others)} more' if others else ''}"
    return TunedChoice(option=option, kind=choice.kind, nodes=nodes, speedup=round(race.on(choice.nodes).speedup, 3))


def _speedup(entry: TunedChoice | None) -> float:
    return (entry and entry.speedup) or 1.0
