"""Keeping indices inside their tensors."""

from collections.abc import Iterable
from functools import reduce

from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Expr, below, cast, check, non_negative, select, trusted_index
from compiler.ir.sizes import Size


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, conditions, TRUE)  # type: ignore[arg-type]


def inside(indices: Iterable[Size], shape: Iterable[Size]) -> Expr:
    """Whether an element lies in a tensor of that shape."""
    return all_of(non_negative(i) & below(i, extent) for i, extent in zip(indices, shape, strict=True))


def checked_index(value: Expr, extent: Size) -> Size:
    """An integer value as an index. A negative one counts from the end, and one out of bounds ends the run."""
    wide = cast(value, DType.INT64)
    wrapped = select(wide < 0, wide + extent, wide)
    return trusted_index(check((wrapped >= 0) & (wrapped < extent), wrapped, "an index is out of bounds"), extent)
