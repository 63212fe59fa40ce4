"""Finds inputs that take each branch of the model.

A condition usually compares a small input or a size with a constant. So the search tries the numbers that the condition
is computed from, and their neighbours, one change at a time. As a fuzzer does, it keeps a case that reaches a new
branch and goes on from there, which finds the branches inside that one. The oracle says what a case reaches, so a
library that picks the wrong branch cannot hide that branch.

Branches may take different sizes. So where the oracle refuses a case, it is tried again at the nearest sizes that meet
the conditions of each branch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from compiler.ir.dtypes import Array
from compiler.ir.sizes import Dim
from compiler.verify.cases.case import Case, Seeder, is_small, sizes_of
from compiler.verify.cases.sizes import Sizes, is_valid, sizes_meeting
from compiler.verify.model_analysis import BRANCHES, Arm, Switch
from compiler.verify.oracle.answers import Refused
from compiler.verify.oracle.nodewise import Nodewise, Run

_MOST_TRIES = 96
_MOST_SPREAD = 12  # A useful change is repeated at the other cases' sizes until there are this many new cases.
_SHIFTS = (3.0, -3.0)


@dataclass(frozen=True)
class _Change:
    """A change to a case: it fills an input with `number`, adds `number` to an input, or sets a dimension to it."""

    subject: str | Dim
    number: float
    is_shift: bool = False

    def __str__(self) -> str:
        name = self.subject.name if isinstance(self.subject, Dim) else self.subject
        return f"{name} {self.number:+g}" if self.is_shift else f"{name} = {self.number:g}"

    @np.errstate(over="ignore")
    def applied_to(self, values: Array) -> Array:
        return np.asarray(values + self.number) if self.is_shift else np.full_like(values, self.number)


def unreached(switches: Sequence[Switch], seen: set[Arm]) -> set[Arm]:
    """Returns the branches that are not in `seen`. An If within a function is known only once a run has met it."""
    places = {(each.node.path, each.node.index): each.node.op for each in switches}
    ifs = {(place, "") for place, op in places.items() if op == "If"}
    ifs |= {(arm.place, arm.inside) for arm in seen if arm.place in places}
    return {Arm(place, branch, inside) for place, inside in ifs for branch in BRANCHES} - seen


def reached(oracle: Nodewise, case: Case, outputs: Sequence[str]) -> set[Arm] | None:
    """Returns the branches that the case takes, or None if the oracle refuses it."""
    run = Run(is_precise=False)
    try:
        oracle.outputs(case.feeds, outputs, run)
    except Refused:
        return None
    return run.arms


def explore(oracle: Nodewise, seeder: Seeder, cases: Sequence[Case], outputs: Sequence[str]) -> list[Case]:
    """Returns further cases, which take branches that `cases` leave out."""
    switches = seeder.facts.switches
    first = [reached(oracle, base, outputs) for base in cases]
    seen = set[Arm]().union(*filter(None, first))
    resizings = {base.name: _resizings(base, seeder) for base in cases}
    changes = list(dict.fromkeys(change for each in switches for change in _changes(each, seeder)))
    parents: list[tuple[Case, tuple[_Change, ...]]] = [(case, ()) for case in cases]
    found: dict[str, Case] = {}

    def has_unreached() -> bool:
        return not seen or bool(unreached(switches, seen))

    def attempts() -> Iterator[tuple[Case, tuple[_Change, ...]]]:
        yield from ((base, ()) for base, arms in zip(cases, first) if arms is None)
        while parents and has_unreached():
            base, made = parents.pop(0)
            fresh = (change for change in changes if all(change.subject != each.subject for each in made))
            yield from ((base, (*made, change)) for change in fresh if has_unreached())

    def accepted(base: Case, made: tuple[_Change, ...]) -> tuple[Case, set[Arm]] | None:
        """Returns the changed case and its branches, at the first sizes at which the oracle takes it."""
        for resizing in resizings[base.name]:
            case = _changed_case(base, (*resizing, *made), seeder)
            if case and (arms := reached(oracle, case, outputs)) is not None:
                return case, arms
        return None

    for base, made in islice(attempts(), _MOST_TRIES):
        if (taken := accepted(base, made)) and taken[1] - seen:
            case, arms = taken
            seen |= arms
            parents.insert(0, (base, made))
            found[case.name] = case
            # The change is repeated on the other cases. If it only resizes, their own sizes would add nothing.
            covered = [case.dims, *([] if made else (each.dims for each in cases))]
            for other in (each for each in cases if each is not base):
                if len(found) < _MOST_SPREAD and (taken := accepted(other, made)) and taken[0].dims not in covered:
                    case, arms = taken
                    seen |= arms
                    covered.append(case.dims)
                    found[case.name] = case
    return list(found.values())


def _resizings(base: Case, seeder: Seeder) -> list[tuple[_Change, ...]]:
    """Returns no change, and then the changes that give the case the nearest sizes that each branch takes."""
    sizes, dims, facts = sizes_of(base, seeder.signature), seeder.signature.dims, seeder.facts
    nearest = (sizes_meeting(sizes, dims, [*own, *facts.conditions]) for own in facts.branch_conditions)
    changes = (tuple(_Change(dim, near[dim]) for dim in dims if near[dim] != sizes[dim]) for near in nearest if near)
    return list(dict.fromkeys([(), *changes]))


def _changes(switch: Switch, seeder: Seeder) -> Iterator[_Change]:
    """Yields the changes that might flip the If's condition."""
    numbers = list(dict.fromkeys([*(number + step for step in (0, 1, -1) for number in switch.numbers), 0, 1]))
    for port in (port for port in seeder.signature.inputs if port.name in switch.inputs):
        dtype = port.type.dtype
        if dtype.is_float and not is_small(port):
            yield from (_Change(port.name, shift, is_shift=True) for shift in _SHIFTS)
        valid = [n for n in numbers if dtype.is_float or (n == int(n) and dtype.lowest <= n <= dtype.highest)]
        yield from (_Change(port.name, number) for number in (valid if is_small(port) else [0, *valid[:2]]))
    for dim in switch.dims:
        yield from (_Change(dim, n) for n in numbers if n == int(n) and dim.low <= n <= dim.high)


def _changed_case(base: Case, changes: Sequence[_Change], seeder: Seeder) -> Case | None:
    """Returns `base` with the changes made, or None if they leave an input without a valid shape."""
    name = ", ".join([base.name, *map(str, changes)])
    if resized := {each.subject: int(each.number) for each in changes if isinstance(each.subject, Dim)}:
        sizes: Sizes = {dim: resized.get(dim, base.dims[dim.name]) for dim in seeder.signature.dims}
        if not is_valid(seeder.signature, sizes):
            return None
        base = seeder.case(name, sizes, 0)
    feeds = {x: each.applied_to(base.feeds[x]) for each in changes if isinstance(x := each.subject, str)}
    return base.changed(name, feeds)
