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
        case Cast(Cast(x, narrow), wide) if (
            narrow.is_integer and wide.is_integer and _fits(x, narrow) and _fits(x, wide)
        ):
            return cast(x, wide)
        case Cast(Apply("sub", (Cast(x, DType.INT32), Const(zero))), DType.FLOAT32) if (
            _is_level(x) and abs(zero) < 1 << 16
        ):
            return x - zero if zero else x
    return node


def _fits(x: Expr, dtype: DType) -> bool:
    bounds = clamp_bounds(x)
    return bounds is not None and dtype.lowest <= bounds[0] and bounds[1] <= dtype.highest


def _is_level(x: Expr) -> bool:
    """Whether it is a small whole number in float32."""
    if x.dtype != DType.FLOAT32 or not (
        _fits(x, DType.INT16) and all(bound % 1 == 0 for bound in clamp_bounds(x) or ())
    ):
        return False
    match x.parts[0][0]:
        case Apply("less", (_, Apply("add", (Apply("rint"), Const(zero))))):
            return zero % 1 == 0
    return False
