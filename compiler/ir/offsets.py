"""Converts between the indices of an element and its row-major offset."""

from collections.abc import Sequence

from compiler.ir.sizes import Axis, Shape, Size, Var, extents, recombine


def flatten(indices: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset of an element."""
    offset: Size = 0
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return recombine(offset)


def unflatten(offset: Size, shape: Sequence[Size]) -> Shape:
    """The indices of the element at a row-major offset, which must lie inside the shape."""
    indices: list[Size] = []
    for position in reversed(range(len(shape))):
        if all(extent == 1 for extent in shape[:position]):
            indices.append(offset if shape[position] != 1 else 0)
            offset = 0
        elif shape[position] == 0:
            indices.append(0)
        else:
            indices.append(offset % shape[position])
            offset = offset // shape[position]
    return tuple(reversed(indices))


def point(axes: Sequence[Axis], offset: Size) -> dict[Var, Size]:
    """Maps each of the axes to its index at a row-major offset into their extents."""
    return dict(zip(axes, unflatten(offset, extents(axes))))
