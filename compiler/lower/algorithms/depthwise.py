"""Multiplies the bytes of a depthwise convolution in 16 bits, with its weights ready in a table.

    sum((x[y + k, c] - zx) * (w[c, k] - zw[c]))      becomes      sum(short_mul(x[y + k, c] - zx, table[c, k]))

Each lane has a channel of its own, whose terms lie a pixel apart. To bring four of them together would take about as
many instructions as it saves. So each term takes a dot product of int16, in which the other half is zero.
"""

from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Const, Expr, apply
from compiler.ir.loops import LoopFunction
from compiler.ir.reductions import Reduce
from compiler.lower.constants import Constants
from compiler.lower.contraction import contraction_of, stored
from compiler.lower.segments import Segment
from compiler.lower.storage.tables import is_tabulable, tabulated
from compiler.ops.quantization import BYTES


def multiply_in_halves(segment: Segment) -> Segment:
    return segment.of([_rewritten(stage, segment.constants) for stage in segment.stages])


def _rewritten(stage: LoopFunction, constants: Constants) -> LoopFunction:
    c = contraction_of(stage)
    if not c or c.columns or not (_is_short(c.a) and _is_short(c.b) and is_tabulable(c.b, constants)):
        return stage
    total = Reduce("add", c.reduction.axes, apply("short_mul", c.a, tabulated(c.b & 0xFFFF, constants)))
    return stage.computing(c.compute.replacing(c.reduction, total))


def _is_short(x: Expr) -> bool:
    """Whether it is an int32 that holds a byte, or the difference of two."""
    terms = x.args if isinstance(x, Apply) and x.op == "sub" else (x,)
    is_byte = (abs(each.value) < 256 if isinstance(each, Const) else stored(each).dtype in BYTES for each in terms)
    return x.dtype == DType.INT32 and all(is_byte)
