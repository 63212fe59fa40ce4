"""Operators that pick elements out of a tensor: by ranges, or by indices that are data."""

import math
from collections.abc import Callable

from compiler.ir import clamps, sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, cast, check, equal, index, non_negative, select, trusted_index
from compiler.ir.guards import checked_index
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, require
from compiler.ops.common import axes_of, axis_of, fixed, listed, replaced, require_equal, require_shape, show, single
from compiler.ops.registry import operator

_BEYOND = 1 << 62  # No axis is this long, whatever the bounds of its formula allow.


@operator("Slice", moves_data=True)
def slice_out(
    data: Buffer, *, starts: Shape, ends: Shape, axes: Shape | None = None, steps: Shape | None = None
) -> Buffer:
    starts, ends = listed(starts), listed(ends)
    along = axes_of(range(len(starts)) if axes is None or axes == () else axes, data.rank)
    by = [1] * len(starts) if steps is None or steps == () else [fixed(step, "a step") for step in listed(steps)]
    require(len(starts) == len(ends) == len(along) == len(by), "starts, ends, axes and steps differ in length")
    require(0 not in by, "a step cannot be 0")

    shape = list(data.shape)
    firsts: list[Size] = [0] * data.rank
    strides = [1] * data.rank
    for axis, start, end, step in zip(along, starts, ends, by):
        extent = data.shape[axis]
        start, end = _from_start(start, extent), _from_start(end, extent)
        if step > 0:
            # A start beyond the end gives no elements, so it needs no clamp, which would only lengthen the formulas.
            first = sizes.clamp(start, 0, sizes.largest(extent))
            length = sizes.least(end, extent) - first
        else:
            first = sizes.clamp(start, 0, extent - 1)
            length = first - sizes.greatest(end, -1)
        stride = min(abs(step), max(sizes.largest(extent), 1))  # A step may be as large as int64 allows.
        shape[axis] = sizes.ceil_divide(sizes.greatest(clamps.simplified(length), 0), stride)
        firsts[axis], strides[axis] = first, stride if step > 0 else -stride
    return compute(shape, lambda i: data[[first + n * stride for first, n, stride in zip(firsts, i, strides)]])


def _from_start(position: Size, extent: Size) -> Size:
    """Converts a negative position, which counts from the end, into a position from the start."""
    if isinstance(position, int) and abs(position) >= _BEYOND:
        return extent if position > 0 else -1
    if sizes.never_negative(position):
        return position
    return position + extent * sizes.clamp(-position, 0, 1)


@operator("Gather", moves_data=True)
def gather(data: Buffer, indices: Buffer, *, axis: int = 0) -> Buffer:
    along = axis_of(axis, data.rank)
    after = along + indices.rank

    def element(i: Shape) -> Expr:
        return data[(*i[:along], checked_index(indices[i[along:after]], data.shape[along]), *i[after:])]

    return compute(replaced(data.shape, along, *indices.shape), element)


@operator("GatherElements", moves_data=True)
def gather_elements(data: Buffer, indices: Buffer, *, axis: int = 0) -> Buffer:
    along = axis_of(axis, data.rank)
    require_within(indices, data, along)
    return compute(indices.shape, lambda i: data[replaced(i, along, checked_index(indices[i], data.shape[along]))])


def require_within(indices: Buffer, data: Buffer, along: int) -> None:
    """Checks that `indices` is no larger than `data` on any axis but `along`."""
    message = f"indices of shape {show(indices.shape)} reach outside data of shape {show(data.shape)}"
    require(indices.rank == data.rank, message)
    for have, room in zip(replaced(indices.shape, along), replaced(data.shape, along)):
        require(non_negative(room - have), message)


@operator("GatherND", moves_data=True)
def gather_nd(data: Buffer, indices: Buffer, *, batch_dims: int = 0) -> Buffer:
    require(0 <= batch_dims < indices.rank, f"batch_dims is {batch_dims}, but the indices have rank {indices.rank}")
    shape, source = nd_selection(data, indices, batch_dims)
    return compute(shape, lambda i: data[source(i)])


def nd_selection(data: Buffer, indices: Buffer, batch_dims: int = 0) -> tuple[Shape, Callable[[Shape], Shape]]:
    """Returns the shape of the slices that `indices` select, and a map from an index in them to one in `data`."""
    *outer, last = indices.shape
    depth = fixed(last, "the last size of the indices")
    require(batch_dims + depth <= data.rank, f"indices of length {depth} do not fit data of shape {show(data.shape)}")
    for have, want in zip(outer[:batch_dims], data.shape):
        require_equal(have, want, "the batch sizes of indices and data")

    def source(i: Shape) -> Shape:
        which, rest = i[: len(outer)], i[len(outer) :]
        found = [checked_index(indices[(*which, n)], data.shape[batch_dims + n]) for n in range(depth)]
        return (*which[:batch_dims], *found, *rest)

    return (*outer, *data.shape[batch_dims + depth :]), source


@operator("ReverseSequence", moves_data=True)
def reverse_sequence(x: Buffer, lengths: Buffer, *, batch_axis: int = 1, time_axis: int = 0) -> Buffer:
    message = f"batch_axis and time_axis must be 0 and 1 in either order, but are {batch_axis} and {time_axis}"
    require({batch_axis, time_axis} == {0, 1}, message)
    require(x.rank >= 2, f"the operand must have at least two axes, but has shape {show(x.shape)}")
    require_shape(lengths, [x.shape[batch_axis]], "the lengths")
    duration = x.shape[time_axis]

    def element(i: Shape) -> Expr:
        given, time = lengths[i[batch_axis]], index(i[time_axis])
        length = check((given >= 0) & (given <= duration), given, "a sequence's length is out of bounds")
        return x[replaced(i, time_axis, trusted_index(select(time < length, length - 1 - time, time), duration))]

    return compute(x.shape, element)


@operator("OneHot", moves_data=True)
def one_hot(indices: Buffer, values: Buffer, *, opset: int, depth: Size | float, axis: int = -1) -> Buffer:
    """An index outside the depth gives a row that is all off. Since opset 11, a negative index counts from the end."""
    require_shape(values, [2], "the values")
    along, classes = axis_of(axis, indices.rank + 1), _class_count(depth)

    def element(i: Shape) -> Expr:
        chosen = cast(indices[replaced(i, along)], DType.INT64)
        if opset >= 11 and indices.dtype.is_signed:
            chosen = select(chosen < 0, chosen + classes, chosen)
        return select(equal(chosen, i[along]), values[1], values[0])

    return compute([*indices.shape[:along], classes, *indices.shape[along:]], element)


def _class_count(depth: Size | float) -> Size:
    """A depth may be a float, which is rounded toward zero."""
    count = single(depth)
    require(not isinstance(count, float) or math.isfinite(count), f"depth must be finite, but is {count}")
    return int(count) if isinstance(count, float) else count
