"""The order in which a value's axes lie in memory, outermost first.

Axes count from the end, so that one layout serves operands that broadcast to each other. oneDNN's fastest float32
convolutions, on AVX2 as on AVX-512, want their channels last, and no layout here needs blocks or padding.
"""

from collections.abc import Iterable
from typing import TypeAlias

from compiler.ir.expr import Buffer
from compiler.ir.sizes import Size

Layout: TypeAlias = tuple[int, ...]


def row_major(x: Buffer) -> Layout:
    return tuple(range(-x.rank, 0))


def channels_last(x: Buffer) -> Layout:
    return innermost(row_major(x), [1 - x.rank])


def innermost(layout: Layout, axes: Iterable[int]) -> Layout:
    """Returns the layout with these axes moved to its end."""
    last = tuple(axes)
    return (*(axis for axis in layout if axis not in last), *last)


def extent(x: Buffer, axis: int) -> Size:
    """Returns the extent of `x` along the axis, which is 1 if only broadcasting gives `x` that axis."""
    return x.shape[axis] if axis >= -x.rank else 1


def squeezed(x: Buffer, layout: Layout) -> Layout:
    """Returns the layout without the axes of extent 1. Layouts that then agree put the same bytes in memory."""
    return tuple(axis for axis in layout if extent(x, axis) != 1)
