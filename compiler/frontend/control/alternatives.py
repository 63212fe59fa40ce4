"""Imports nodes whose meaning depends on a condition on sizes, such as an If on a size or a Squeeze without axes.

Such a node asks `Importer.decide`, which raises `Undecided` if only a run can tell. The node is then imported again for
each answer, and each of those imports is a **case**. Its results are `Alternatives`, and a node that reads them is
imported once for each case too, until the ranks agree again:

                             batch == 1       batch != 1
    s = Squeeze(x)           [2]              [batch, 2]
    t = Relu(s)              [2]              [batch, 2]
    y = Reshape(t, [-1, 2])  [1, 2]           [batch, 2]       The ranks agree, so `y` is one call with a branch.

The calls of all cases wait in a builder of their own, from which a join takes those that it needs. A case that is
malformed fails only the runs that take it. If that leaves one case, its condition becomes a requirement, and its calls
move into the graph as if they had been imported there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from compiler.errors import InvalidModel
from compiler.frontend.control.assumptions import Assumptions
from compiler.frontend.control.joins import Checks, Way, join, kind_of, layout_of
from compiler.frontend.nodes import Node, reads
from compiler.frontend.site import Skipped, Value, flattened, names_for, regrouped
from compiler.ir.cached import cached_property
from compiler.ir.expr import Buffer, Expr, Load
from compiler.ir.origins import Origin
from compiler.ir.sizes import DrawCount
from compiler.ir.tensor import Malformed
from compiler.transform.dead_code import UNUSED
from compiler.transform.symbolic import is_small

if TYPE_CHECKING:
    from compiler.frontend.importer import Importer

MOST_CONDITIONS = 4
"""A value's cases depend on at most this many conditions, so there are at most 16 of them."""


class Undecided(Exception):
    """The node must be imported once with the condition true, and once with it false. `origins` asked about it."""

    def __init__(self, condition: Expr, origins: tuple[Origin, ...] = ()) -> None:
        self.condition, self.origins = condition, origins


class _RankVaries(Malformed):
    """The model can run in this case, but would give a value of another rank than the library's."""


@dataclass(frozen=True)
class _Cases:
    """Each run meets the assumptions of exactly one case. That has either a row of values, or a fault."""

    rows: Mapping[Assumptions, Sequence[Any]]
    faults: Mapping[Assumptions, InvalidModel | Malformed]

    def columns(self, positions: Sequence[int]) -> _Cases:
        return _Cases({when: [row[n] for n in positions] for when, row in self.rows.items()}, self.faults)

    @property
    def conditions(self) -> list[Expr]:
        return list(dict.fromkeys(each for when in (*self.rows, *self.faults) for each in when.truths))

    @property
    def checks(self) -> Checks:
        return {
            when.violation: str(fault)
            if isinstance(fault, _RankVaries)
            else f"the model cannot run on these sizes: {fault}"
            for when, fault in self.faults.items()
        }


@dataclass(frozen=True)
class Alternatives:
    """A value that differs from case to case. Each row of `cases` has one value."""

    cases: _Cases

    def under(self, assumed: Assumptions) -> Value:
        """Returns the value in the case that is assumed. It raises that case's fault, or `Undecided`."""
        for when in (*self.cases.rows, *self.cases.faults):
            known = {condition: assumed.truth_of(condition) for condition in when.truths}
            if all(known[condition] in (None, holds) for condition, holds in when.truths.items()):
                if undecided := [condition for condition, truth in known.items() if truth is None]:
                    raise Undecided(undecided[0])
                if when in self.cases.faults:
                    raise self.cases.faults[when]
                value: Value = self.cases.rows[when][0]
                return value
        raise AssertionError("the cases cover every run")


Import = Callable[["Importer"], Sequence[Value | Skipped]]


class Splitter:
    """Imports the `nodes` of one graph case by case where they need it. No `Alternatives` leave that graph."""

    def __init__(self, scope: Importer, nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        self._scope, self._nodes, self._outputs = scope, nodes, outputs
        self._aside = scope.with_own_builder()  # Its builder holds the calls of all cases.
        self._moved: dict[Buffer, Buffer] = {}  # This has the graph's own buffer for each that was moved in.
        self._pending = Counter[str]()  # For each value that has alternatives, this counts the readers still to come.
        self._askers: dict[Expr, tuple[Origin, ...]] = {}
        self._numbers = count()

    def results(self, node: Node, origins: tuple[Origin, ...], run: Import) -> Sequence[Value | Skipped | Alternatives]:
        """Returns the results of the node, which `run` imports into the scope that it is given."""
        question = None
        if not (varying := self._varying(reads(node)) if self._pending else {}):
            try:
                return run(self._scope)
            except Undecided as first:
                question = first
        cases = self._cases(varying, run, origins, question)
        if skipped := [row for row in cases.rows.values() if any(isinstance(x, Skipped) for x in row)]:
            return skipped[0]
        outputs = node.output[: min(map(len, cases.rows.values()))]
        results = self._merged_if_ready(cases.columns(range(len(outputs))), outputs)
        if len(cases.rows) == 1:
            self._scope.assumed |= next(iter(cases.rows))
        self._pending += Counter({x: self._readers[x] for x, y in zip(outputs, results) if isinstance(y, Alternatives)})
        self._pending -= Counter(varying.keys())
        if not self._pending:
            self._discard_cases()
        return results

    def settle_outputs(self) -> None:
        """Gives each of the graph's outputs one value. If the scope `passes_on_cases`, it may raise `Undecided`."""
        if varying := self._varying(self._outputs):
            self._settle(varying, may_pass_on=self._scope.passes_on_cases)
        self._discard_cases()

    @cached_property
    def _readers(self) -> Counter[str]:
        return Counter(name for names in (*map(reads, self._nodes), self._outputs) for name in set(names) if name)

    def _discard_cases(self) -> None:
        """Starts an empty builder, so that the time of a join does not grow with the cases that were joined before."""
        fates = self._scope.graph.fates
        fates.update({x: fate for x, fate in self._aside.graph.fates.items() if fate != UNUSED and x not in fates})
        self._aside, self._moved = self._scope.with_own_builder(), {}

    def _varying(self, names: Sequence[str]) -> dict[str, Alternatives]:
        """Returns the values among `names` that have alternatives, after settling some if there are too many cases."""
        found = {name: x for name in names if isinstance(x := self._scope.values.get(name), Alternatives)}
        while len({each for x in found.values() for each in x.cases.conditions}) > self._scope.splits_left:
            self._settle(dict([found.popitem()]), may_pass_on=False)
        return found

    def _cases(
        self,
        varying: Mapping[str, Alternatives],
        run: Import,
        origins: tuple[Origin, ...] = (),
        first: Undecided | None = None,
    ) -> _Cases:
        """Calls `run` for each case, and begins by splitting on `first` if that is given. If all cases are malformed,
        it raises the fault of the most usual one."""
        scope = self._scope

        def outcomes(when: Assumptions) -> Iterator[tuple[Assumptions, Any]]:
            assumed = scope.assumed | when
            try:
                values = scope.values.new_child({name: x.under(assumed) for name, x in varying.items()})
                case = replace(self._aside, values=values, prefix=f"{self._fresh_name()}~", assumed=assumed)
                yield when, run(replace(case, splits_left=scope.splits_left - len(when.truths), is_case=True))
            except (InvalidModel, Malformed) as fault:
                yield when, fault
            except Undecided as question:
                yield from split(when, question)

        def split(when: Assumptions, question: Undecided) -> Iterator[tuple[Assumptions, Any]]:
            self._askers.setdefault(question.condition, question.origins or origins)
            for holds in True, False:
                yield from outcomes(when | Assumptions({question.condition: holds}))

        found = dict(split(Assumptions(), first) if first else outcomes(Assumptions()))
        faults = {when: x for when, x in found.items() if isinstance(x, InvalidModel | Malformed)}
        if len(faults) == len(found):
            raise faults[min(faults, key=lambda when: len(when.fixed))]
        return _Cases({when: row for when, row in found.items() if when not in faults}, faults)

    def _settle(self, varying: Mapping[str, Alternatives], *, may_pass_on: bool) -> None:
        names = list(varying)
        cases = self._cases(varying, lambda case: [case.lookup(name) for name in names])
        self._scope.values.update(zip(names, self._merged(self._of_usual_ranks(cases, names, may_pass_on), names)))
        for name in names:
            del self._pending[name]

    def _of_usual_ranks(self, cases: _Cases, names: Sequence[str], may_pass_on: bool) -> _Cases:
        """Turns the cases whose ranks are not the usual ones into faults. The usual case fixes the fewest sizes."""
        kinds = {when: list(map(kind_of, row)) for when, row in cases.rows.items()}
        usual = min(cases.rows, key=lambda when: (len(when.fixed), -sum(x.rank for x in flattened(cases.rows[when]))))
        faults = dict(cases.faults)
        for when in (when for when in kinds if kinds[when] != kinds[usual]):
            if may_pass_on and (condition := next(iter(when.truths))).variables <= self._scope.model.input_dims:
                raise Undecided(condition, self._askers[condition])
            name, found, wanted = next(each for each in zip(names, kinds[when], kinds[usual]) if each[1] != each[2])
            faults[when] = _RankVaries(
                f"with these sizes {name!r} would be {found}, and the library can give only {wanted}; "
                "reshape it in the model, or fix the sizes through `dims`"
            )
        return _Cases({when: row for when, row in cases.rows.items() if when not in faults}, faults)

    def _merged_if_ready(self, cases: _Cases, names: Sequence[str]) -> Sequence[Value | Alternatives]:
        if any(isinstance(dim, DrawCount) for dim in self._aside.graph.data_dims):
            # Each join repeats the calls that it needs, so two of them would draw different random numbers.
            return self._merged(self._of_usual_ranks(cases, names, may_pass_on=False), names)
        ready = [n for n, column in enumerate(zip(*cases.rows.values())) if self._is_ready(column)]
        merged = dict(zip(ready, self._merged(cases.columns(ready), [names[n] for n in ready])))
        return [merged[n] if n in merged else Alternatives(cases.columns([n])) for n in range(len(names))]

    def _is_ready(self, values: Sequence[Value]) -> bool:
        """Whether the cases of a value should be merged now. A value that is known at compile time stays apart, since
        it may decide a later If or a shape, and a join would turn it into data."""
        small = (self._aside.graph.elements(x) for x in flattened(values) if is_small(x.size))
        is_known = any(not any(isinstance(each, Load) for each in elements) for elements in small)
        return len(set(values)) == 1 or (len(set(map(layout_of, values))) == 1 and not is_known)

    def _merged(self, cases: _Cases, outputs: Sequence[str]) -> list[Value]:
        """Returns one value of the graph for each column. Only the columns in which the cases differ need a branch."""
        origins = tuple(dict.fromkeys(x for condition in cases.conditions for x in self._askers[condition]))
        names = [self._scope.name(name) if name else self._fresh_name() for name in outputs]
        columns = list(zip(*cases.rows.values()))
        merged: dict[int, Value] = {}
        if differing := [n for n, column in enumerate(columns) if len(set(column)) > 1]:
            ways = [Way(when, self._aside, row) for when, row in cases.columns(differing).rows.items()]
            merged.update(zip(differing, join(self._scope, ways, cases.checks, [names[n] for n in differing], origins)))
        for n, (value, *_) in enumerate(columns):
            if n not in merged:
                tensors = zip(self._moved_in(flattened([value])), names_for([value], [names[n]]))
                checked = (self._scope.checked(x, cases.checks, name, origins) for x, name in tensors)
                (merged[n],) = regrouped(checked, [value])
        return [merged[n] for n in range(len(columns))]

    def _moved_in(self, tensors: Sequence[Buffer]) -> list[Buffer]:
        """Adds the calls that compute the tensors to the graph itself, and returns the buffers that hold them there."""
        scope, moved = self._scope, self._moved
        function = self._aside.graph.finish("case", [], [(self._fresh_name(), x) for x in tensors])
        scope.graph.constants.update({x: y for x, y in function.constants.items() if x not in scope.graph.constants})
        for call in (call for call in function.calls if call.results[0] not in moved):
            operands = tuple(x and moved.get(x, x) for x in call.operands)
            moved.update(zip(call.results, scope.add(replace(call, operands=operands))))
        return [moved[y] for y in function.outputs]

    def _fresh_name(self) -> str:
        return f"{self._scope.prefix}~case{next(self._numbers)}"
