"""A product of two dequantised tensors is a product of their integers, scaled afterwards. QDQ models spell it so.

    sum((float(x[k] - zx) * sx) * (float(w[k, j] - zw[j]) * sw[j]))
    becomes  float(sum((x[k] - zx) * (w[k, j] - zw[j]))) * (sx * sw[j])

The sum is then exact. A border of zeros round the dequantised tensor becomes one of the zero point round the integers.
"""

from collections.abc import Iterator
from typing import NamedTuple

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Buffer, Cast, Const, Expr, Guard, Load, cast, const, guard
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.lower.contraction import contraction_of
from compiler.lower.fusion.inlining import Use
from compiler.lower.op_patterns import factors, has_window
from compiler.lower.segments import Segment, with_provenance
from compiler.ops.quantization import BYTES

_MOST_TERMS = (1 << 31) // 255**2  # A sum of this many products of bytes cannot overflow.


class Centred(NamedTuple):
    """An 8-bit `element` minus its `zero` point, which is an int32."""

    element: Load
    zero: Expr

    @classmethod
    def of(cls, value: Expr) -> "Centred | None":
        match value:
            case Apply("sub", (Cast(Load() as x, DType.INT32), zero)) if x.dtype in BYTES:
                return cls(x, zero)
            case Cast(Load() as x, DType.INT32) if x.dtype in BYTES:
                return cls(x, const(0, DType.INT32))
        return None

    @property
    def value(self) -> Expr:
        return cast(self.element, DType.INT32) - self.zero


class _Factor(NamedTuple):
    """A dequantised factor, as `steps * scale`. It no longer needs the `bypassed` stages, but needs the `pads`."""

    steps: Centred
    scale: Expr
    bypassed: tuple[LoopFunction, ...] = ()
    pads: tuple[LoopFunction, ...] = ()


def sum_integers(segment: Segment) -> Segment:
    producers = {stage.outputs[0]: stage for stage in segment.stages if stage.compute}
    stages: dict[Buffer | LoopFunction, LoopFunction] = {}
    for stage in segment.stages:
        *pads, last = _rewritten(stage, producers, segment)
        stages |= {pad.outputs[0]: pad for pad in pads} | {last: last}
    return segment.of(list(stages.values())).pruned()


def is_pooled(use: Use) -> bool:
    """This is a policy of the inliner. A pool dequantises each byte that it loads, so the floats are never stored."""
    match use.compute.value, use.reader.compute:
        case Apply("mul", (Cast(whole, DType.FLOAT32), Const())), Compute() as reader if Centred.of(whole):
            return not use.is_folded and use.is_summed and has_window(reader) and factors(reader) is None
    return False


def _rewritten(stage: LoopFunction, producers: dict[Buffer, LoopFunction], segment: Segment) -> Iterator[LoopFunction]:
    if (found := contraction_of(stage)) and sizes.largest(found.k) <= _MOST_TERMS:
        a, b = (_factor(each, producers, segment) for each in factors(found.compute) or ())
        compute = found.compute
        if a and b and all(x.variables.isdisjoint(compute.summed) for f in (a, b) for x in (f.scale, f.steps.zero)):
            total = cast(Reduce("add", compute.summed, a.steps.value * b.steps.value), DType.FLOAT32)
            scaled = compute.replacing(found.reduction, total * (a.scale * b.scale))
            yield from (*a.pads, *b.pads)
            stage = with_provenance(stage.computing(scaled), *a.bypassed, *b.bypassed)
    yield stage


def _factor(value: Expr, producers: dict[Buffer, LoopFunction], segment: Segment) -> _Factor | None:
    """Follows a float back through its producers to the integers that it was dequantised from, if there are any."""
    match value:
        case Cast(whole, DType.FLOAT32) if (steps := Centred.of(whole)) is not None:
            return None if steps.element.children else _Factor(steps, const(1, DType.FLOAT32))
        case Apply("mul", (x, scale)):  # A scale for each row comes in a Mul of its own, after the dequantisation.
            found = _factor(x, producers, segment)
            return found and found._replace(scale=found.scale * scale)
        case Load() if (derived := segment.constants.derivation(value.buffer)) and derived.compute:
            return _factor(derived.compute.at(value.indices), producers, segment)
        case Load() if (stage := producers.get(value.buffer)) and (compute := stage.compute):
            if isinstance(compute.value, Guard):
                return _padded(value, stage, producers, segment)
            found = _factor(compute.at(value.indices), producers, segment)
            return found and found._replace(bypassed=(*found.bypassed, stage))
    return None


def _padded(load: Load, pad: LoopFunction, producers: dict[Buffer, LoopFunction], segment: Segment) -> _Factor | None:
    """Moves a border of zeros from the dequantised tensor to its integers."""
    match pad.compute:
        case Compute(target, axes, Guard(condition, Load() as inner, Const(0))):
            found = _factor(inner, producers, segment)
        case _:
            return None
    if not found or not (found.scale.variables | found.steps.zero.variables).isdisjoint(axes):
        return None
    element, zero = found.steps
    padded = Buffer(f"{target.buffer.name}~steps", element.dtype, target.buffer.shape)
    stage = pad.computing(Compute(padded[target.indices], axes, guard(condition, element, cast(zero, element.dtype))))
    return found._replace(steps=Centred(padded[load.indices], zero), pads=(*found.pads, stage))
