"""Sequences whose length only a run knows. Each is held as one tensor, of which its items are parts.

They come from cutting an axis of open size, or from a loop that appends an item in each trip. The methods that give
buffers are for use inside a trace.
"""

from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.expr import Buffer
from compiler.ir.sizes import Size
from compiler.ir.tensor import Unsupported, compute, copy
from compiler.ops.common import axis_of, replaced
from compiler.ops.shaping import reshaped, transpose
from compiler.ops.stepping import slice_at


@dataclass(frozen=True)
class Stack:
    """Items of one shape, which `axis` counts."""

    whole: Buffer
    axis: int

    @property
    def length(self) -> Size:
        return self.whole.shape[self.axis]

    def item(self, position: Size) -> Buffer:
        return slice_at(self.whole, self.axis, position)

    def joined(self, axis: int, new_axis: bool) -> Buffer:
        others = replaced(range(self.whole.rank), self.axis)
        along = axis_of(axis, len(others) + new_axis)
        moved = transpose(self.whole, perm=[*others[:along], self.axis, *others[along:]])
        shape = moved.shape
        return (
            moved
            if new_axis
            else reshaped(moved, [*shape[:along], self.length * shape[along + 1], *shape[along + 2 :]])
        )


@dataclass(frozen=True)
class Chunks:
    """Items that lie end to end along `axis`. All but the last have the size `each`, or else they vary."""

    whole: Buffer
    axis: int
    each: int | None = None

    @property
    def length(self) -> Size:
        return sizes.ceil_divide(self.whole.shape[self.axis], self._step())

    def item(self, position: Size) -> Buffer:
        whole, axis, start = self.whole, self.axis, position * self._step()
        size = sizes.clamp(whole.shape[axis] - start, 0, self._step())
        return compute(replaced(whole.shape, axis, size), lambda i: whole[replaced(i, axis, start + i[axis])])

    def joined(self, axis: int, new_axis: bool) -> Buffer:
        if new_axis or axis_of(axis, self.whole.rank) != self.axis:
            raise self._uneven()
        return copy(self.whole)

    def _step(self) -> int:
        if self.each is None:
            raise self._uneven()
        return self.each

    def _uneven(self) -> Unsupported:
        return Unsupported(
            f"its sequence has an open length, and items that can differ along axis {self.axis}, "
            "so they can only be concatenated along that axis"
        )


Pieces = Stack | Chunks
