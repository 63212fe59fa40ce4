"""Reductions. A primitive names a reduction with one accumulator, and a `Reducer` names one with several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.ir import sizes
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Derived, Expr, OnExpr, OnSize, const, equal, select
from compiler.ir.sizes import Axis, Shape, Var

Accumulators: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Reducer:
    """A way to reduce with several accumulators, as an arg-max keeps a value and its position.

    `combine` merges two sets of accumulators. It must be associative and commutative but for rounding, since a
    schedule takes the terms in any order. `identity` gives the set that changes nothing, for accumulators of these
    types, and `result` turns the final set into the reduction's value."""

    name: str
    identity: Callable[[Sequence[DType]], Sequence[float]]
    combine: Callable[[Accumulators, Accumulators], Accumulators]
    result: Callable[[Accumulators], Expr]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Terms(Derived):
    """The body of a reduction that has several accumulators: what one point contributes to each."""

    values: Accumulators

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return Terms(tuple(map(expr, self.values)))


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Derived):
    """The values of `body` over all of `axes`, combined by `add`, `mul`, `max`, `min` or a `Reducer`."""

    op: str | Reducer
    axes: tuple[Axis, ...]
    body: Expr

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.body.variables.difference(self.axes).union(*(sizes.variables(a.extent) for a in self.axes))

    @property
    def shape(self) -> Shape:
        return sizes.extents(self.axes)

    @property
    def terms(self) -> Accumulators:
        return self.body.values if isinstance(self.body, Terms) else (self.body,)

    @property
    def identity(self) -> Accumulators:
        """The accumulators' initial values."""
        dtypes = [term.dtype for term in self.terms]
        if isinstance(self.op, Reducer):
            return tuple(map(const, self.op.identity(dtypes), dtypes))
        return (const({"add": 0, "mul": 1, "max": self.dtype.lowest, "min": self.dtype.highest}[self.op], self.dtype),)

    def combine(self, left: Accumulators, right: Accumulators) -> Accumulators:
        return self.op.combine(left, right) if isinstance(self.op, Reducer) else (Apply(self.op, (*left, *right)),)

    def result(self, accumulators: Accumulators) -> Expr:
        return self.op.result(accumulators) if isinstance(self.op, Reducer) else accumulators[0]

    def over(self, axes: tuple[Axis, ...], terms: Accumulators) -> Expr:
        """The same kind of reduction, of other `terms` over other `axes`. With no axes, it is the terms' own result."""
        return Reduce(self.op, axes, Terms(terms) if terms[1:] else terms[0]) if axes else self.result(terms)

    def _dtype(self) -> DType:
        return self.result(self.terms).dtype

    def _spell(self) -> str:
        return f"{self.op}_over({', '.join(f'{axis} < {axis.extent}' for axis in self.axes)}: {self.body})"


def _position_of_best(name: str, is_better: Callable[[Expr, Expr], Expr], worst: Callable[[DType], float]) -> Reducer:
    """Reduces (value, position) terms to a position. As in numpy, NaN wins, and the lowest position wins a tie."""

    def combine(left: Accumulators, right: Accumulators) -> Accumulators:
        def beats(a: Expr, b: Expr) -> Expr:
            return is_better(a, b) | (~equal(a, a) & equal(b, b)) if a.dtype.is_float else is_better(a, b)

        is_right = beats(right[0], left[0]) | (~beats(left[0], right[0]) & (right[1] < left[1]))
        return tuple(select(is_right, new, old) for old, new in zip(left, right))

    return Reducer(name, lambda dtypes: (worst(dtypes[0]), dtypes[1].highest), combine, lambda best: best[1])


ARG_MAX = _position_of_best("argmax", lambda a, b: a > b, lambda dtype: dtype.lowest)
ARG_MIN = _position_of_best("argmin", lambda a, b: a < b, lambda dtype: dtype.highest)
