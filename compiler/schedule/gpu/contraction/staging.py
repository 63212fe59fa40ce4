"""How a factor gets from global memory, through the threads' registers, into shared memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Check, Expr, Guard, Load, Local, Scope, below, cast, const, guard
from compiler.ir.loops import Instruction
from compiler.ir.offsets import point, unflatten
from compiler.ir.sizes import Axes, Axis, Size, Var, extents, largest, product, variables
from compiler.ir.traverse import find, replace, substitute, walk
from compiler.lower.blocking import BlockedLayout, Split
from compiler.lower.contraction import Contraction
from compiler.lower.fusion.factors import narrowed
from compiler.lower.layout import finest_step
from compiler.schedule.common.builder import is_packable
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.contraction.tiling import Tiling
from compiler.schedule.intrinsics.mma import WARP

_WORD = DType.UINT32
_WIDEST_BYTES = 16  # Of a load.

Batch = dict[Var, Size]
S = TypeVar("S", bound=Size)
Element = Callable[[Batch, Size, Size, Size, Size], Expr]
"""A factor's value for a batch, a block and a step, at a position and a depth within them."""


class Staged:
    """A block's part of one factor, for one step: `extent` positions along the factor's `own` axes, which are the
    product's rows or columns, by `tiling.depth`. What lies outside the factor is zero, and is never read."""

    def __init__(
        self, s: GpuBuilder, name: str, c: Contraction, factor: Expr, own: Axes, extent: int, tiling: Tiling
    ) -> None:
        self.s, self.name, self.c, self.own, self.extent, self.tiling = s, name, c, own, extent, tiling
        self.factor = narrowed(factor)
        self.shared = s.allocate(f"{name}_shared", tiling.tile.operand, tiling.staged_shape(extent), Scope.SHARED)
        self.each = -(-extent * tiling.depth // tiling.threads)
        self.blocks = Split.of(own, extent, "block", "at")
        self.steps = Split.of(c.reduction.axes, tiling.depth, "step", "k")
        within = self._ordered(self.blocks.inner, self.steps.inner)
        self.layout = BlockedLayout((*c.batch, self.blocks.outer, self.steps.outer, *within), (self.blocks, self.steps))
        self.weights = self._weights()
        self.is_along_depth = tiling.tile.is_warp if self.weights is not None else self._is_contiguous_in_depth()
        self.width = self._width()

    def at(self, position: Size, k: Size) -> Load:
        return self.shared[self._ordered(position, k)]

    def registers(self) -> Buffer:
        """Allocates a thread's room for the next step. Wide loads stay in words, as unpacking would wait for them."""
        dtype, words = self.factor.dtype, self.width * self.factor.dtype.bytes // _WORD.bytes
        dtype, shape = (dtype, [self.each, 1]) if self.width == 1 else (_WORD, [self.each // self.width, words])
        return self.s.allocate(f"{self.name}_next", dtype, shape)

    def fetch(self, registers: Buffer, thread: Size, batch: Batch, block: Size, step: Size) -> None:
        element = partial(self._element, self.factor) if self.weights is None else self._packed(self.weights)
        with self._turns(thread) as turn:
            value = element(batch, block, step, *self._place(thread, turn, 0))
            if self.width == 1:
                self.s.store(registers[turn, 0], value)
            else:
                inside, first = _unguarded(value)
                assert isinstance(first, Load)
                self.s.add(Instruction(f"fetch_{self.width}", first.dtype, (registers[turn, 0],), (first,), (inside,)))

    def store_shared(self, registers: Buffer, thread: Size) -> None:
        s = self.s
        with self._turns(thread) as turn:
            if self.width > 1:
                unpacked = s.allocate("unpacked", self.factor.dtype, [self.width])
                s.add(Instruction(f"unpack_{self.width}", unpacked.dtype, (unpacked[0],), (registers[turn, 0],)))
            with s.loop("n", self.width) as n:
                value = unpacked[n] if self.width > 1 else registers[turn, 0]
                s.store(self.at(*self._place(thread, turn, n)), cast(value, self.shared.dtype))

    @contextmanager
    def _turns(self, thread: Size) -> Iterator[Size]:
        """The loop in each turn of which every thread takes `width` elements, as long as the part has any left."""
        s, tiling = self.s, self.tiling
        with s.loop("turn", self.each // self.width) as turn:
            with s.capture() as body:
                yield turn
            is_needed = below(turn * tiling.threads + thread, self.extent * tiling.depth // self.width)
            s.choose((is_needed, partial(s.add, *body)))

    def _place(self, thread: Size, turn: Size, n: Size) -> tuple[Size, Size]:
        """The position and the depth of a thread's element number `n` in this turn.

        Neighbouring threads go along the axis that is contiguous in global memory. Where shared memory has the
        other one so, a warp takes only a sector from each of several lines, and its stores fall in different banks."""
        tiling = self.tiling
        lines, length = (self.extent, tiling.depth) if self.is_along_depth else (tiling.depth, self.extent)
        run = length if self.is_along_depth == tiling.tile.is_warp else math.gcd(length, tiling.sector)
        together = math.gcd(lines, max(WARP.count * self.width // run, 1))
        number = (turn * tiling.threads + thread) * self.width + n
        group, piece, line, offset = unflatten(number, [lines // together, length // run, together, run])
        line, offset = group * together + line, piece * run + offset
        return (line, offset) if self.is_along_depth else (offset, line)

    def _ordered(self, position: S, k: S) -> tuple[S, S]:
        """Puts the two in the order of the shared array's indices."""
        return (position, k) if self.tiling.tile.is_warp else (k, position)

    def _element(self, value: Expr, batch: Batch, block: Size, step: Size, position: Size, k: Size) -> Expr:
        inside: Expr = TRUE
        places = (self.own, block, self.extent, position), (self.c.reduction.axes, step, self.tiling.depth, k)
        for axes, part, length, offset in places:
            total, at = product(extents(axes)), part * length + offset
            batch = batch | point(axes, at)
            inside &= TRUE if total % length == 0 else below(at, total)
        return guard(inside, substitute(value, batch), 0)

    def _width(self) -> int:
        """How many neighbouring elements one load fetches."""
        axes, length = (self.c.reduction.axes, self.tiling.depth) if self.is_along_depth else (self.own, self.extent)
        width = math.gcd(_WIDEST_BYTES // self.factor.dtype.bytes, self.each, length)
        is_whole = self.weights is self.factor or (self.weights is None and _comes_whole(self.factor, axes[-1], width))
        return width if is_whole and width * self.factor.dtype.bytes >= _WORD.bytes else 1

    def _weights(self) -> Load | None:
        """The load that is worth packing: an unconditional one of weights, with an element for each of the factor's.

        It is packed as it is, so quantised weights stay small, and are widened as they are fetched."""
        axes = (*(axis for axis in self.c.batch if axis in self.factor.variables), *self.own, *self.c.reduction.axes)
        is_conditional = any(isinstance(node, Guard | Check) for node in walk(self.factor))
        if is_conditional:
            return None
        loads = (load for load in find(self.factor, Load) if is_packable(load, self.layout))
        return next((load for load in loads if load.variables.issuperset(axes)), None)

    def _packed(self, weights: Load) -> Element:
        """Packs the weights so that each step's part lies in one piece, in the order of shared memory."""
        packed, hole = self.s.pack(weights, self.layout), Local("hole", weights.dtype, 1)
        axes = self.blocks.outer, self.steps.outer, self.blocks.inner, self.steps.inner

        def element(batch: Batch, block: Size, step: Size, position: Size, k: Size) -> Expr:
            load = substitute(packed, batch | dict(zip(axes, (block, step, position, k))))
            around = self._element(replace(self.factor, weights, hole), batch, block, step, position, k)
            return load if weights is self.factor else replace(around, hole, load)

        return element

    def _is_contiguous_in_depth(self) -> bool:
        """Whether the largest buffer that the factor reads runs along K in memory."""
        loads = find(self.factor, Load)
        if not loads or not self.own:
            return True
        offset = max(loads, key=lambda load: largest(load.buffer.size)).offset
        along_depth, along_own = (
            finest_step(offset, axes[-1]) or math.inf for axes in (self.c.reduction.axes, self.own)
        )
        return along_depth <= along_own


def _unguarded(value: Expr) -> tuple[Expr, Expr]:
    """Splits the value into a condition and what it is where that holds. Elsewhere the value is zero."""
    if isinstance(value, Guard) and value.otherwise is const(0, value.dtype):
        condition, inner = _unguarded(value.then)
        return value.condition & condition, inner
    return TRUE, value


def _comes_whole(factor: Expr, axis: Axis, width: int) -> bool:
    """Whether each `width` elements along the axis are aligned neighbours in memory, or else all zero."""
    inside, load = _unguarded(factor)
    if not isinstance(load, Load) or load.children or find(inside, Load) or axis in inside.variables:
        return False
    start = load.offset - axis
    return axis not in variables(start) and start % width == axis.extent % width == 0
