"""Which schedules a target has, and which of their configs a stage gets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from compiler.ir.loops import LoopFunction
from compiler.schedule import cpu, gpu
from compiler.schedule.common.config import Config, Declined, Offers
from compiler.spec import Precision
from compiler.target import GpuTarget, Target

Schedule = Callable[[LoopFunction, Any, Precision], Offers[Config[Any]]]
"""It offers nothing for a stage that is not of its kind."""

SCHEDULES: Mapping[str, Sequence[Schedule]] = {**cpu.SCHEDULES, **gpu.SCHEDULES}
"""They go by target key. Under each key, the more specialised schedule comes first."""


class Candidate(NamedTuple):
    """`rank` is the position of the config's schedule among all of the target's."""

    rank: int
    cost: float
    config: Config[Any]


def candidates(
    stage: LoopFunction, target: Target | GpuTarget, precision: Precision = "float32", declined: list[str] | None = None
) -> Iterator[Candidate]:
    """Every valid config, in the order of the target's keys. The reasons of schedules that decline go to `declined`."""
    for rank, schedule in enumerate(each for key in target.keys for each in SCHEDULES.get(key, ())):
        try:
            yield from (Candidate(rank, *offer) for offer in schedule(stage, target, precision))
        except Declined as reason:
            if declined is not None:
                declined.append(str(reason))


def choose(offered: Iterable[Candidate]) -> Config[Any]:
    """The cheapest config of the first schedule that has any. Those of later schedules are never worked out."""
    _, first = next(groupby(offered, key=lambda candidate: candidate.rank))
    return min(first, key=lambda candidate: candidate.cost).config


def in_order_of_promise(offered: Iterable[Candidate]) -> list[Config[Any]]:
    """Every config, in the order in which a tuner should try them."""
    return [candidate.config for candidate in sorted(offered, key=lambda candidate: (candidate.rank, candidate.cost))]
