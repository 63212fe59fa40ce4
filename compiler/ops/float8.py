"""Rounds to the 8-bit floats by the rules of ONNX's Cast, which QuantizeLinear shares."""

import math

from compiler.ir.dtypes import DType
from compiler.ir.expr import Expr, cast, maximum, minimum, select
from compiler.ops.common import one_of, to_float32


def to_float8(value: Expr, dtype: DType, saturate: int, round_mode: str = "up") -> Expr:
    """With `saturate`, a value beyond the type's range becomes the nearest one within it. Without, it becomes infinite,
    or NaN in a type without infinities. Only float8_e8m0fnu heeds `round_mode`; the others round to nearest."""
    if value.dtype == dtype:
        return value
    x, low, high = to_float32(value), float(dtype.finfo.min), float(dtype.finfo.max)
    x = minimum(maximum(x, low), high) if saturate else x
    if dtype == DType.FLOAT8_E8M0FNU:
        x = select((x >= low) & (x <= high), _power_of_two(x, round_mode), math.nan)
    return cast(x, dtype)


def _power_of_two(x: Expr, round_mode: str) -> Expr:
    """Rounds a positive number to a power of two. In the mode `nearest`, a tie goes up."""
    below = to_float32(cast(x, DType.FLOAT8_E8M0FNU))
    if one_of("round_mode", round_mode, ["up", "down", "nearest"]) == "down":
        return below
    return select(x > below if round_mode == "up" else x >= below * 1.5, below * 2, below)
