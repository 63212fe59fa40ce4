"""Stores a product's factors as the target's dot-product instructions take them: narrow, and with the terms of a
group next to each other.

Integers keep their exact sum. The instructions know no zero points, so those become corrections, whose sums over `b`
are constants wherever `b` is one:

    sum((a - za) * (b - zb))  =  sum(a * b)  -  za * sum(b - zb)  -  zb * sum(a)

Floats are rounded to bfloat16, if the spec's `precision` allows that and one factor is constant.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace as changed
from typing import NamedTuple

import numpy as np

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Bfloat, Buffer, Const, Expr, Load, below, cast, guard
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.printer import digest
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, typical
from compiler.ir.steps import Layout
from compiler.ir.traverse import children, find, replace, substitute
from compiler.lower.algorithms.dequantised import Centred
from compiler.lower.contraction import Contraction, contraction_of, stored
from compiler.lower.op_patterns import OpPattern
from compiler.lower.segments import Segment

_FEWEST_COLUMNS = 4


class DotFormat(NamedTuple):
    """What a dot-product instruction takes: the types of its two factors, and how many terms it sums in each lane."""

    operands: tuple[DType, ...]
    group: int


def store_for_dots(segment: Segment, formats: Mapping[DType, DotFormat]) -> Segment:
    """`formats` are by the type of the accumulators."""
    added: set[Compute] = set()
    stages: list[LoopFunction] = []
    layouts: dict[str, Layout | None] = {}
    for stage in segment.stages:
        found = contraction_of(stage)
        if found and found.columns and typical(found.n) >= _FEWEST_COLUMNS and found.reduction.dtype in formats:
            rewriting = _Rewriting(stage, found.compute, formats[found.reduction.dtype], segment)
            stage = rewriting.rewritten(found)
            stages += [each for each in rewriting.before if each.compute not in added]
            added.update(each.compute for each in rewriting.before if each.compute)
            layouts |= rewriting.layouts
        stages.append(stage)
    return segment.of(stages, layouts)


class _Rewriting:
    """Rewrites one contraction. `before` gathers the stages that it needs, and `layouts` describes their results."""

    def __init__(self, stage: LoopFunction, compute: Compute, dot: DotFormat, segment: Segment) -> None:
        self.stage, self.compute, self.dot, self.constants = stage, compute, dot, segment.constants
        self.segment = segment
        self.before: list[LoopFunction] = []
        self.layouts: dict[str, Layout | None] = {}
        *self.outer, self.term = compute.summed
        self.padded = Axis(self.term.name, sizes.ceil_divide(self.term.extent, dot.group) * dot.group)

    def rewritten(self, contraction: Contraction) -> LoopFunction:
        """The stage stays as it was if its factors cannot be stored for the instruction."""
        compute, a, b = self.compute, contraction.a, contraction.b
        total = self._integers(a, b) if a.dtype == DType.INT32 else self._floats(a, b)
        if total is None:
            return self.stage
        value = replace(compute.value, contraction.reduction, total)
        stage = self.stage.computing(Compute(compute.target, compute.axes, value))
        return changed(stage, rounds_to="bfloat16") if a.dtype.is_float else stage

    def _floats(self, a: Expr, b: Expr) -> Expr | None:
        if not (isinstance(a, Load) and self._can_store(a) and all(x.buffer in self.constants for x in find(b, Load))):
            return None
        left, right = self._stored(a, lambda x: Bfloat(x, DType.UINT16)), self._filled(Bfloat(b, DType.UINT16))
        return Reduce("add", (*self.outer, self.padded), Bfloat(left, a.dtype) * Bfloat(right, a.dtype))

    def _integers(self, left: Expr, right: Expr) -> Expr | None:
        a, b, (a_type, b_type) = Centred.of(left), Centred.of(right), self.dot.operands
        summed = set(self.compute.summed)
        if not (a and b and self._can_store(a.element)) or summed & (a.zero.variables | b.zero.variables):
            return None
        a_shift, b_shift = _shift(a.element.dtype, a_type), _shift(b.element.dtype, b_type)
        narrow_a = self._stored(a.element, lambda x: _shifted(x, a_shift, a_type))
        self._note_layout(a.element, narrow_a.buffer, a_shift)
        narrow_b = self._filled(_shifted(b.element, b_shift, b_type))
        total: Expr = Reduce("add", (*self.outer, self.padded), cast(narrow_a, left.dtype) * cast(narrow_b, left.dtype))
        if not self._is_always(a.zero, -a_shift):
            total -= (a.zero + a_shift) * self._summed("b", right)
        if not self._is_always(b.zero, -b_shift):
            total -= (b.zero + b_shift) * self._summed("a", cast(a.element, left.dtype) + a_shift)
        return total

    def _note_layout(self, x: Load, copy: Buffer, shift: int) -> None:
        """Records how the copy holds the model's tensor, so that verification can read the tensor back from it."""
        *others, last = sorted(range(x.buffer.rank), key=lambda n: self.term in sizes.variables(x.indices[n]))
        is_whole = x.indices[last] is self.term and x.buffer.shape[last] == self.term.extent
        if copy is not x.buffer and copy.rank == x.buffer.rank and is_whole:
            self.layouts[copy.name] = self.segment.rearranged(x.buffer, [*others, last], shift)

    def _is_always(self, zero: Expr, number: int) -> bool:
        """Whether every zero point is known at compile time to be this number."""
        match stored(zero):
            case Const(value):
                return value == number
            case Load(buffer) if buffer in self.constants:
                return bool(np.all(self.constants.value(buffer) == number))
        return False

    def _filled(self, value: Expr) -> Expr:
        """The value, with zeros from the last term up to the end of the last group."""
        return guard(below(self.padded, self.term.extent), substitute(value, {self.term: self.padded}), 0)

    def _can_store(self, x: Load) -> bool:
        """Whether the dimensions that the innermost term runs along have no other axis."""
        moved = [sizes.variables(index) for index in x.indices if self.term in sizes.variables(index)]
        return (
            not children(x)
            and bool(moved)
            and all(each.isdisjoint({*self.compute.all_axes} - {self.term}) for each in moved)
        )

    def _stored(self, x: Load, convert: Callable[[Expr], Expr]) -> Load:
        """The same element in a converted copy of the buffer, whose last dimension is the innermost term."""
        if convert(x) is x and self.padded is self.term and sizes.stride(x.offset, self.term) == 1:
            return x
        others = {
            n: Axis(f"i{n}", x.buffer.shape[n]) for n, i in enumerate(x.indices) if self.term not in sizes.variables(i)
        }
        element = x.buffer[[others[n].index if n in others else index for n, index in enumerate(x.indices)]]
        last, value = Axis("term", self.padded.extent), self._filled(convert(element))
        copy = self._define(x.buffer.name, (*others.values(), last), substitute(value, {self.padded: last}))
        return copy[[*(x.indices[n] for n in others), self.padded]]

    def _summed(self, name: str, factor: Expr) -> Load:
        axes = tuple(axis for axis in self.compute.axes if axis in factor.variables)
        sums = self._define(f"{self.compute.output.name}~{name}", axes, Reduce("add", self.compute.summed, factor))
        return sums[axes]

    def _define(self, stem: str, axes: tuple[Axis, ...], value: Expr) -> Buffer:
        """Adds a stage. Its result is named after its value, so that products which share a factor share its copy."""
        shape: tuple[Size, ...] = tuple(axis.extent for axis in axes)
        buffer = Buffer(f"{stem}~{digest(f'{shape} {value}')}", value.dtype, shape)
        stage = self.stage.computing(Compute(buffer[[axis.index for axis in axes]], axes, value))
        if not stage.dims and all(x in self.constants for x in stage.inputs):
            self.constants.derive(stage)
        else:
            pattern = OpPattern.REDUCTION if find(value, Reduce) else OpPattern.INJECTIVE
            self.before.append(stage.with_attr("op_pattern", pattern))
        return buffer


def _shift(source: DType, operand: DType) -> int:
    """The number to add so that every value of the 8-bit `source` type lies in the range of `operand`."""
    return int(max(operand.lowest - source.lowest, 0) + min(operand.highest - source.highest, 0))


def _shifted(x: Expr, shift: int, dtype: DType) -> Expr:
    return cast(cast(x, DType.INT16) + shift, dtype) if shift else cast(x, dtype)
