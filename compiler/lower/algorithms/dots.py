"""Stores a product's factors as the target's dot-product instructions take them: narrow, and with the terms of a
group next to each other.

Integers keep their exact sum. The instructions know no zero points, so those become corrections, whose sums over `b`
are constants wherever `b` is one:

    sum((a - za) * (b - zb))  =  sum(a * b)  -  za * sum(b - zb)  -  zb * sum(a)

Floats are rounded to bfloat16, if the spec's `precision` allows that and one factor is constant.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from compiler.ir import sizes
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import TRUE, Bfloat, Buffer, Const, Expr, Load, below, cast, guard
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.printer import digest
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, typical
from compiler.ir.steps import Layout
from compiler.ir.traverse import find, substitute
from compiler.lower.algorithms.dequantised import Centred
from compiler.lower.algorithms.spills import GROUP, SaturatingDot, estimates
from compiler.lower.axes import normalised
from compiler.lower.choices import Choices
from compiler.lower.constants import Constants
from compiler.lower.contraction import Contraction, contraction_of, stored
from compiler.lower.op_patterns import OpPattern
from compiler.lower.segments import Segment

_FEWEST_COLUMNS = 4
_WIDTHS = ("widened to 16 bits", "in bytes, with spills")  # These are the options for the factors without VNNI.


class DotFormat(NamedTuple):
    """What a dot-product instruction takes: the types of its two factors, and how many terms it sums in each lane.
    `cycles` is its time for one product."""

    operands: tuple[DType, ...]
    group: int
    cycles: float


def store_for_dots(
    segment: Segment, formats: Mapping[DType, DotFormat], saturating: SaturatingDot | None, choices: Choices
) -> Segment:
    """`formats` are by the type of the accumulators."""
    constants, gathered = segment.constants, cache(partial(_gathered_weights, segment))
    added: set[Compute] = set()
    stages: list[LoopFunction] = []
    layouts: dict[str, Layout | None] = {}
    for stage in segment.stages:
        found = _with_columns(stage)
        if found and found.columns and typical(found.n) >= _FEWEST_COLUMNS and found.reduction.dtype in formats:
            rewriting = _Rewriting(stage, found, formats[found.reduction.dtype], segment)
            if saturating and found.reduction.dtype == DType.INT32 and not _is_tied(found, gathered(), constants):
                rewriting = _faster(rewriting, found, saturating, choices)
            stage = rewriting.result
            stages += [each for each in rewriting.before if each.compute not in added]
            added.update(each.compute for each in rewriting.before if each.compute)
            layouts |= rewriting.layouts
        stages.append(stage)
    return segment.of(stages, layouts)


def _faster(widened: "_Rewriting", c: Contraction, dot: SaturatingDot, choices: Choices) -> "_Rewriting":
    """Constant weights may take the saturating instruction instead, which pays unless many of them would spill."""
    as_bytes = DotFormat((DType.UINT8, DType.INT8), GROUP, dot.cycles[1])
    narrow = _Rewriting(widened.stage, c, as_bytes, widened.segment)
    found = contraction_of(narrow.result) if narrow.result is not narrow.stage else None
    if not (found and (costs := estimates(found, dot, narrow.constants))):
        return widened
    pays = min(costs.values()) * narrow.growth(narrow.term) < widened.dot.cycles * widened.growth(widened.term)
    chosen = choices.pick("algorithm", widened.stage, _WIDTHS[pays], lambda: _WIDTHS)
    return narrow if chosen == _WIDTHS[True] else widened


def _gathered_weights(segment: Segment) -> list[Array]:
    """The given constants from which data selects elements."""
    loads = (x for stage in segment.stages if stage.compute for x in find(stage.compute.value, Load) if x.children)
    return _given(loads, segment.constants)


def _is_tied(c: Contraction, gathered: Sequence[Array], constants: Constants) -> bool:
    """Whether the weights are an embedding too. That reads their packed copy, which must therefore hold them all."""
    return any(np.may_share_memory(x, y) for x in _given(find(c.b, Load), constants) for y in gathered)


def _given(loads: Iterable[Load], constants: Constants) -> list[Array]:
    return [constants.value(x) for load in loads for x in constants.sources.get(load.buffer.name, ())]


def _with_columns(stage: LoopFunction) -> Contraction | None:
    """A grouped convolution of integers has columns once its filters are split into the groups."""
    found = contraction_of(stage)
    is_split = found and not found.columns and found.reduction.dtype == DType.INT32
    return contraction_of(stage.computing(normalised(found.compute))) if found and is_split else found


class _Rewriting:
    """Rewrites one contraction into `result`. `before` has the stages that it needs, and `layouts` describes theirs."""

    def __init__(self, stage: LoopFunction, contraction: Contraction, dot: DotFormat, segment: Segment) -> None:
        self.stage, self.compute, self.dot, self.constants = stage, contraction.compute, dot, segment.constants
        self.segment = segment
        self.before: list[LoopFunction] = []
        self.layouts: dict[str, Layout | None] = {}
        self.term = self._innermost_term(contraction)
        self.outer = [axis for axis in self.compute.summed if axis is not self.term]
        self.padded = Axis(self.term.name, self._in_groups(self.term.extent))
        self.result = self._rewritten(contraction)

    def _in_groups(self, terms: Size) -> Size:
        return sizes.ceil_divide(terms, self.dot.group) * self.dot.group

    def growth(self, axis: Axis) -> float:
        """The factor by which the work grows if the terms along this axis are padded to whole groups."""
        return typical(self._in_groups(axis.extent)) / max(typical(axis.extent), 1)

    def _innermost_term(self, c: Contraction) -> Axis:
        """The axis along which terms are grouped. It is the last, unless integers lie in order along another one that
        needs no more padding. So an image of three planes is grouped along its rows, and need not be interleaved."""
        *others, last = self.compute.summed
        a = Centred.of(c.a)
        in_order = (axis for axis in others if a and axis.extent != 1 and sizes.stride(a.element.offset, axis) == 1)
        return next((axis for axis in in_order if self.growth(axis) <= self.growth(last)), last)

    def _rewritten(self, contraction: Contraction) -> LoopFunction:
        """The stage stays as it was if its factors cannot be stored for the instruction."""
        compute, a, b = self.compute, contraction.a, contraction.b
        total = self._integers(a, b) if a.dtype == DType.INT32 else self._floats(a, b)
        if total is None:
            return self.stage
        stage = self.stage.computing(compute.replacing(contraction.reduction, total))
        return replace(stage, rounds_to="bfloat16") if a.dtype.is_float else stage

    def _floats(self, a: Expr, b: Expr) -> Expr | None:
        if not (isinstance(a, Load) and self._can_store(a) and all(x.buffer in self.constants for x in find(b, Load))):
            return None
        left, right = self._stored(a, lambda x: Bfloat(x, DType.UINT16)), self._filled(Bfloat(b, DType.UINT16))
        return Reduce("add", (*self.outer, self.padded), Bfloat(left, a.dtype) * Bfloat(right, a.dtype))

    def _integers(self, left: Expr, right: Expr) -> Expr | None:
        a, b, (a_type, b_type) = Centred.of(left), Centred.of(right), self.dot.operands
        summed = set(self.compute.summed)
        if not (a and b) or summed & (a.zero.variables | b.zero.variables):
            return None
        if not (self._can_store(a.element) or self._run_dimension(a.element) is not None):
            return None
        a_shift, b_shift = _shift(a.element.dtype, a_type), _shift(b.element.dtype, b_type)
        store = self._stored if self._can_store(a.element) else self._stored_in_runs
        narrow_a = store(a.element, lambda x: _shifted(x, a_shift, a_type))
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
            not x.children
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

    def _run_dimension(self, x: Load) -> int | None:
        """The one dimension along which the innermost term reads a run of neighbours, as in a window or a group."""
        moved = [n for n, index in enumerate(x.indices) if self.term in sizes.variables(index)]
        is_run = len(moved) == 1 and sizes.stride(x.indices[moved[0]], self.term) == 1
        return moved[0] if is_run and not x.children else None

    def _stored_in_runs(self, x: Load, convert: Callable[[Expr], Expr]) -> Load:
        """The same element in a converted copy whose last dimension is that of the runs. A padded run reads on into
        the next one. That suits only integers, which the zeros of the other factor cancel."""
        n = self._run_dimension(x)
        assert n is not None
        at, length = sizes.substitute(x.indices[n], {self.term: self.padded}), x.buffer.shape[n]
        if convert(x) is x and below(at, length) is TRUE and sizes.stride(x.offset, self.term) == 1:
            return x.buffer[(*x.indices[:n], at, *x.indices[n + 1 :])]
        axes = [Axis(f"i{m}", extent) for m, extent in enumerate(x.buffer.shape)]
        axes[n] = last = Axis("term", length + self.padded.extent - self.term.extent)
        value = guard(below(last, length), convert(x.buffer[[axis.index for axis in axes]]), 0)
        copy = self._define(x.buffer.name, (*axes[:n], *axes[n + 1 :], last), value)
        return copy[(*x.indices[:n], *x.indices[n + 1 :], at)]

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
