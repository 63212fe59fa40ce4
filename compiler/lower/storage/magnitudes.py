"""How large the values in a segment's buffers can be, by interval arithmetic on its fused stages.

Intervals alone lose every bound at a norm, which is just where a network regains one. So a quotient is also bounded by
its terms: `u / sqrt(sum(u * u) / n)` is at most `sqrt(n)`, and `e / sum(e)` at most 1. A product with weights is at
most its operand's bound times the largest sum of magnitudes in a column of the weights.

Nothing bounds a model's inputs, so nothing can be proved of a network without norms. The same walk therefore also makes
an **estimate**, for inputs of ordinary size and terms of random sign. An estimate may only choose between two right
ways to compute.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from compiler.ir import sizes
from compiler.ir.expr import Apply, Buffer, Cast, Check, Const, Expr, Guard, Index, Load, Local, Select
from compiler.ir.loops import LoopFunction
from compiler.ir.primitives import PRIMITIVES
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axes, Axis
from compiler.ir.traverse import find, replace
from compiler.lower.constants import Constants
from compiler.lower.contraction import stored
from compiler.lower.fusion.attention import TOTAL, attention_of
from compiler.lower.fusion.rows import row_formula
from compiler.lower.segments import Segment

_ORDINARY_INPUT = 512.0  # An estimate assumes inputs up to this, which covers pixels and most features.
_NEUTRAL_GAIN = 2.0  # Trained layers keep their scale, although their weights' norm alone may suggest up to this.
_RISING = {"sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "floor", "ceil", "rint", "atan"}


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, *values: float) -> "Range":
        return ANY if any(map(math.isnan, values)) else cls(min(values), max(values))

    @classmethod
    def within(cls, magnitude: float) -> "Range":
        return cls.of(-magnitude, magnitude)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def times(self, other: "Range") -> "Range":
        return Range.of(*(a * b if a and b else 0 for a in self for b in other))


ANY = Range(-math.inf, math.inf)


class Weights:
    """Measures constants. Both walks share one, since it takes a pass over each weight."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self.range, self.gains = cache(self._range), cache(self._gains)

    def _range(self, buffer: Buffer) -> Range:
        data = self._constants.value(buffer)
        return Range.of(float(data.min()), float(data.max())) if data.size else Range(0, 0)

    def _gains(self, load: Load, summed: Axes) -> tuple[float, float] | None:
        """The largest sum of magnitudes over `summed`, and the root of the mean sum of squares. It is None unless the
        load goes through its buffer at fixed strides."""
        axes = [*summed, *(var for var in load.variables if isinstance(var, Axis) and var not in summed)]
        strides = [step for axis in axes if isinstance(step := sizes.stride(load.offset, axis), int)]
        shape = [axis.extent for axis in axes if isinstance(axis.extent, int) and axis.extent]
        start = load.offset - sizes.total(axis * step for axis, step in zip(axes, strides))
        if not (len(axes) == len(strides) == len(shape) and isinstance(start, int)):
            return None
        data = np.abs(self._constants.value(load.buffer), dtype=np.float32).reshape(-1)[start:]
        view = np.lib.stride_tricks.as_strided(data, shape, [step * data.itemsize for step in strides])
        with np.errstate(over="ignore"):
            sums, squares = (x.sum(tuple(range(len(summed)))) for x in (view, np.square(view)))
            return float(sums.max()), math.sqrt(squares.mean(dtype=np.float64))


class Magnitudes:
    """Calling it gives the range of an expression that reads the segment's buffers. NaN is left out of account."""

    def __init__(self, segment: Segment, weights: Weights, *, is_estimate: bool) -> None:
        self._constants, self._weights, self._is_estimate = segment.constants, weights, is_estimate
        self._buffers: dict[Buffer, Range] = {}
        self._known: dict[Expr, Range] = {}
        for stage in segment.stages:
            if (value := self._formula(stage)) is not None:
                self._buffers[stage.outputs[0]] = self(value)

    def __call__(self, value: Expr) -> Range:
        if value not in self._known:
            self._known[value] = self._range(value)
        return self._known[value]

    def _formula(self, stage: LoopFunction) -> Expr | None:
        if attention := attention_of(stage):
            # The shares of a row add up to at most 1 where they are divided by their total.
            self._known[TOTAL] = Range(0, math.inf)
            is_mean = self._is_estimate or self(TOTAL * attention.scale).magnitude <= 1
            mean = Local(f"mean of {stage.outputs[0].name}", TOTAL.dtype, 1)
            self._known[mean] = Range.within(self(attention.value).magnitude) if is_mean else ANY
            return replace(attention.last.compute.value, attention.last.reduction, mean)
        formula = row_formula(stage.group) if stage.group else stage.compute
        return formula.value if formula else None

    def _range(self, value: Expr) -> Range:
        match value:
            case Const(number):
                return Range.of(number)
            case Index(size):
                return Range.of(sizes.typical(size)) if self._is_estimate else Range(*sizes.bounds(size))
            case Load(buffer):
                return self._loaded(buffer)
            case Cast(inner, dtype) if dtype.is_float:
                return self(inner)
            case Cast(inner, dtype) if dtype.is_integer and dtype.lowest <= self(inner).low <= self(inner).high:
                fits = self(inner).high <= dtype.highest
                return Range.of(*map(math.trunc, self(inner))) if fits else Range(dtype.lowest, dtype.highest)
            case Guard(_, inner, Const(fill)) if self._is_estimate and math.isinf(fill):
                return self(inner)  # A pool ignores its padding.
            case Select(_, then, otherwise) | Guard(_, then, otherwise):
                return Range.of(*self(then), *self(otherwise))
            case Check(_, inner) | Reduce("max" | "min", _, inner):
                return self(inner)
            case Reduce("add", axes, body) if value.dtype.is_float:
                return self._sum(axes, body)
            case Apply(op, args):
                found = self._applied(op, args)
                if value.dtype.lowest <= found.low and found.high <= value.dtype.highest:  # Integers may wrap around.
                    return found
        return Range(value.dtype.lowest, value.dtype.highest)

    def _loaded(self, buffer: Buffer) -> Range:
        if buffer in self._constants:
            return self._weights.range(buffer)
        most = _ORDINARY_INPUT if self._is_estimate else math.inf
        return self._buffers.get(buffer, Range(max(buffer.dtype.lowest, -most), min(buffer.dtype.highest, most)))

    def _sum(self, axes: Axes, body: Expr) -> Range:
        terms = sizes.product(sizes.extents(axes))
        count = sizes.typical(terms) if self._is_estimate else sizes.largest(terms)
        if not (isinstance(body, Apply) and body.op == "mul") or body.args[0] is body.args[1]:
            return self(body).times(Range(0, count))
        for operand, weight in body.args, body.args[::-1]:
            if (loads := find(weight, Load)) and all(load.buffer in self._constants for load in loads):
                gains = self._weights.gains(loads[0], axes) if stored(weight) is loads[0] else None
                if self._is_estimate:
                    return Range.within(self(operand).magnitude * max(gains[1] / _NEUTRAL_GAIN if gains else 1, 1))
                if gains:
                    return self(operand).times(Range.within(gains[0]))
        return self(body).times(Range(0, math.sqrt(count) if self._is_estimate else count))

    def _applied(self, op: str, args: tuple[Expr, ...]) -> Range:
        x, y = self(args[0]), self(args[-1])
        match op, args:
            case "add", _ if self._is_estimate:  # Otherwise each residual block would double the estimate.
                low = min(x.low, y.low) if max(x.low, y.low) < 0 else x.low + y.low
                return Range.of(low, max(x.high, y.high) if min(x.high, y.high) > 0 else x.high + y.high)
            case "add", _:
                return Range.of(x.low + y.low, x.high + y.high)
            case "sub", _:
                return Range.of(x.low - y.high, x.high - y.low)
            case "neg", _:
                return Range(-x.high, -x.low)
            case "abs", _:
                return Range(0, x.magnitude)
            case "max" | "min", _:
                return Range(*map(max if op == "max" else min, x, y))
            case "and", _ if y.low >= 0:
                return Range(0, y.high)
            case "mul", (a, b) if a is b:
                return Range(0, x.times(x).high)
            case "mul", (u, Apply("div", (Const(top), divisor))) if ratio := self._ratio(divisor, u):
                return Range.within(abs(top) / ratio)
            case "div", (u, divisor) if ratio := self._ratio(divisor, u):
                return Range.within(1 / ratio)
            case "mul", _:
                return x.times(y)
            case "div", (_, Apply("sqrt")) if self._is_estimate and 0 < y.high < math.inf:
                return x.times(Range(0, 1 / y.high))  # This is a norm, whose divisor grows with its operand.
            case "div", (dividend, _) if dividend.dtype.is_float and (y.low > 0 or y.high < 0):
                return x.times(Range.of(1 / y.low, 1 / y.high))
            case "exp_flushed", _:
                return Range(0, 1)
            case "sin" | "cos", _:
                return Range(-1, 1)
        if op not in _RISING:
            return ANY
        with np.errstate(all="ignore"):
            ends = np.array([max(x.low, 0) if op == "sqrt" else x.low, x.high], np.float64)
            return Range.of(*map(float, PRIMITIVES[op].evaluate(ends)))

    def _ratio(self, whole: Expr, part: Expr) -> float:
        """A number `c` for which `whole >= c * abs(part)` follows from the form of `whole`, or 0 if there is none."""
        match whole:
            case Reduce("add", _, term) if term is part:
                return float(self(part).low >= 0)
            case _ if whole is part:
                return float(self(part).low >= 0)
            case Apply("sqrt", (square,)):
                return math.sqrt(self._ratio(square, part * part))
            case Apply("div", (inner, Const(divisor))) if divisor > 0:
                return self._ratio(inner, part) / divisor
            case Apply("add" | "max", pair):
                return max((self._ratio(a, part) for a, b in (pair, pair[::-1]) if self(b).low >= 0), default=0)
        return 0
