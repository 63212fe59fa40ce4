"""The one analysis of contractions: stages that multiply two tensors and sum over the axes that they share.

    y[batch, m, n] = epilogue(sum(a[batch, m, k] * b[batch, k, n]))

The innermost axis of the result is the **column** axis, and `b` is the factor that varies along it. The other axes of
`b` are the **batch** axes, and the remaining ones the **row** axes. A convolution is a contraction whose rows lie
unevenly in memory, and whose reduction has several axes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from compiler.ir.expr import Bfloat, Cast, Expr, Load
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axes, Axis, Size, Var, extents, is_open, product, typical
from compiler.ir.state import is_growing
from compiler.ir.traverse import find, replace_all, substitute
from compiler.lower.op_patterns import OpPattern, factors, pattern_of

_MANY_ROWS = 128


@dataclass(frozen=True)
class Contraction:
    """It has no `columns` if both factors vary along the innermost axis, as in a depthwise convolution. Neighbouring
    results then share no operand, so a register tile would save no loads."""

    compute: Compute
    reduction: Reduce
    a: Expr
    b: Expr
    batch: Axes
    rows: Axes
    columns: Axes

    @property
    def m(self) -> Size:
        return product(extents(self.rows))

    @property
    def planned_m(self) -> int:
        """The number of rows that tiles and blocks are chosen for. An open number counts as many, whatever its hint,
        since a schedule for many rows has code for each smaller tile too, and one for a single row has nothing more."""
        return max(typical(self.m), _MANY_ROWS) if is_open(self.m) else typical(self.m)

    @property
    def n(self) -> Size:
        return product(extents(self.columns))

    @property
    def k(self) -> Size:
        return product(self.reduction.shape)

    @property
    def batches(self) -> Size:
        return product(extents(self.batch))

    @property
    def column(self) -> Axis:
        """The innermost of the column axes."""
        return self.columns[-1]

    @property
    def global_row(self) -> Size:
        """The number of the current row, counted through the rows of all batches."""
        return flatten((*self.batch, *self.rows), extents((*self.batch, *self.rows)))

    @property
    def reads_state(self) -> bool:
        """Whether `b` comes from a growing state alone."""
        loads = find(self.b, Load)
        return len(loads) == 1 and is_growing(loads[0].buffer)

    def with_all_columns(self) -> Contraction:
        """Counts every axis that only `b` has among the columns, for a schedule whose columns need not be adjacent."""
        batch = tuple(axis for axis in self.batch if axis in self.a.variables)
        return replace(self, batch=batch, columns=(*(axis for axis in self.batch if axis not in batch), *self.columns))

    def in_steps_of(self, terms: int) -> Contraction:
        """The same contraction, with its innermost reduction axis split so that the inner part has so many terms."""
        *outer, last = self.reduction.axes
        if last.extent == terms:
            return self
        step, term = Axis(f"{last.name}_step", last.extent // terms), Axis(last.name, terms)
        at: dict[Var, Size] = {last: step * terms + term}
        a, b = substitute(self.a, at), substitute(self.b, at)
        reduction = Reduce("add", (*outer, step, term), a * b)
        compute = replace(self.compute, value=replace_all(self.compute.value, {self.reduction: reduction}))
        return replace(self, compute=compute, reduction=reduction, a=a, b=b)

    def __str__(self) -> str:
        return f"[{self.m}, {self.k}] by [{self.k}, {self.n}] product"


def contraction_of(stage: LoopFunction) -> Contraction | None:
    """A sum of products counts only if its op pattern says that it reuses its operands."""
    return analyse(stage.compute) if stage.compute and pattern_of(stage) == OpPattern.OUT_FUSABLE else None


@lru_cache(maxsize=1 << 10)
def analyse(compute: Compute) -> Contraction | None:
    if compute.reduction is None or not (pair := factors(compute)):
        return None
    *others, column = [axis for axis in compute.axes if axis.extent != 1] or [Axis("none", 1)]
    a, b = sorted(pair, key=lambda factor: column in factor.variables)
    if column in a.variables or column not in b.variables:
        return Contraction(compute, compute.reduction, *pair, compute.axes, (), ())
    batch = tuple(axis for axis in others if axis in b.variables)
    return Contraction(compute, compute.reduction, a, b, batch, tuple(x for x in others if x not in batch), (column,))


def stored(factor: Expr) -> Expr:
    """The factor as it is before it is widened."""
    return factor.value if isinstance(factor, Cast | Bfloat) else factor
