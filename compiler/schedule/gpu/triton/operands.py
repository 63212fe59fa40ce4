"""Which `tl.dot` multiplies two factors, and the factors as it takes them."""

from compiler.ir.dtypes import DType
from compiler.ir.expr import Cast, Const, Expr, Guard, guard, select
from compiler.schedule.common.config import Declined
from compiler.schedule.intrinsics import available, get
from compiler.schedule.intrinsics.block_dots import BlockDot
from compiler.spec import Precision
from compiler.target import GpuTarget

_ALLOWING_TF32 = ("tf32", "float16", "bfloat16")  # It has at least the digits of each, and the range of float32.
_SPLITTER = 2.0**13 + 1  # Veltkamp's method with this factor leaves 11 of float32's 24 significant bits.
_MOST_SPLIT = 2.0**114  # A larger number would overflow on the way. The hardware cuts its digits off instead.


def choose_dot(target: GpuTarget, precision: Precision, a: DType, b: DType) -> str:
    """The name of the fastest intrinsic for factors that are stored in these types, within the precision."""
    exact = a if a == b and a.is_half else DType.FLOAT32
    dots = {name: x for name, x in available(target).items() if isinstance(x, BlockDot) and x.operand == exact}
    allowed = [name for name, dot in dots.items() if dot.format != "tf32" or precision in _ALLOWING_TF32]
    if not allowed:
        raise Declined(f"no intrinsic of Triton for {exact} is registered")
    return min(allowed, key=lambda name: dots[name].cycles)


def dot_named(name: str) -> BlockDot:
    dot = get(name)
    assert isinstance(dot, BlockDot)
    return dot


def unwidened(factor: Expr) -> Expr:
    """The factor in 16 bits, if it is only widened from there. Otherwise it is the factor itself."""
    match factor:
        case Cast(half, DType.FLOAT32) if half.dtype.is_half:
            return half
        case Guard(condition, then, Const(0)) if (half := unwidened(then)) is not then:
            return guard(condition, half, 0)
    return factor


def as_operand(factor: Expr, dot: BlockDot) -> Expr:
    """Tensor cores cut off the digits that tf32 lacks, which would shrink every layer's result a little. So a factor
    is rounded to nearest first."""
    if dot.operand.is_half:
        return unwidened(factor)
    if dot.format != "tf32" or unwidened(factor) is not factor:
        return factor
    scaled = factor * _SPLITTER
    return select(abs(factor) < _MOST_SPLIT, scaled - (scaled - factor), factor)
