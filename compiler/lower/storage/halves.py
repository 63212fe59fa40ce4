"""Stores what products and windows read in 16 bits, where the spec's `precision` is float16 or bfloat16.

    t[i] = relu(...)                      becomes        t[i] = float16(relu(...))
    y[n] = sum(t[k] * w[k, n])                           y[n] = sum(float32(t[k]) * float32(float16(w[k, n])))

Sums stay in float32, and so does all that no product reads, such as residual streams, masks and positions. bfloat16 has
the range of float32. For float16, `magnitudes` decides:

- A value that provably fits is stored narrow.
- A value that is estimated to fit is stored narrow if the target asks for that, behind a check that ends the run.
- Any other value stays in float32.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from compiler.ir import sizes
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Cast, Const, Expr, Guard, Load, Scope, cast, check
from compiler.ir.loops import Block, Compute, Group, LoopFunction, expressions
from compiler.ir.sizes import Axis
from compiler.ir.steps import Steps, map_stages
from compiler.ir.traverse import Rewriter, on_loads, walk
from compiler.lower.constants import Constants
from compiler.lower.contraction import analyse
from compiler.lower.op_patterns import OpPattern, factors, pattern_of
from compiler.lower.segments import Segment
from compiler.lower.storage.magnitudes import Magnitudes, Weights

OVERFLOW = "a value is too large for float16; compile with the precision bfloat16 or tf32"

_LARGEST = float(DType.FLOAT16.finfo.max)
_MOST_PROVED = 0.99 * _LARGEST  # The proof is in real numbers, and a kernel rounds on the way.
_LEAST = 2.0**-8  # If no value of a tensor is larger, much of it would be subnormal in float16, and lose digits.
_LEAST_TABLE_ROW = 32


def store_in_halves(segment: Segment, half: DType, *, is_eager: bool) -> Segment:
    """It takes grouped stages with flat buffers. If it `is_eager`, it also narrows on an estimate, and makes a narrow
    copy of an operand that must stay as it is, such as a model's input."""
    narrowing = _Narrowing(segment, half, is_eager)
    return segment.of([new for stage in segment.stages for new in narrowing.rewritten(stage)])


def store_rounded_weights(steps: Steps, constants: Constants) -> Steps:
    """Rounds at compile time the weights that `store_in_halves` has left to be rounded as they are read. This waits
    until the views of a tied weight are one constant, which then has one narrow copy."""

    def stored(node: Expr) -> Expr:
        match node:
            case Cast(Load(weight, at), half) if half.is_half and weight.dtype == DType.FLOAT32 and weight in constants:
                narrow = replace(weight, name=f"{weight.name}~{half}", dtype=half)
                constants.derive(_converting(weight, narrow))
                return narrow[at]
        return node

    return map_stages(steps, lambda stage: stage.rewritten(Rewriter(stored)))


class _Narrowing:
    def __init__(self, segment: Segment, half: DType, is_eager: bool) -> None:
        self._segment, self._half, self._is_eager = segment, half, is_eager
        self._weights = Weights(segment.constants)
        private = {stage.outputs[0] for stage in segment.stages if segment.is_private(stage)}
        read = (_moved_load(x) for stage in segment.stages for _, x in _factors(stage))
        self._narrowed = {x.buffer for x in read if x is not None and x.buffer in private and self._may_narrow(x)}
        self._copied: set[Buffer] = set()

    def rewritten(self, stage: LoopFunction) -> Iterator[LoopFunction]:
        """Yields the narrow copies that the stage is the first to need, and then the stage."""
        rounded: dict[Expr, Expr] = {x: self._rounded(x) for x in self._table_rows(stage) if self._fits(x)}
        for compute, factor in _factors(stage):
            load, c = _moved_load(factor), analyse(compute)
            is_tiled = bool(c and c.columns)
            if load is None:
                rounded |= {factor: self._rounded(factor)} if is_tiled and self._fits(factor) else {}
            elif load.buffer in self._segment.constants:
                rounded |= {load: self._rounded(load)} if self._fits(load) else {}
            elif load.buffer not in self._narrowed and self._is_eager and is_tiled and self._may_narrow(load):
                copy = replace(load.buffer, name=f"{load.buffer.name}~{self._half}", dtype=self._half)
                rounded[load] = cast(copy[load.indices], load.dtype)
                if copy not in self._copied:
                    self._copied.add(copy)
                    converting = _converting(load.buffer, copy, is_checked=not self._fits(load))
                    yield replace(converting, origins=stage.origins, rounds_to=self._half.value)

        result, touched = stage.outputs[0], self._narrowed.intersection(stage.params)
        if not (rounded or touched):
            yield stage
            return
        stage = stage.rewritten(Rewriter(lambda node: rounded.get(node, node))) if rounded else stage
        if result in touched:
            is_checked = not self._fits(result[0])
            stage = replace(stage, outputs=(self._narrow(result),), body=self._storing(stage.body, is_checked))
        widening = on_loads(lambda x: cast(self._narrow(x.buffer)[x.indices], x.dtype) if x.buffer in touched else x)
        yield replace(stage.rewritten(widening), rounds_to=self._half.value)

    def _table_rows(self, stage: LoopFunction) -> Iterator[Load]:
        """Yields the loads that take whole rows of a float32 table by index, as from an embedding."""
        for node in walk(*expressions(stage.body)) if stage.compute or stage.group else ():
            is_table = isinstance(node, Load) and node.dtype == DType.FLOAT32 and node.buffer in self._segment.constants
            if isinstance(node, Load) and is_table and node.children:
                along = (x for x in node.variables if isinstance(x, Axis) and sizes.stride(node.offset, x) == 1)
                if any(sizes.typical(axis.extent) >= _LEAST_TABLE_ROW for axis in along):
                    yield node

    def _storing(self, body: Block, is_checked: bool) -> Block:
        """The body, with its last result narrow."""
        *before, last = body
        if isinstance(last, Group):
            return (*before, replace(last, body=self._storing(last.body, is_checked)))
        assert isinstance(last, Compute)
        value = cast(_checked(last.value) if is_checked else last.value, self._half)
        return (*before, Compute(self._narrow(last.output)[last.target.indices], last.axes, value))

    def _narrow(self, buffer: Buffer) -> Buffer:
        return replace(buffer, dtype=self._half)

    def _rounded(self, value: Expr) -> Expr:
        return cast(cast(value, self._half), value.dtype)

    def _fits(self, value: Expr) -> bool:
        return self._half == DType.BFLOAT16 or _LEAST <= self._proved(value).magnitude <= _MOST_PROVED

    def _may_narrow(self, value: Expr) -> bool:
        if self._fits(value) or not self._is_eager:
            return self._fits(value)
        return self._proved(value).magnitude >= _LEAST and _LEAST <= self._estimated(value).magnitude <= _LARGEST

    @cached_property
    def _proved(self) -> Magnitudes:
        return Magnitudes(self._segment, self._weights, is_estimate=False)

    @cached_property
    def _estimated(self) -> Magnitudes:
        return Magnitudes(self._segment, self._weights, is_estimate=True)


def _factors(stage: LoopFunction) -> Iterator[tuple[Compute, Expr]]:
    """Yields the float32 operands of the stage's products and windows, unless they are narrow already or local."""
    stmts = stage.group.body if stage.group else stage.body
    for compute in (x for x in stmts if isinstance(x, Compute) and pattern_of(stage) == OpPattern.OUT_FUSABLE):
        if compute.reduction is not None and compute.reduction.dtype == DType.FLOAT32:
            for factor in factors(compute) or [compute.reduction.body]:
                moved = _unguarded(factor)
                is_local = any(isinstance(x, Load) and x.buffer.scope == Scope.LOCAL for x in walk(factor))
                if not (is_local or (isinstance(moved, Cast) and moved.value.dtype.is_half)):
                    yield compute, factor


def _moved_load(factor: Expr) -> Load | None:
    """The load, if the factor is only that, or that with padding."""
    return moved if isinstance(moved := _unguarded(factor), Load) else None


def _unguarded(value: Expr) -> Expr:
    return _unguarded(value.then) if isinstance(value, Guard) and isinstance(value.otherwise, Const) else value


def _checked(value: Expr) -> Expr:
    """An infinity and a NaN are the model's own, and pass."""
    return check((abs(value) <= _LARGEST) | ~(abs(value) < math.inf), value, OVERFLOW)


def _converting(wide: Buffer, narrow: Buffer, *, is_checked: bool = False) -> LoopFunction:
    axes = tuple(Axis(f"i{n}", extent) for n, extent in enumerate(wide.shape))
    at = [axis.index for axis in axes]
    value = cast(_checked(wide[at]) if is_checked else wide[at], narrow.dtype)
    return LoopFunction("narrow", (narrow,), (Compute(narrow[at], axes, value),))
