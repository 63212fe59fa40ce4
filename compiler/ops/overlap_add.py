"""Operators that spread each element over a window of a larger image, and add where windows overlap.

ConvTranspose is a plain convolution followed by Col2Im, so it never multiplies the zeros that a stride inserts.
Along one axis, with stride `s`, the full result is `y[s*q + k] += x[q] * w[k]`. Where `s` divides the kernel, every
phase `r` of the result takes the same number of taps, and is a convolution of its own:

    y[s*q + r] = sum over t of x[q - t] * w[s*t + r]

The phases become filters of one convolution, and Col2Im only interleaves them. Along any other axis, each tap becomes
a filter, and Col2Im does the adding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from compiler.ir.expr import Buffer, Expr, below, guard, same
from compiler.ir.guards import all_of, inside
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Shape, Size, ceil_divide, clamp, greatest, product
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import fixed, listed, one_of, require_equal, require_shape, show
from compiler.ops.convolution import ConvOptions, convolved
from compiler.ops.registry import operator
from compiler.ops.window import AUTO_PADS, PerAxis, Window, per_axis


@dataclass(frozen=True)
class _Blocks:
    """Along one axis, element `k < length` of block `q < count` lands at `q * stride + k * dilation - before`."""

    count: Size
    length: Size
    stride: int
    dilation: int
    before: Size

    @property
    def overlap(self) -> Size:
        """The most elements that can land on one position."""
        return ceil_divide(self.length, self.stride) if self.dilation == 1 else self.length

    def source(self, place: Size, n: Size) -> tuple[Size, Size, Expr]:
        """Returns the block and the element of the `n`th candidate to land on `place`, and whether it exists."""
        at = place + self.before
        if self.dilation == 1:
            q, k = at // self.stride - n, at % self.stride + n * self.stride
            return q, k, inside([q], [self.count]) & below(k, self.length)
        start = at - n * self.dilation
        return start // self.stride, n, inside([start // self.stride], [self.count]) & same(start % self.stride, 0)


def _overlap_sum(axes: Sequence[_Blocks], place: Shape, read: Callable[[Shape, Shape], Expr]) -> Expr:
    """Sums `read(block, element)` over all the elements that land on `place`."""

    def term(n: Shape) -> Expr:
        block, element, exists = zip(*map(_Blocks.source, axes, place, n))
        return guard(all_of(exists), read(block, element), 0)

    return reduce("add", [axis.overlap for axis in axes], term)


@operator("Col2Im")
def col2im(
    columns: Buffer,
    *,
    image_shape: Sequence[Size],
    block_shape: Sequence[Size],
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Buffer:
    image, block = listed(image_shape), [fixed(length, "a block's size") for length in listed(block_shape)]
    rank = len(image)
    require(columns.rank == 3, f"the columns must have rank 3, but have shape {show(columns.shape)}")
    require(len(block) == rank > 0 and min(block) > 0, f"blocks of {show(block)} do not fit an image of {show(image)}")
    pads = per_axis("pads", pads, 2 * rank, 0)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    axes = []
    for extent, length, stride, dilation, low, high in zip(image, block, strides, dilations, pads, pads[rank:]):
        count = (extent + low + high - (length - 1) * dilation - 1) // stride + 1
        axes.append(_Blocks(greatest(count, 0), length, stride, dilation, low))
    channels, counts = columns.shape[1] // product(block), [axis.count for axis in axes]
    require_shape(columns, [columns.shape[0], channels * product(block), product(counts)], "the columns")

    def read(i: Shape, q: Shape, k: Shape) -> Expr:
        return columns[i[0], flatten((i[1], *k), [channels, *block]), flatten(q, counts)]

    return compute([columns.shape[0], channels, *image], lambda i: _overlap_sum(axes, i[2:], partial(read, i)))


@dataclass(frozen=True)
class _Polyphase:
    """One axis of a ConvTranspose: the taps and padding of a plain convolution, and the blocks that it produces."""

    taps: int
    dilation: int
    before: Size
    after: Size
    blocks: _Blocks


def _polyphase(extent: Size, length: int, stride: int, dilation: int, before: Size, after: Size) -> _Polyphase:
    """Plans one axis. `before` and `after` are cropped from the full result, and the blocks in them are skipped."""
    if stride > 1 and (dilation > 1 or length % stride):
        return _Polyphase(1, 1, 0, 0, _Blocks(extent, length, stride, dilation, before))
    reach = (length // stride - 1) * dilation
    low, high = (reach - clamp(crop // stride, 0, reach) for crop in (before, after))
    blocks = _Blocks(extent + low + high - reach, stride, stride, 1, before - (reach - low) * stride)
    return _Polyphase(length // stride, dilation, low, high, blocks)


def _columns(x: Buffer, w: Buffer, axes: Sequence[_Polyphase], stacked: Sequence[Size], group: int) -> Buffer:
    """Computes the plain convolution, whose filters are `stacked` by group, element of a block, and output channel."""
    taps, dilations, before, after = zip(*((axis.taps, axis.dilation, axis.before, axis.after) for axis in axes))
    window = Window(taps, [1] * len(axes), dilations, before, after, tuple(axis.blocks.count for axis in axes))
    depth = w.shape[0] // group

    def weight(i: Shape) -> Expr:
        g, *element, f = unflatten(i[0], stacked)
        tap = [k + (axis.taps - 1 - t) * axis.blocks.stride for axis, k, t in zip(axes, element, i[2:])]
        return w[(g * depth + i[1], f, *tap)]

    weights, padded = compute([product(stacked), depth, *taps], weight), window.padded(x)
    return convolved(x.shape, weights.shape, window, group, lambda i: padded[i], lambda i: weights[i], None)


@operator("ConvTranspose")
def conv_transpose(
    x: Buffer,
    w: Buffer,
    b: Buffer | None = None,
    *,
    options: ConvOptions,
    output_padding: PerAxis = None,
    output_shape: PerAxis = None,
) -> Buffer:
    """Here `pads` crop the result. `output_shape` and the SAME modes decide the result's size, and so the pads."""
    kernel = [fixed(length, "the size of a filter") for length in options.kernel(w)]
    rank, group = len(kernel), options.group
    require(x.rank == w.rank > 2 and min(kernel) > 0, f"filters {show(w.shape)} do not fit an operand {show(x.shape)}")
    require(group > 0 and w.shape[0] % group == 0, f"{w.shape[0]} channels do not divide into {group} groups")
    require_equal(x.shape[1], w.shape[0], "the operand's channels and those that the filters take")
    filters = w.shape[1] * group
    if b:
        require_shape(b, [filters], "the bias")
    auto_pad = one_of("auto_pad", options.auto_pad or "NOTSET", AUTO_PADS)
    strides = per_axis("strides", options.strides, rank, 1)
    dilations = per_axis("dilations", options.dilations, rank, 1)
    pads = per_axis("pads", options.pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    extra = per_axis("output_padding", output_padding, rank, 0)
    if output_shape and len(output_shape) == x.rank:  # Some exporters include the batch and the channels.
        output_shape = output_shape[2:]

    axes: list[_Polyphase] = []
    image: list[Size] = []
    for axis, (extent, length, stride, dilation) in enumerate(zip(x.shape[2:], kernel, strides, dilations)):
        full = (extent - 1) * stride + (length - 1) * dilation + 1
        before: Size = pads[axis]
        size = full + extra[axis] - before - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = per_axis("output_shape", output_shape, rank, 0)[axis] if output_shape else extent * stride
            cropped = greatest(full + extra[axis] - wanted, 0)
            before = cropped // 2 if auto_pad == "SAME_UPPER" else (cropped + 1) // 2
            size = wanted if output_shape else full + extra[axis] - cropped
        axes.append(_polyphase(extent, length, stride, dilation, before, full - before - size))
        image.append(size)

    blocks = [axis.blocks for axis in axes]
    stacked = [group, *(each.length for each in blocks), w.shape[1]]
    columns = _columns(x, w, axes, stacked, group)

    def element(i: Shape) -> Expr:
        g, f = unflatten(i[1], [group, w.shape[1]])
        total = _overlap_sum(blocks, i[2:], lambda q, k: columns[(i[0], flatten((g, *k, f), stacked), *q)])
        return total + b[i[1]] if b else total

    return compute([x.shape[0], filters, *image], element)
