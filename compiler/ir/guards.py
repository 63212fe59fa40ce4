"""Keeping indices inside their tensors, and values inside their ranges."""

from collections.abc import Iterable
from functools import reduce

from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Apply, Const, Expr, Select, below, cast, check, non_negative, select, trusted_index
from compiler.ir.sizes import Size
from compiler.ir.vector import Splat


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, conditions, TRUE)  # type: ignore[arg-type]


def inside(indices: Iterable[Size], shape: Iterable[Size]) -> Expr:
    """Whether the element at `indices` lies in a tensor of that shape."""
    return all_of(non_negative(i) & below(i, extent) for i, extent in zip(indices, shape, strict=True))


def checked_index(value: Expr, extent: Size) -> Size:
    """An integer value as an index. A negative one counts from the end, and one out of bounds ends the run."""
    wide = cast(value, DType.INT64)
    wrapped = select(wide < 0, wide + extent, wide)
    return trusted_index(check((wrapped >= 0) & (wrapped < extent), wrapped, "an index is out of bounds"), extent)


def clamp_bounds(value: Expr) -> tuple[float, float] | None:
    """The two constants that `value` is clamped between, if it is a clamp that also turns NaN into a number."""
    match value:
        case Select(Apply("less", (low, x)), Select(Apply("less", (y, high)), z, ceiling), floor):
            ends = [end.value if isinstance(end, Splat) else end for end in (low, high)]
            numbers = [end.value for end in ends if isinstance(end, Const)]
            if x is y is z and low is floor and high is ceiling and len(numbers) == 2:
                return min(numbers), max(numbers)
    return None
