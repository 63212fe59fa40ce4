"""Sees, or decides, which configs a compile chooses."""

import random
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

from compiler import driver
from compiler.ir.steps import launches
from compiler.lower.choices import Choices
from compiler.schedule import choice


class Recording:
    """What the latest compile made. `kernels` has a launch of each kernel, by the kernel's name in the report.

    The others go by the names of nodes. `launches` has a launch of each of the node's kernels, and `declined` has the
    reasons of the schedules that declined one of its stages."""

    def __init__(self):
        self.kernels, self.launches, self.declined = {}, {}, {}

    @property
    def configs(self):
        return {node: [launch.facts.config for launch in own] for node, own in self.launches.items()}


@contextmanager
def recorded():
    """Gives a `Recording`, which each compile within fills anew. Tests also have it as the fixture `recording`."""
    recording, reasons = Recording(), defaultdict(list)
    candidates, report_placement = choice.candidates, driver.report_placement

    def offer(stage, target, precision, declined):
        for origin in stage.origins:
            reasons[origin.name].append(declined)  # The list is filled later, as the chooser reads the candidates.
        return candidates(stage, target, precision, declined)

    def report(module, decision, programs):
        placement = report_placement(module, decision, programs)
        kernels = {launch.kernel.name: launch for program in programs for launch in launches(program.steps)}
        recording.kernels = kernels
        recording.launches = {node.name: [kernels[name] for name in node.kernels] for node in placement.nodes}
        recording.declined = {node: [reason for each in own for reason in each] for node, own in reasons.items()}
        reasons.clear()
        return placement

    with patch.object(choice, "candidates", offer), patch.object(driver, "report_placement", report):
        yield recording


@contextmanager
def chosen_at_random(seed):
    """Each kernel gets any one of its candidates, and every schedule is equally likely. Gives the picks."""
    chance, picked = random.Random(seed), []

    def choose(offered):
        offered = list(offered)
        rank = chance.choice(sorted({each.rank for each in offered}))
        picked.append(chance.choice([each.config for each in offered if each.rank == rank]))
        return picked[-1]

    with patch.object(choice, "choose", choose):
        yield picked


def prefer(monkeypatch, *words):
    """Wherever an algorithm is chosen, takes the first option whose name has one of the words."""
    pick = Choices.pick

    def preferred(self, kind, stage, default, options):
        wanted = (x for word in words for x in options() if word in repr(x)) if kind == "algorithm" else iter(())
        return pick(self, kind, stage, next(wanted, default), options)

    monkeypatch.setattr(Choices, "pick", preferred)
