"""Infers how the inputs' sizes relate to each other, from what the graph requires of them.

The name of a dimension is only a label. Exporters write `past + 1` for `past + length`, and use one placeholder for
unrelated axes. So every axis that the spec leaves open starts as a dimension of its own. Importing the model
then yields the conditions that its operators put on sizes, and those are solved for the dimensions:

    MatMul(x, w) requires   x[1] == 64                             so x[1] is 64
    Concat requires         cache[0] == batch                      so cache[0] is batch
    Add requires            ids[1] == mask[1], or either is 1      so they are one size, if their labels agree
    Add requires            L == min(L, 512), or either is 1       so L is at most 512

The model is imported again with what was found, until nothing more follows. Each run checks its inputs against it.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

from compiler.frontend.ports.inputs import Inputs
from compiler.ir import sizes
from compiler.ir.expr import FALSE, TRUE, Apply, Expr, NonNegative
from compiler.ir.graph import Call
from compiler.ir.sizes import Dim, OpenInputDim, Size, Var
from compiler.ir.steps import Require
from compiler.ir.traverse import find, substitute

# After its first finding, an import goes on to this multiple of the calls so far. All imports together then cost only a
# small multiple of the last, however many findings there are.
_GOES_ON = 4
_LEAST_CALLS = 32


class ImportAgain(Exception):
    """Enough has been found that the import is better started afresh."""


class Relations:
    """Gathers what one import finds. `found` maps a dimension of the inputs to the size that replaces it."""

    def __init__(self, inputs: Inputs) -> None:
        self.found: dict[Var, Size] = {}
        self._inputs = inputs
        self._unsolved: dict[Expr, None] = {}
        self._calls = 0
        self._last_call: int | None = None

    def note(self, call: Call) -> None:
        """Takes the conditions of a call that every run executes."""
        self._calls += 1
        for step in call.definition.steps if self._inputs.inferred else ():
            if isinstance(step, Require) and step.value not in self._unsolved:
                self._unsolved[step.value] = None
                self._solve(step.value)
        if self.found and self._last_call is None:
            self._last_call = _GOES_ON * max(self._calls, _LEAST_CALLS)
        if self._calls == self._last_call:
            raise ImportAgain

    def adopt_bound_formulas(self) -> None:
        """Takes a formula at its word if the spec binds all its parts, and the graph has not said otherwise."""
        for dim in filter(self._is_inferred, self._inputs.dims):
            if (size := self._inputs.bound_formulas.get(dim.name, dim)) is not dim:
                self._bind({dim: size})

    def _solve(self, condition: Expr) -> None:
        while True:
            condition = substitute(condition, self.found)
            dims = self._inferred_in(condition)
            solution = dims and (self._by_equality(condition, dims) or self._by_labels(condition, dims))
            if not (solution := solution or _by_range(condition)):
                return
            self._bind(solution)

    def _bind(self, solution: Mapping[Var, Size]) -> None:
        self.found = {**solution, **{dim: sizes.substitute(size, solution) for dim, size in self.found.items()}}

    def _is_inferred(self, var: Var) -> bool:
        return var.name in self._inputs.inferred

    def _inferred_in(self, condition: Expr) -> list[Dim]:
        """Returns the dimensions that may be replaced, with those of later inputs first. There are none if data has a
        part in the condition."""
        names = [dim.name for dim in self._inputs.dims]
        if not all(var.name in names for var in condition.variables):
            return []
        dims = [var for var in condition.variables if isinstance(var, Dim) and self._is_inferred(var)]
        return sorted(dims, key=lambda dim: -names.index(dim.name))

    def _by_equality(self, condition: Expr, dims: list[Dim]) -> Mapping[Var, Size] | None:
        required = [each.size for each in conjuncts(condition) if isinstance(each, NonNegative)]
        zeros = [size for size in required if -size in required]
        return next(_solutions(zeros, dims), None)

    def _by_labels(self, condition: Expr, dims: list[Dim]) -> Mapping[Var, Size] | None:
        """Where sizes need only broadcast, they are taken to be equal if their labels say so too. A label that is a
        formula says that the size follows from others, so it is equal to whatever it is broadcast against."""
        known = [size for dim in self._inputs.dims if isinstance(size := self.found.get(dim, dim), Dim)]
        suggested = self._inputs.by_labels(sorted(known, key=lambda dim: dim not in condition.variables))
        guesses: dict[Var, Size] = {
            dim: sizes.substitute(suggested[dim], self.found) for dim in dims if dim in suggested
        }
        formulas = [dim for dim in dims if dim.name in self._inputs.formulas]
        differences = [each.size for each in find(condition, NonNegative)]
        others = (each for each in _solutions(differences, formulas) if {0, 1}.isdisjoint(each.values()))
        tries: list[Mapping[Var, Size]] = [*({dim: size} for dim, size in guesses.items()), guesses, *others]
        return next((each for each in tries if each and substitute(condition, each) is TRUE), None)


def conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Apply) and condition.op == "and":
        for part in condition.args:
            yield from conjuncts(part)
    else:
        yield condition


def _solutions(zeros: Sequence[Size], dims: Sequence[Dim]) -> Iterator[Mapping[Var, Size]]:
    """Yields each way to make one of the sizes 0, by giving one of `dims` a formula that is never negative."""
    for dim, size in product(dims, zeros):
        slope = sizes.stride(size, dim)
        if isinstance(slope, int) and abs(slope) == 1 and sizes.never_negative(value := dim - size * slope):
            yield {dim: value}


def _by_range(condition: Expr) -> Mapping[Var, Size] | None:
    """Cuts off the ends of an open dimension's range, as far as the condition provably fails there."""
    dim, *others = condition.variables or [None]
    if others or not isinstance(dim, OpenInputDim):
        return None

    def fails(low: int, high: int) -> bool:
        return substitute(condition, {dim: low if low == high else Dim(dim.name, low, high, low)}) is FALSE

    if fails(dim.low, dim.high):
        return None
    low = dim.low + _longest(lambda count: fails(dim.low, dim.low + count - 1), dim.high - dim.low)
    high = dim.high - _longest(lambda count: fails(dim.high - count + 1, dim.high), dim.high - low)
    # A condition such as "a multiple of 32" also rules out the last few sizes, which says nothing worth knowing.
    high = high if high <= dim.high // 2 or low == high else dim.high
    if (low, high) == dim.bounds:
        return None
    typical = min(dim.typical if dim.typical >= low else 2 * low, high)
    if high < dim.high and fails(typical, typical):
        typical = high  # A size that must match a weight's may also be 1, so the sizes between the two remain.
    return {dim: low if low == high else OpenInputDim(dim.name, low, high, typical)}


def _longest(holds: Callable[[int], bool], most: int) -> int:
    """Returns the greatest count up to `most` for which `holds` is true, by bisection. It is true for 0."""
    return bisect_left(range(1, most + 1), True, key=lambda count: not holds(count)) if most and holds(1) else 0
