"""Running totals along an axis."""

import math
from collections.abc import Callable, Sequence

from compiler.ir.expr import Buffer, Expr, apply, const, equal, maximum, select
from compiler.ir.sizes import Size
from compiler.ir.tensor import declare, procedure
from compiler.ops.common import axis_of, single_size
from compiler.ops.registry import operator

Combine = Callable[[Expr, Expr], Expr]


def accumulated(
    x: Buffer, along: int, combine: Combine, identity: float, *, exclusive: bool = False, reverse: bool = False
) -> Buffer:
    """Computes running totals along an axis. The later axes advance together, so that memory is visited in order."""
    y, extent, inner_shape = declare(x.dtype, x.shape), x.shape[along], x.shape[along + 1 :]
    with procedure(y) as b, b.tasks("outer", x.shape[:along]) as outer:
        totals = b.allocate("totals", x.dtype, inner_shape)
        with b.loops("inner", inner_shape) as inner:
            b.store(totals[inner], const(identity, x.dtype))
        with b.loop("step", extent) as step, b.loops("inner", inner_shape) as inner:
            at = (*outer, extent - 1 - step if reverse else step, *inner)
            earlier = b.local("earlier", totals[inner])
            b.store(totals[inner], combine(earlier, x[at]))
            b.store(y[at], earlier if exclusive else totals[inner])
    return y


def _cumulative(name: str, combine: Combine, identity: int) -> None:
    @operator(name)
    def define(x: Buffer, *, axis: Sequence[Size] | Size, exclusive: int = 0, reverse: int = 0) -> Buffer:
        along = axis_of(single_size(axis), x.rank)
        return accumulated(x, along, combine, identity, exclusive=bool(exclusive), reverse=bool(reverse))


_cumulative("CumSum", Expr.__add__, 0)
_cumulative("CumProd", Expr.__mul__, 1)


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Buffer, *, axis: int = 0) -> Buffer:
    def log_add_exp(a: Expr, b: Expr) -> Expr:
        gap = select(equal(a, b), 0, abs(a - b))  # The difference of equal infinities would be NaN.
        return maximum(a, b) + apply("log1p", apply("exp", -gap))

    return accumulated(x, axis_of(axis, x.rank), log_add_exp, -math.inf)
