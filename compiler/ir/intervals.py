"""The range of float arithmetic on sizes, such as `floor(height * 0.7)`, which no formula of integers can express."""

import math
import operator
from collections.abc import Callable
from itertools import product

from compiler.ir import sizes
from compiler.ir.expr import Apply, Cast, Const, Expr, Index

Interval = tuple[float, float]

_ROUNDING = 1e-3  # This allows for the rounding of a step, even in float16.
_EVERYTHING = -math.inf, math.inf

# Each of these is at its least and its greatest where its operands are at their ends.
_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "max": max,
    "min": min,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "sqrt": lambda x: math.sqrt(max(x, 0)),
}


def interval(value: Expr) -> Interval:
    """Returns numbers that the value lies between. They are infinite if it depends on data."""
    match value:
        case Const(number):
            return number, number
        case Index(size):
            return sizes.bounds(size)
        case Cast(inner, dtype) if dtype.is_float:
            return _widened(interval(inner))
        case Cast(inner, dtype) if dtype.is_integer:
            low, high = interval(inner)
            return (min(low, 0), max(high, 0)) if dtype.lowest < low and high < dtype.highest else _EVERYTHING
        case Apply(op, args) if op in _MONOTONIC and value.dtype.is_float:
            ends = list(map(interval, args))
            if all(math.isfinite(end) for pair in ends for end in pair) and (op != "div" or math.prod(ends[1]) > 0):
                corners = [_MONOTONIC[op](*corner) for corner in product(*ends)]
                return _widened((min(corners), max(corners)))
    return _EVERYTHING


def limit_of(value: Expr) -> int | None:
    """Returns a whole number that the value cannot exceed, or None if it depends on data or on an open size."""
    _, high = interval(value)
    is_open = any(isinstance(var, sizes.OpenDim) for var in value.variables)
    return math.ceil(high) if math.isfinite(high) and not is_open else None


def _widened(ends: Interval) -> Interval:
    low, high = ends
    return low - abs(low) * _ROUNDING, high + abs(high) * _ROUNDING
