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
    """A sequence of items of one shape, stacked along `axis` of `whole`."""

    whole: Buffer
    axis: int

    @property
    def length(self) -> Size:
        return self.whole.shape[self.axis]

    def item(self, position: Size) -> Buffer:
        return slice_at(self.whole, self.axis, position)

    def concatenated(self, axis: int, new_axis: bool) -> Buffer:
        others = replaced(range(self.whole.rank), self.axis)
        along = axis_of(axis, len(others) + new_axis)
        moved = transpose(self.whole, perm=[*others[:along], self.axis, *others[along:]])
        if new_axis:
            return moved
        return reshaped(moved, [*moved.shape[:along], self.length * moved.shape[along + 1], *moved.shape[along + 2 :]])


@dataclass(frozen=True)
class Chunks:
    """A sequence of items that lie end to end along `axis`. All but the last have the size `each`, if it is given."""

    whole: Buffer
    axis: int
    each: int | None = None

    @property
    def length(self) -> Size:
        return sizes.ceil_divide(self.whole.shape[self.axis], self._chunk_size())

    def item(self, position: Size) -> Buffer:
        whole, axis, start = self.whole, self.axis, position * self._chunk_size()
        size = sizes.clamp(whole.shape[axis] - start, 0, self._chunk_size())
        return compute(replaced(whole.shape, axis, size), lambda i: whole[replaced(i, axis, start + i[axis])])

    def concatenated(self, axis: int, new_axis: bool) -> Buffer:
        if new_axis or axis_of(axis, self.whole.rank) != self.axis:
            raise self._uneven_error()
        return copy(self.whole)

    def _chunk_size(self) -> int:
        if self.each is None:
            raise self._uneven_error()
        return self.each

    def _uneven_error(self) -> Unsupported:
        return Unsupported(
            f"its sequence has an open length, and items that can differ along axis {self.axis}, "
            "so they can only be concatenated along that axis"
        )


Pieces = Stack | Chunks
