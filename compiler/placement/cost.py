"""Finds the plan of least estimated time, by dynamic programming along the calls.

The calls so far affect later calls only through a small state: which backend owns each live tensor, which backends have
paid for it to cross, and which patterns are begun. Of the partial plans with one state, only the cheapest can win.

    x > conv > relu > add > ...      before `add`, plans differ only in the owner of relu's result,
    '-----------------'              and in whether a backend has paid for x

A device is an owner like any other. What it pays for a crossing is the copy, which is made once for all its readers.

The search is exact while there are at most `_BEAM` states, and keeps the cheapest states otherwise. It does not see
that one backend's calls may have to be cut into several regions, and so can only price a plan too low. It therefore
carries a few runners-up too, and each plan that could still be the best is then partitioned and priced in full.
"""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

from compiler.ir.expr import Buffer
from compiler.placement.annotate import Annotation, Candidate
from compiler.placement.backend import Backend
from compiler.placement.plan import Plan, crossing

_BEAM = 64
_RUNNERS_UP = 16
_RUNNER_UP_CALLS = 32_000  # The runners-up have at most this many calls in all, since each must be partitioned.


class _Ownership(NamedTuple):
    owner: Backend
    paid: frozenset[Backend] = frozenset()


class _Partial(NamedTuple):
    """A plan for the first few calls. A tensor that is not in `live` is the fallback's, and has not crossed."""

    seconds: float
    live: dict[Buffer, _Ownership]
    promised: dict[int, Candidate]
    choice: Candidate | None
    before: "_Partial | None"


def least_cost(annotation: Annotation, known: Iterable[Plan]) -> Plan:
    """Returns the best of the `known` plans, unless the search finds a better one."""
    best = min(known, key=lambda plan: plan.seconds)
    for found in _beam_search(annotation):
        if found.seconds < best.seconds and (plan := Plan(annotation, _choices(found))).seconds < best.seconds:
            best = plan
    return best


def _beam_search(annotation: Annotation) -> list[_Partial]:
    search, beam = _Search(annotation), [_Partial(0.0, {}, {}, None, None)]
    for position in range(count := len(annotation.candidates)):
        longer = [search.extended(each, position, choice) for each in beam for choice in search.choices(each, position)]
        best: dict[object, _Partial] = {}
        runners_up = []
        for each in sorted(longer, key=lambda each: each.seconds):
            if best.setdefault((frozenset(each.live.items()), frozenset(each.promised.values())), each) is not each:
                runners_up.append(each)
        beam = [*list(best.values())[:_BEAM], *runners_up[: min(_RUNNERS_UP, _RUNNER_UP_CALLS // count)]]
    return beam


def _choices(last: _Partial) -> list[Candidate]:
    choices = []
    while last.choice and last.before:
        choices.append(last.choice)
        last = last.before
    return choices[::-1]


class _Search:
    def __init__(self, annotation: Annotation) -> None:
        self._annotation = annotation
        self._crossing = cache(partial(crossing, annotation))
        self._untouched = _Ownership(annotation.fallback)
        self._last_reader = {x: position for position, call in enumerate(annotation.function.calls) for x in call.reads}

    def choices(self, so_far: _Partial, position: int) -> Iterator[Candidate]:
        """Yields the candidates that can take the call at `position`. The fallback's comes first, and so wins a tie."""
        if position in so_far.promised:
            yield so_far.promised[position]
            return
        for each in sorted(self._annotation.candidates[position], key=lambda x: x.backend is not self._untouched.owner):
            if min(each.shares) == position and so_far.promised.keys().isdisjoint(each.shares):
                yield each

    def extended(self, so_far: _Partial, position: int, choice: Candidate) -> _Partial:
        """Returns `so_far` with the call at `position` given to `choice`, and with the crossings that this causes."""
        call, backend = self._annotation.function.calls[position], choice.backend
        seconds, live = so_far.seconds + choice.shares[position], dict(so_far.live)

        def hold(tensor: Buffer, ownership: _Ownership, reader: Backend) -> None:
            nonlocal seconds
            if reader is not ownership.owner:
                seconds += sum(self._crossing(x, tensor) for x in (ownership.owner, reader) if x not in ownership.paid)
                ownership = _Ownership(ownership.owner, ownership.paid | {ownership.owner, reader})
            if self._last_reader.get(tensor, position) > position and ownership != self._untouched:
                live[tensor] = ownership

        for tensor in call.reads:
            if tensor not in call.constants:
                hold(tensor, live.pop(tensor, self._untouched), backend)
        for tensor in call.results:
            reader = self._annotation.fallback if tensor in self._annotation.ports else backend
            hold(tensor, _Ownership(backend), reader)
        promised = so_far.promised | dict.fromkeys(choice.shares, choice)
        return _Partial(seconds, live, {at: each for at, each in promised.items() if at > position}, choice, so_far)
