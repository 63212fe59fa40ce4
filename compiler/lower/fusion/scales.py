"""Takes a constant scale out of a product's factor, where the scale would otherwise be a stage of its own.

    t[m, k] = x[m, k] * 0.35;  y[m, n] = sum(t[m, k] * z[k, n])
    becomes  y[m, n] = sum(x[m, k] * z[k, n]) * 0.35

PyTorch's exporter scales attention's queries and keys in this way. It takes stages with flat buffers.
"""

from compiler.ir.expr import Apply, Const, Expr, Load
from compiler.ir.loops import LoopFunction
from compiler.ir.reductions import Reduce
from compiler.lower.contraction import contraction_of
from compiler.lower.fusion.inlining import Use, inline
from compiler.lower.segments import Segment

_MOST_SCALE = 1 << 8  # A more extreme scale may be what keeps the sum within the range of its type.


def hoist_scales(segment: Segment) -> Segment:
    def is_scaled_factor(use: Use) -> bool:
        c = contraction_of(use.reader)
        return bool(c and use.is_only and {*use.loads} <= {c.a, c.b} and _split(use.compute.value)[1] != 1)

    inlined = inline(segment, is_scaled_factor, is_flat=True)
    return inlined.of(list(map(_hoisted, inlined.stages)))


def _hoisted(stage: LoopFunction) -> LoopFunction:
    if not (c := contraction_of(stage)):
        return stage
    (a, first), (b, second) = _split(c.a), _split(c.b)
    if (a, b) == (c.a, c.b):
        return stage
    total = Reduce("add", c.reduction.axes, a * b) * (first * second)
    return stage.computing(c.compute.replacing(c.reduction, total))


def _split(factor: Expr) -> tuple[Expr, float]:
    """A load of floats and its scale, or else the factor and 1."""
    match factor:
        case Apply("mul", (Load() as load, Const(scale)) | (Const(scale), Load() as load)):
            if load.dtype.is_float and not load.children and 1 / _MOST_SCALE <= abs(scale) <= _MOST_SCALE:
                return load, scale
    return factor, 1
