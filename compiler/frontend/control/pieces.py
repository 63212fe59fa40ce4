"""Sequences whose length only a run knows. Each is held as one tensor, of which its items are parts.

They come from cutting an axis of open size, from a loop that appends, or from branches that give different numbers of
items. The methods that give buffers are for use inside a trace.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, cast, equal, index
from compiler.ir.sizes import Size
from compiler.ir.tensor import compute, copy, new_dim, read_size, reduce, require
from compiler.ops.common import axis_of, replaced
from compiler.ops.shaping import reshaped, transpose
from compiler.ops.stepping import slice_at


@dataclass(frozen=True)
class Pieces:
    """The items lie one after another along `axis` of `whole`."""

    whole: Buffer
    axis: int

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        """The tensors that hold the sequence in a run."""
        return (self.whole,)

    def with_tensors(self, tensors: Iterator[Buffer]) -> "Pieces":
        return replace(self, whole=next(tensors))

    @property
    def length(self) -> Size:
        raise NotImplementedError

    @property
    def item_shape(self) -> tuple[Size | None, ...]:
        """The shape of an item, with None where the items may differ."""
        raise NotImplementedError

    def item(self, position: Size) -> Buffer:
        raise NotImplementedError

    def concatenated(self, axis: int, new_axis: bool) -> Buffer:
        raise NotImplementedError

    def extents(self, axis: int) -> Buffer:
        """Returns a vector with each item's size on `axis`."""
        size = self.item_shape[axis]
        assert size is not None
        return compute([self.length], lambda _: index(size))


class Stack(Pieces):
    """The items have one shape, which lacks `axis`."""

    @property
    def length(self) -> Size:
        return self.whole.shape[self.axis]

    @property
    def item_shape(self) -> tuple[Size | None, ...]:
        return replaced(self.whole.shape, self.axis)

    def item(self, position: Size) -> Buffer:
        return slice_at(self.whole, self.axis, position)

    def concatenated(self, axis: int, new_axis: bool) -> Buffer:
        others = replaced(range(self.whole.rank), self.axis)
        along = axis_of(axis, len(others) + new_axis)
        moved = transpose(self.whole, perm=[*others[:along], self.axis, *others[along:]])
        if new_axis:
            return moved
        return reshaped(moved, [*moved.shape[:along], self.length * moved.shape[along + 1], *moved.shape[along + 2 :]])


class _EndToEnd(Pieces):
    """The items have `axis` themselves, and may differ in their size on it."""

    @property
    def item_shape(self) -> tuple[Size | None, ...]:
        return replaced(self.whole.shape, self.axis, None)

    def concatenated(self, axis: int, new_axis: bool) -> Buffer:
        """Along any axis but their own, the items can be joined only in a run in which they turn out to be equal."""
        if not new_axis and axis_of(axis, self.whole.rank) == self.axis:
            return copy(self.whole)
        extents, each = self.extents(self.axis), self.whole.shape[self.axis] // sizes.greatest(self.length, 1)
        uneven = compute(
            [], lambda _: reduce("add", extents.shape, lambda k: cast(~equal(extents[k], each), DType.INT64))
        )
        require(equal(uneven[()], 0), f"the items of the sequence differ in their size on axis {self.axis}")
        stacked = reshaped(self.whole, replaced(self.whole.shape, self.axis, self.length, each))
        return Stack(stacked, self.axis).concatenated(axis, new_axis)

    def _part(self, start: Size, size: Size) -> Buffer:
        whole, axis = self.whole, self.axis
        return compute(replaced(whole.shape, axis, size), lambda i: whole[replaced(i, axis, start + i[axis])])


@dataclass(frozen=True)
class Chunks(_EndToEnd):
    """All items but the last have the size `each`."""

    each: int

    @property
    def length(self) -> Size:
        return sizes.ceil_divide(self.whole.shape[self.axis], self.each)

    def item(self, position: Size) -> Buffer:
        return self._part(position * self.each, self._extent_at(position))

    def extents(self, axis: int) -> Buffer:
        if axis != self.axis:
            return super().extents(axis)
        return compute([self.length], lambda i: index(self._extent_at(i[0])))

    def _extent_at(self, position: Size) -> Size:
        return sizes.clamp(self.whole.shape[self.axis] - position * self.each, 0, self.each)


@dataclass(frozen=True)
class Ragged(_EndToEnd):
    """The vector `item_sizes` has each item's size on `axis`."""

    item_sizes: Buffer

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return self.whole, self.item_sizes

    def with_tensors(self, tensors: Iterator[Buffer]) -> Pieces:
        return Ragged(next(tensors), self.axis, next(tensors))

    @property
    def length(self) -> Size:
        return self.item_sizes.shape[0]

    def item(self, position: Size) -> Buffer:
        total = self.whole.shape[self.axis]
        before = compute([], lambda _: reduce("add", [position], lambda k: self.item_sizes[k]))
        return self._part(read_size(before[()], new_dim(total)), read_size(self.item_sizes[position], new_dim(total)))

    def extents(self, axis: int) -> Buffer:
        return self.item_sizes if axis == self.axis else super().extents(axis)


@dataclass(frozen=True)
class Tail:
    """A loop's body sees a carried sequence as this: the items that the current trip has `added` to it.

    The earlier items are out of reach, which lets the loop append without copying them. `label` names the sequence."""

    label: str
    added: tuple[Buffer, ...] | Pieces = ()
