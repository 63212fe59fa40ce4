"""Drops the conversions between a quantisation and what fusion has put after it. The result is the same to the bit.

float(int32(uint8(clamp(rint(x) + 7, 0, 255))) - 7)      becomes      clamp(rint(x) + 7, 0, 255) - 7
"""

from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Cast, Const, Expr, cast
from compiler.ir.guards import clamp_bounds
from compiler.ir.traverse import Rewriter
from compiler.lower.segments import Segment


def skip_conversions(segment: Segment) -> Segment:
    rewriter = Rewriter(_shorter)
    return segment.of([stage.rewritten(rewriter) if stage.compute else stage for stage in segment.stages])


def _shorter(node: Expr) -> Expr:
    match node:
        case Cast(Cast(x, narrow), wide) if _fits(x, narrow) and _fits(x, wide):
            return cast(x, wide)
        case Cast(Apply("sub", (Cast(x, DType.INT32), Const(zero))), DType.FLOAT32) if _is_level(x):
            return node if abs(zero) >= 1 << 16 else x - zero if zero else x
    return node


def _fits(x: Expr, dtype: DType) -> bool:
    """Whether the type is an integer one, and `x` is clamped to a range within it."""
    bounds = clamp_bounds(x)
    return dtype.is_integer and bounds is not None and dtype.lowest <= bounds[0] and bounds[1] <= dtype.highest


def _is_level(x: Expr) -> bool:
    """Whether `x` is a small whole number in float32, as a quantisation level is before it is cast."""
    if x.dtype != DType.FLOAT32 or not _fits(x, DType.INT16) or any(bound % 1 for bound in clamp_bounds(x) or ()):
        return False
    match x.parts[0][0]:
        case Apply("less", (_, Apply("add", (Apply("rint"), Const(zero))))):
            return zero % 1 == 0
    return False
