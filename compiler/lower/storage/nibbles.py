"""Replaces the types of 4 bits by bytes, since nothing after this pass knows them.

A weight gets two elements in each byte. They are neighbours along the axis that its reader sums over, so that a vector
of columns is still a run of bytes. Any other tensor keeps an element in the low half of each byte.
"""

from dataclasses import replace

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Cast, Const, Expr, Load, below, cast, const, guard
from compiler.ir.fields import Field
from compiler.ir.loops import Compute, LoopFunction, expressions
from compiler.ir.sizes import Axis, Size
from compiler.ir.traverse import Rewriter, walk
from compiler.lower.constants import Constants
from compiler.lower.segments import Segment


def store_nibbles(segment: Segment) -> Segment:
    def stored(stage: LoopFunction) -> LoopFunction:
        has_nibbles = any(node.dtype.is_nibble for node in walk(*expressions(stage.body)))
        return stage.rewritten(_AsBits(stage, segment.constants)) if has_nibbles else stage

    return segment.of(list(map(stored, segment.stages)))


class _AsBits(Rewriter):
    """Turns each value of 4 bits into a uint8 that holds those bits."""

    def __init__(self, stage: LoopFunction, constants: Constants) -> None:
        super().__init__()
        self._summed, self._constants = stage.compute.summed if stage.compute else (), constants

    def expr(self, node: Expr) -> Expr:
        match node:
            case Cast(inner, dtype) if inner.dtype.is_nibble or dtype.is_nibble:
                value = _decoded(self.expr(inner), inner.dtype) if inner.dtype.is_nibble else self.expr(inner)
                return cast(value, DType.UINT8) & 15 if dtype.is_nibble else cast(value, dtype)
            case Const(number, dtype) if dtype.is_nibble:
                return const(int(number) & 15, DType.UINT8)
            case Load(buffer, indices) if buffer.dtype.is_nibble:
                at = list(map(self.size, indices))
                is_weight = buffer in self._constants
                return self._from_pairs(buffer, at) if is_weight else replace(buffer, dtype=DType.UINT8)[at]
        return super().expr(node)

    def _from_pairs(self, weight: Buffer, at: list[Size]) -> Expr:
        summed = (n for n, index in enumerate(at) if not sizes.variables(index).isdisjoint(self._summed))
        along = next(summed, weight.rank - 1)
        axes = tuple(Axis(f"i{n}", -(-x // 2) if n == along else x) for n, x in enumerate(weight.type.max_shape))

        def half(slot: int) -> Expr:
            source = [2 * axis.index + slot if n == along else axis.index for n, axis in enumerate(axes)]
            return guard(below(source[along], weight.shape[along]), cast(weight[source], DType.UINT8) & 15, 0)

        pairs = Buffer(f"{weight.name}~pairs{along}", DType.UINT8, sizes.extents(axes))
        packing = Compute(pairs[[axis.index for axis in axes]], axes, half(0) + half(1) * 16)
        self._constants.derive(LoopFunction("pack", (pairs,), (packing,)))
        byte = pairs[[index // 2 if n == along else index for n, index in enumerate(at)]]
        return Field(byte, at[along] % 2, 4).value


def _decoded(bits: Expr, dtype: DType) -> Expr:
    """The number that the bits stand for, as an int32. Flipping the sign bit adds 8 to a signed one."""
    return cast((bits & 15) ^ 8, DType.INT32) - 8 if dtype.is_signed else cast(bits & 15, DType.INT32)
