"""Folds the constant scales on either side of a quantisation, so that it needs no division. A division takes as long
as all the rest of an epilogue.

After a sum of integers, the result is rounded as in QLinearConv, into which onnxruntime fuses the same nodes:

    rint((float(sum) * s[j] + bias[j]) / t)      becomes      rint(float(sum + bias[j] / s[j]) * (s[j] / t))

A sum of two dequantised bytes has only 65,536 cases. Its folded form is tried on them all, and is used only if it gives
the same integer in each:

    rint(((a - za) * sa + (b - zb) * sb) / t) + z      becomes      rint(a * (sa / t) + (b * (sb / t) + offset))
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product as every
from math import inf

import numpy as np

from compiler.ir import sizes
from compiler.ir.dtypes import Array, DType
from compiler.ir.evaluate import evaluate_at
from compiler.ir.expr import Apply, Cast, Const, Expr, apply, cast, const, index
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis
from compiler.ir.traverse import Rewriter, find, replace_all
from compiler.lower.algorithms.roundings import Quantisation
from compiler.lower.constants import Constants
from compiler.lower.segments import Segment
from compiler.lower.storage.tables import is_tabulable, table_of
from compiler.ops.quantization import BYTES

_ONE = const(1, DType.FLOAT32)
_MOST_RATIO = 2.0**8  # With ratios between this and its reciprocal, float64 holds each multiply-add exactly.
_OFFSET_UNIT = 2.0**-17  # The offsets that are tried are multiples of this, for the same reason.
_MOST_BIAS = 1 << 24


def fold_scales(segment: Segment) -> Segment:
    rewriter = Rewriter(partial(_folded, constants=segment.constants))
    return segment.of([stage.rewritten(rewriter) if stage.compute else stage for stage in segment.stages])


def _folded(node: Expr, constants: Constants) -> Expr:
    match Quantisation.of(node):
        case (Apply("div", (real, Const(number) as step)), Const() as zero) if 0 < number < inf:
            found = _quantised(real, step, zero, constants)
        case (steps, Const() as zero):
            found = _of_bytes(steps, _ONE, zero)
        case _:
            return node
    return found.value if found else node


def _quantised(real: Expr, step: Expr, zero: Expr, constants: Constants) -> Quantisation | None:
    """Quantising keeps the order of numbers, so a Relu or a Clip before it can be applied to the steps."""
    match real:
        case Apply("max" | "min" as op, (x, Const() as bound)) if inner := _quantised(x, step, zero, constants):
            moved = cast(zero, DType.FLOAT32) - cast(inner.zero, DType.FLOAT32)
            return inner._replace(steps=apply(op, inner.steps, apply("rint", bound / step) + moved))
    steps = _of_sum(real, step, constants)
    return _of_bytes(real, step, zero) if steps is None else Quantisation(steps, zero)


# Sums of integers


def _of_sum(real: Expr, step: Expr, constants: Constants) -> Expr | None:
    match real:
        case Apply("mul", (Cast(total), scale)) if _is_scaled_sum(total, scale, constants):
            return cast(total, DType.FLOAT32) * (scale / step)
        case Apply("add", (Apply("mul", (Cast(total), scale)), bias)) | Apply(
            "add", (bias, Apply("mul", (Cast(total), scale)))
        ) if _is_scaled_sum(total, scale, constants) and is_tabulable(bias / scale, constants):
            whole = apply("rint", bias / scale)
            is_whole = (abs(whole) < _MOST_BIAS) & apply("equal", whole * scale, bias)
            if _leaves_room(total) and table_of(is_whole, constants).all():
                return cast(total + cast(whole, DType.INT32), DType.FLOAT32) * (scale / step)
            return cast(total, DType.FLOAT32) * (scale / step) + bias / step
    return None


def _is_scaled_sum(total: Expr, scale: Expr, constants: Constants) -> bool:
    return total.dtype == DType.INT32 and bool(find(total, Reduce)) and is_tabulable(scale, constants)


def _leaves_room(total: Expr) -> bool:
    """Whether adding a bias cannot overflow a sum of products of bytes."""
    return all(sizes.largest(sizes.product(x.shape)) * 255**2 + _MOST_BIAS < 1 << 31 for x in find(total, Reduce))


# Sums of bytes


def _of_bytes(real: Expr, step: Expr, zero: Expr) -> Quantisation | None:
    given = Quantisation(real / step, zero)
    if (terms := _linear(given.steps + cast(zero, DType.FLOAT32))) is None:
        return None
    offset, operands = terms.pop(_ONE, 0), list(terms)
    is_moderate = all(1 / _MOST_RATIO <= abs(x) <= _MOST_RATIO for x in terms.values()) and abs(offset) < 1 << 17
    if not (is_moderate and 1 <= len(operands) <= 2):
        return None
    grid = np.ix_(*(np.arange(x.dtype.lowest, x.dtype.highest + 1) for x in operands))
    axes = [Axis(f"byte{n}", 256) for n, _ in enumerate(operands)]
    on_grid = replace_all(given.value, {x: cast(index(axis), x.dtype) for x, axis in zip(operands, axes)})
    wanted = evaluate_at(on_grid, dict(zip(axes, grid)))
    for *ratios, constant in _neighbours(list(terms.values()), offset):
        if all(np.array_equal(x, wanted) for x in _levels(grid, ratios, constant, zero.dtype)):
            steps: Expr = const(constant, DType.FLOAT32)
            for x, ratio in zip(operands, ratios):
                steps = apply("fma", cast(x, DType.FLOAT32), ratio, steps)
            return Quantisation(steps, const(0, zero.dtype))
    return None


def _linear(value: Expr) -> dict[Expr, float] | None:
    """The value as a sum of bytes with their coefficients, apart from rounding. The constant term is that of `_ONE`."""
    match value:
        case Const(number):
            return {_ONE: number}
        case Cast(x, DType.INT32 | DType.FLOAT32):
            return {x: 1.0} if x.dtype in BYTES else _linear(x)
        case Apply("mul" | "div" as op, (x, Const(number))) if number and (terms := _linear(x)):
            return {key: factor * number if op == "mul" else factor / number for key, factor in terms.items()}
        case Apply("add" | "sub" as op, (x, y)) if (left := _linear(x)) and (right := _linear(y)):
            sign = 1 if op == "add" else -1
            return {key: left.get(key, 0) + sign * right.get(key, 0) for key in left | right}
    return None


def _neighbours(ratios: Sequence[float], offset: float) -> Iterator[list[float]]:
    """Coefficients in float32 that lie round the exact ones, the nearest first. They settle near ties differently."""
    nearest = np.array([*ratios, round(offset / _OFFSET_UNIT) * _OFFSET_UNIT], np.float32)
    units = np.abs(np.spacing(nearest))
    units[-1] = max(units[-1], _OFFSET_UNIT)
    for moves in sorted(every(*[range(-1, 2)] * len(ratios), range(-3, 4)), key=lambda moves: sum(map(abs, moves))):
        yield (nearest + units * np.array(moves, np.float32)).tolist()


def _levels(grid: Sequence[Array], ratios: Sequence[float], offset: float, dtype: DType) -> Iterator[Array]:
    """The folded form's results, first on a CPU that fuses each multiply-add, and then on one that does not."""
    for product_type in np.float64, np.float32:
        steps = np.array(offset, np.float32)
        for x, ratio in zip(grid, ratios):
            steps = np.add((x * ratio).astype(product_type), steps).astype(np.float32)
        yield np.clip(np.rint(steps), dtype.lowest, dtype.highest)
