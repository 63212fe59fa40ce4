"""Range. Its start, limit and step may each be a number, a size, or a float that only a run knows."""

import math
from collections.abc import Sequence

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, as_expr, cast, equal, maximum, non_negative
from compiler.ir.intervals import limit_of
from compiler.ir.sizes import Size, Term
from compiler.ir.tensor import compute, new_dim, read_size, require
from compiler.ops.common import single, working_type
from compiler.ops.registry import operator

Number = Size | float | Expr


@operator("Range", moves_data=True)
def range_of(*, start: Number, limit: Number, delta: Number, dtypes: Sequence[DType], stash_type: int = 1) -> Buffer:
    start, limit, delta = single(start), single(limit), single(delta)
    require(delta != 0, "delta cannot be 0")
    finite = all(isinstance(each, Term | Expr) or math.isfinite(each) for each in (start, limit, delta))
    require(finite, f"a range from {start} to {limit} by {delta} has no end")
    dtype = dtypes[0]
    wide = working_type(dtype) if dtype.is_float else dtype
    count = _count(start, limit, delta)
    return compute([count], lambda i: cast(as_expr(i[0], wide) * _as(delta, wide) + _as(start, wide), dtype))


def _as(number: Number, dtype: DType) -> Expr:
    return cast(number, dtype) if isinstance(number, Expr) else as_expr(number, dtype)


def _count(start: Number, limit: Number, delta: Number) -> Size:
    if isinstance(start, float) and isinstance(limit, float) and isinstance(delta, float):
        steps = (limit - start) / delta
        require(math.isfinite(steps), f"a range from {start} to {limit} by {delta} has no end")
        return max(math.ceil(steps), 0)
    if isinstance(delta, Term):
        require(non_negative(delta - 1) | non_negative(-delta - 1), f"delta cannot be 0, but is {delta}")
    first, last, step = map(_whole, (start, limit, delta))
    if first is None or last is None or step is None:
        return _counted_in_each_run(start, limit, delta)
    if isinstance(step, int):
        return sizes.greatest(sizes.ceil_divide(last - first if step > 0 else first - last, abs(step)), 0)
    # The ceiling is written as a negated floor, so that a span of `n * step` simplifies to exactly `n` steps.
    span = (last - first) * sizes.clamp(step, -1, 1)
    return sizes.greatest(-(-span // sizes.greatest(step, -step)), 0)


def _whole(number: Number) -> Size | None:
    if isinstance(number, float):
        return int(number) if number.is_integer() else None
    return None if isinstance(number, Expr) else number


def _counted_in_each_run(start: Number, limit: Number, delta: Number) -> Size:
    """Has each run compute the count. With fractions it depends on rounding, which no formula of sizes can express."""
    first, last, step = (_as(each, DType.FLOAT64) for each in (start, limit, delta))
    if isinstance(delta, Expr):
        require(~equal(step, 0), "delta cannot be 0")
    count = maximum(apply("ceil", (last - first) / step), 0)
    # A step that is a size is at least 1, although its range may hold 0.
    most = maximum(last - first, first - last) if isinstance(delta, Term) else count
    return read_size(count, new_dim(limit_of(most)))
