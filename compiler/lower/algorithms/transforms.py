"""What a fast convolution is written in: small constant matrices, and the plain sum that it stands for."""

from dataclasses import dataclass

from compiler.ir.cached import cached_property
from compiler.ir.dtypes import DType
from compiler.ir.expr import Derived, Expr, OnExpr, OnSize
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, Var

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Entry(Expr):
    """An element of the matrix. It stands only in `sum(entry * (entry * ... x))`, with a summed axis for its column."""

    matrix: Matrix
    row: Size
    column: Size
    dtype: DType

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return Entry(self.matrix, size(self.row), size(self.column), self.dtype)

    def _spell(self) -> str:
        return f"matrix{len(self.matrix)}x{len(self.matrix[0])}[{self.row}, {self.column}]"


@dataclass(frozen=True, eq=False, repr=False)
class Shortcut(Derived):
    """The sum of `term` over `axes`, which `fast` gives too but for rounding.

    `fast` is a transform, which mixes the values of a whole tile. A schedule computes the plain sum in its place
    wherever that has lost too many digits. It weighs the squares of its results by `weight`, so that a filter with
    large weights does not hide what the others lose."""

    fast: Expr
    axes: tuple[Axis, ...]
    term: Expr
    weight: Expr

    @property
    def plain(self) -> Reduce:
        return Reduce("add", self.axes, self.term)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.fast.variables | self.plain.variables | self.weight.variables

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return Shortcut(expr(self.fast), self.axes, expr(self.term), expr(self.weight))

    def _spell(self) -> str:
        return f"shortcut({self.fast}, for {self.plain})"
