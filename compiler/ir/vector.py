"""Expressions of several lanes, which only schedules and intrinsics make. A vector of bool is a mask."""

from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import DType
from compiler.ir.expr import Derived, Expr, Load, OnExpr, OnSize
from compiler.ir.sizes import Axis, Var


@dataclass(frozen=True, eq=False, repr=False)
class Splat(Derived):
    value: Expr
    width: int

    @cached_property
    def lanes(self) -> int:
        return self.width


def broadcast(value: Expr, lanes: int) -> Expr:
    """A vector with the scalar in each lane. For one lane, that is the scalar itself."""
    return Splat(value, lanes) if lanes > 1 else value


@dataclass(frozen=True, eq=False, repr=False)
class VectorLoad(Derived):
    """A load of `width` consecutive elements, starting at `first`."""

    first: Load
    width: int

    @cached_property
    def lanes(self) -> int:
        return self.width

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        first = expr(self.first)
        assert isinstance(first, Load)
        return VectorLoad(first, self.width)


def load_lanes(first: Load, lanes: int) -> Expr:
    return VectorLoad(first, lanes) if lanes > 1 else first


@dataclass(frozen=True, eq=False, repr=False)
class PerLane(Derived):
    """A vector that is filled one lane at a time. Inside it, a vector `Local` stands for that lane of itself."""

    lane: Axis
    value: Expr

    @cached_property
    def lanes(self) -> int:
        return sizes.largest(self.lane.extent)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.value.variables - {self.lane}


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Derived):
    """The lanes of a vector combined into a scalar."""

    op: str
    vector: Expr
    lanes = 1


@dataclass(frozen=True, eq=False, repr=False)
class Quantised(Expr):
    """One vector of bytes from 1, 2 or 4 `registers` of float32. Each lane is rounded to even, added to the scalar
    `zero` point, and clamped to the type. NaN becomes the lowest value."""

    registers: tuple[Expr, ...]
    zero: Expr
    dtype: DType

    @cached_property
    def lanes(self) -> int:
        return sum(register.lanes for register in self.registers)

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return Quantised(tuple(map(expr, self.registers)), expr(self.zero), self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Repeated(Derived):
    """A vector that repeats a `group` of consecutive elements `times` times."""

    group: VectorLoad
    times: int

    @cached_property
    def lanes(self) -> int:
        return self.group.width * self.times

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        group = expr(self.group)
        assert isinstance(group, VectorLoad)
        return Repeated(group, self.times)


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Derived):
    """Adds to each lane of `sums` the dot product of the narrow lanes of `a` and `b` there. uint16 means bfloat16."""

    sums: Expr
    a: Expr
    b: Expr

    @cached_property
    def lanes(self) -> int:
        return self.sums.lanes

    def _dtype(self) -> DType:
        return self.sums.dtype


@dataclass(frozen=True, eq=False, repr=False)
class MatrixDot(Derived):
    """Adds to the lane `2 i + j` of four `sums` the dot product of the half `i` of `a` and the half `j` of `b`."""

    sums: Expr
    a: Expr
    b: Expr
    lanes = 4

    def _dtype(self) -> DType:
        return self.sums.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Joined(Derived):
    """Two vectors of the same type, one after the other."""

    low: Expr
    high: Expr

    @cached_property
    def lanes(self) -> int:
        return 2 * self.low.lanes


@dataclass(frozen=True, eq=False, repr=False)
class Half(Derived):
    """The first half of a vector's lanes if `number` is 0, and the second if it is 1."""

    whole: Expr
    number: int

    @cached_property
    def lanes(self) -> int:
        return self.whole.lanes // 2


@dataclass(frozen=True, eq=False, repr=False)
class PairSums(Derived):
    """A vector of half as many lanes, each the sum of two neighbouring ones."""

    whole: Expr

    @cached_property
    def lanes(self) -> int:
        return self.whole.lanes // 2
