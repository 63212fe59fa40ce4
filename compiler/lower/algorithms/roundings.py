"""Drops the conversions between a quantisation and what fusion has put after it. The result is the same to the bit.

    float(int32(uint8(clamp(rint(x) + 7, 0, 255))) - 7)      becomes      (clamp(x, -7, 248) + shifter) - shifter

The shifter is so large that adding it rounds to a whole number.
"""

from typing import NamedTuple

from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Cast, Const, Expr, cast, const, select
from compiler.ir.guards import clamp_bounds
from compiler.ir.traverse import Rewriter
from compiler.lower.segments import Segment
from compiler.ops.quantization import saturated

_SHIFTER = 1.5 * 2**23


class Quantisation(NamedTuple):
    """The float32 `steps`, rounded, added to the `zero` point, and clamped to the zero point's integer type."""

    steps: Expr
    zero: Expr

    @classmethod
    def of(cls, value: Expr) -> "Quantisation | None":
        if not (isinstance(value, Cast) and value.dtype.is_integer and value.dtype.bytes <= 2):
            return None
        match value.value.parts[0][0] if clamp_bounds(value.value) else None:
            case Apply("less", (_, Apply("add", (Apply("rint", (steps,)), zero)))) if steps.dtype == DType.FLOAT32:
                found = cls(steps, cast(zero.value if isinstance(zero, Cast) else zero, value.dtype))
                return found if found.value is value else None
        return None

    @property
    def value(self) -> Expr:
        return saturated(self.steps, self.zero)


def skip_conversions(segment: Segment) -> Segment:
    """The second rewriter would hide the quantisations that the first looks for."""
    first, second = Rewriter(_after_quantisation), Rewriter(_after_clamp)
    return segment.of([x.rewritten(first).rewritten(second) if x.compute else x for x in segment.stages])


def _after_quantisation(node: Expr) -> Expr:
    match node:
        case Cast(Apply("sub", (Cast(x, DType.INT32), Const(origin))), DType.FLOAT32) if abs(origin) < 1 << 16:
            return _in_floats(x, origin, otherwise=node)
        case Cast(Cast(x, DType.INT32), DType.FLOAT32) | Cast(x, DType.FLOAT32):
            return _in_floats(x, 0, otherwise=node)
        case Cast(Apply("add", (Cast(x, DType.INT16), Const(shift))), dtype) if found := Quantisation.of(x):
            # A dot product has asked for bytes of the other sign, which is the same as another zero point.
            if (dtype.lowest, dtype.highest) == (x.dtype.lowest + shift, x.dtype.highest + shift):
                return saturated(found.steps, cast(cast(found.zero, DType.INT16) + shift, dtype))
    return node


def _in_floats(x: Expr, origin: float, otherwise: Expr) -> Expr:
    """`x - origin` as a float32, if `x` is a quantisation with a known zero point."""
    match Quantisation.of(x):
        case (steps, Const(zero)):
            low, high = (const(end - zero, DType.FLOAT32) for end in (x.dtype.lowest, x.dtype.highest))
            raised = select(steps > low, steps, low)  # This also turns NaN into the lowest level.
            return (select(raised < high, raised, high) + _SHIFTER) - (_SHIFTER - zero + origin)
    return otherwise


def _after_clamp(node: Expr) -> Expr:
    match node:
        case Cast(Cast(x, narrow), wide) if _fits(x, narrow) and _fits(x, wide):
            return cast(x, wide)
    return node


def _fits(x: Expr, dtype: DType) -> bool:
    """Whether the type is an integer one, and `x` is clamped to a range within it."""
    bounds = clamp_bounds(x)
    return dtype.is_integer and bounds is not None and dtype.lowest <= bounds[0] and bounds[1] <= dtype.highest
