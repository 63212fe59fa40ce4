"""Operators that rearrange a tensor, or describe its shape, and compute nothing."""

import math
from collections.abc import Sequence
from itertools import accumulate

from compiler.ir import sizes
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import FALSE, Buffer, Expr, cast, const, index, maximum, non_negative, same, select
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Dim, Size, Var, product
from compiler.ir.tensor import Malformed, compute, copy, new_dim, read_size, require
from compiler.ops import common
from compiler.ops.common import axes_of, axis_of, broadcast, listed, piecewise, replaced, require_equal, show
from compiler.ops.registry import operator

_JOINED_AT_ONCE = 16  # Even operands that are one float wide then fill a cache line of each row of the result.

operator("Identity", moves_data=True)(lambda x: copy(x))


def reshaped(x: Buffer, shape: Sequence[Size]) -> Buffer:
    require(same(x.size, product(shape)), f"shape {show(x.shape)} cannot become {show(shape)}")
    return compute(shape, lambda i: x[unflatten(flatten(i, shape), x.shape)])


@operator("Reshape", moves_data=True)
def reshape(data: Buffer, *, shape: Sequence[Size], allowzero: int = 0) -> Buffer:
    """A 0 copies the operand's size on that axis, unless `allowzero` is set. One size may be -1, and is inferred."""
    wanted = list(listed(shape))
    for position, extent in enumerate([] if allowzero else wanted):
        if extent == 0:
            require(position < data.rank, f"the 0 at place {position} has no size to copy from {show(data.shape)}")
        if position < data.rank and (extent == 0 or not _is_zero_only_if_empty(extent, data)):
            wanted[position] = sizes.or_else(extent, data.shape[position])
    if any(_may_be_minus_one(extent) for extent in listed(shape)):
        return reshaped(data, _inferred_in_each_run(data.size, wanted))
    require(wanted.count(-1) <= 1, f"only one size of {show(wanted)} can be -1")
    if -1 in wanted:
        # Cancelling equal factors first keeps the answer right where one of them turns out to be 0.
        above, below = list(data.shape), []
        for extent in wanted:
            if extent in above:
                above.remove(extent)
            elif extent != -1:
                below.append(extent)
        wanted[wanted.index(-1)] = product(above) // product(below) if product(below) != 0 else 0
    return reshaped(data, wanted)


def _may_be_minus_one(extent: Size) -> bool:
    """Whether the size is a number from data that can be -1. Any other formula is taken for a real size."""
    return isinstance(extent, Dim) and extent.low < 0


def _is_zero_only_if_empty(extent: Size, data: Buffer) -> bool:
    """Whether the operand is empty whenever `extent` is 0, in which case it does not matter which size is copied."""
    if isinstance(extent, int) or data.size % extent == 0:
        return True
    # Each dimension is written as its least value for an operand that is not empty, plus a rest that is at least 0.
    shifted: dict[Var, Size] = {}
    for dim in sizes.variables(extent):
        low, high = dim.bounds
        low += low == 0 and sizes.substitute(data.size, {dim: 0}) == 0
        shifted[dim] = low + Dim(dim.name, 0, high - low, 0)
    return sizes.bounds(sizes.substitute(extent, shifted))[0] > 0


def _inferred_in_each_run(count: Size, wanted: Sequence[Size]) -> list[Size]:
    """Has each run replace a -1 among the sizes, when it takes data to know which of them it is."""
    is_inferred = [same(extent, -1) for extent in wanted]
    require(sum(cast(each, DType.INT64) for each in is_inferred) <= index(1), "only one size can be -1")
    rest = math.prod((select(flag, 1, extent) for flag, extent in zip(is_inferred, wanted)), start=index(1))
    inferred = index(count) / maximum(rest, 1)

    def size(flag: Expr, extent: Size) -> Size:
        return extent if flag is FALSE else read_size(select(flag, inferred, extent), new_dim(None))

    return list(map(size, is_inferred, wanted))


@operator("Flatten", moves_data=True)
def flatten_to_matrix(x: Buffer, *, axis: int = 1) -> Buffer:
    cut = axis if axis == x.rank else axis_of(axis, x.rank)
    return reshaped(x, [product(x.shape[:cut]), product(x.shape[cut:])])


@operator("Squeeze", moves_data=True)
def squeeze(data: Buffer, *, axes: Sequence[Size] | None = None) -> Buffer:
    """A rank is fixed at compile time, so without `axes` a size that varies must not turn out to be 1.

    The importer makes a separate call for the runs in which it is 1, with a plain 1 in the operand's shape."""
    if axes is None or axes == ():
        axes = [axis for axis, extent in enumerate(data.shape) if extent == 1]
        for extent in (extent for extent in data.shape if extent != 1):
            require(~same(extent, 1), f"the rank of the result changes when {extent} is 1; give the node its `axes`")
    dropped = axes_of(axes, data.rank)
    for axis in dropped:
        require(same(data.shape[axis], 1), f"axis {axis} of {show(data.shape)} must be 1 to be squeezed")
    kept = [axis for axis in range(data.rank) if axis not in dropped]
    shape = [data.shape[axis] for axis in kept]
    return compute(shape, lambda i: data[[i[kept.index(axis)] if axis in kept else 0 for axis in range(data.rank)]])


@operator("Unsqueeze", moves_data=True)
def unsqueeze(data: Buffer, *, axes: Sequence[Size]) -> Buffer:
    rank = data.rank + len(listed(axes))
    kept = [axis for axis in range(rank) if axis not in axes_of(axes, rank)]
    shape = [data.shape[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return compute(shape, lambda i: data[[i[axis] for axis in kept]])


@operator("Transpose", moves_data=True)
def transpose(data: Buffer, *, perm: Sequence[int] | None = None) -> Buffer:
    order = list(reversed(range(data.rank))) if perm is None else list(perm)
    require(sorted(order) == list(range(data.rank)), f"perm {show(order)} does not permute {data.rank} axes")
    shape = [data.shape[axis] for axis in order]
    return compute(shape, lambda i: data[[i[order.index(axis)] for axis in range(data.rank)]])


@operator("Expand", moves_data=True)
def expand(x: Buffer, *, shape: Sequence[Size]) -> Buffer:
    return compute(common.broadcast_shape(x.shape, listed(shape)), lambda i: broadcast(x, i))


@operator("Tile", moves_data=True)
def tile(x: Buffer, *, repeats: Sequence[Size]) -> Buffer:
    repeats = listed(repeats)
    require(len(repeats) == x.rank, f"repeats {show(repeats)} needs one entry for each of {x.rank} axes")
    shape = [extent * count for extent, count in zip(x.shape, repeats)]
    return compute(shape, lambda i: x[[position % extent for position, extent in zip(i, x.shape)]])


@operator("Concat", moves_data=True)
def concat(*operands: Buffer, axis: int) -> Buffer:
    # Exporters join an empty vector to tensors of any rank.
    parts = [x for x in operands if x.shape != (0,)] or operands
    first, along = parts[0], axis_of(axis, parts[0].rank)
    for x in parts:
        common.require_shape(x, replaced(first.shape, along, *x.shape[along : along + 1] or [1]), "each operand")

    def joined(xs: Sequence[Buffer]) -> Buffer:
        lengths = [x.shape[along] for x in xs]
        shape = replaced(first.shape, along, sizes.total(lengths))
        return compute(shape, lambda i: piecewise(i[along], lengths, lambda n, at: xs[n][replaced(i, along, at)]))

    # Many operands are joined as a tree of small stages. Lowering has its leaves write straight into the result.
    while len(parts) > _JOINED_AT_ONCE:
        parts = [joined(parts[start : start + _JOINED_AT_ONCE]) for start in range(0, len(parts), _JOINED_AT_ONCE)]
    return joined(parts)


@operator("Split", moves_data=True)
def split_up(
    x: Buffer, *, outputs: int, axis: int = 0, split: Sequence[Size] | None = None, num_outputs: int | None = None
) -> list[Buffer]:
    """Without `split` the parts are equal, except that with `num_outputs` the last may be shorter."""
    along = axis_of(axis, x.rank)
    extent, count = x.shape[along], num_outputs or outputs
    require(count == outputs, f"there are {count} parts for {outputs} outputs")
    if split is not None and split != ():
        lengths = list(listed(split))
    elif num_outputs:
        each = sizes.ceil_divide(extent, count)
        lengths = [each] * (count - 1) + [extent - each * (count - 1)]
    else:
        lengths = [extent // count] * count
    require(len(lengths) == outputs, f"there are {len(lengths)} parts for {outputs} outputs")
    require_equal(sizes.total(lengths), extent, "the sum of the parts and the size of the axis")

    def part(start: Size, length: Size) -> Buffer:
        require(non_negative(length), f"a part cannot have the size {length}")
        return compute(replaced(x.shape, along, length), lambda i: x[replaced(i, along, start + i[along])])

    return list(map(part, accumulate(lengths, initial=0), lengths))


@operator("Shape", moves_data=True)
def shape_of(data: Buffer, *, start: int = 0, end: int | None = None) -> Buffer:
    extents = data.shape[start:end]
    listing = extents or [0]
    return compute([len(extents)], lambda i: piecewise(i[0], [1] * len(listing), lambda n, _: index(listing[n])))


@operator("Size", moves_data=True)
def size_of(data: Buffer) -> Buffer:
    return compute([], lambda _: index(data.size))


@operator("ConstantOfShape", moves_data=True)
def constant_of_shape(*, input: Sequence[Size], value: Array | None = None) -> Buffer:
    if value is not None and value.size != 1:
        raise Malformed(f"value must have one element, but has {value.size}")
    fill = const(0, DType.FLOAT32) if value is None else const(value.item(), DType(value.dtype.name))
    return compute(listed(input), lambda _: fill)
