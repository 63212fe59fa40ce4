"""Blocked layouts, in which a kernel finds what it reads together side by side. To pack is to copy into one.

    b[k, n]      with `n` split by 16, in the order (panel, k, lane)      packed[panel, k, lane] = b[k, 16 panel + lane]

The last block is filled up with zeros. The copy is an ordinary stage, which is folded if it reads only constants.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from compiler.ir.expr import TRUE, Expr, Load, below, guard
from compiler.ir.guards import all_of
from compiler.ir.offsets import point
from compiler.ir.sizes import Axes, Axis, Size, Var, ceil_divide, extents, largest, product
from compiler.ir.traverse import substitute


class Split(NamedTuple):
    """Some `axes`, taken together as one, cut into blocks. `outer` counts the blocks, and `inner` runs within one."""

    axes: Axes
    outer: Axis
    inner: Axis

    @classmethod
    def of(cls, axes: Axes, length: int, outer: str, inner: str) -> "Split":
        return cls(axes, Axis(outer, ceil_divide(product(extents(axes)), length)), Axis(inner, length))

    @property
    def position(self) -> Size:
        return self.outer.index * self.inner.extent + self.inner.index

    @property
    def is_inside(self) -> Expr:
        """It is false in the padding of the last block."""
        total = product(extents(self.axes))
        return TRUE if total % self.inner.extent == 0 else below(self.position, total)


@dataclass(frozen=True)
class BlockedLayout:
    """`order` has the axes of a packed buffer, outermost first: those of the `splits`, and those that stay whole."""

    order: Axes
    splits: tuple[Split, ...] = ()

    @property
    def sources(self) -> Mapping[Var, Size]:
        """Each axis that is split, as a formula in the layout's own axes."""
        return {axis: at for split in self.splits for axis, at in point(split.axes, split.position).items()}

    def padded(self, value: Expr) -> Expr:
        """The value over the layout's own axes, with zeros in the padding."""
        is_inside = all_of(split.is_inside for split in self._splits_of(value))
        return guard(is_inside, substitute(value, self.sources), 0)

    def axes_of(self, value: Expr) -> Axes:
        """The axes that the packed form of the value has. One along which the value stays the same takes no room."""
        used = self.padded(value).variables
        return tuple(axis for axis in self.order if axis in used)

    def keeps_size(self, load: Load) -> bool:
        """Whether the packed form of the load would hold each element once, and so grow only by its padding."""
        own = {axis for split in self._splits_of(load) for axis in split.axes} | load.variables
        return largest(product(axis.extent for axis in own if isinstance(axis, Axis))) <= largest(load.buffer.size)

    def _splits_of(self, value: Expr) -> list[Split]:
        return [split for split in self.splits if not value.variables.isdisjoint(split.axes)]
