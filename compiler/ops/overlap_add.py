"""Operators that spread each element over a window of a larger image, and add where windows overlap.

ConvTranspose is a plain convolution followed by Col2Im, so it never multiplies the zeros that a stride inserts.
Along one axis, with stride `s`, the full result is `y[s*q + k] += x[q] * w[k]`. Where `s` divides the kernel, every
phase `r` of the result takes as many taps, and is a convolution of its own:

    y[s*q + r] = sum over t of x[q - t] * w[s*t + r]

The phases become filters of one convolution, and Col2Im only interleaves them. Along any other axis, each tap becomes
a filter, and Col2Im does the adding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.ir.expr import Buffer, Expr, below, guard, same
from compiler.ir.guards import all_of, inside
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Shape, Size, ceil_divide, clamp, greatest, product
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import fixed, listed, one_of, require_equal, require_shape, show
from compiler.ops.convolution import convolved, kernel_of
from compiler.ops.registry import operator
from compiler.ops.window import AUTO_PADS, Window, per_axis


@dataclass(frozen=True)
class _Blocks:
    """Along one axis, element `k < length` of block `q < count` lands at `q * stride + k * gap - before`."""

    count: Size
    length: Size
    stride: int
    gap: int
    before: Size

    @property
    def overlap(self) -> Size:
        """How many elements may land in one place."""
        return ceil_divide(self.length, self.stride) if self.gap == 1 else self.length

    def source(self, place: Size, n: Size) -> tuple[Size, Size, Expr]:
        """The block and the element of the `n`th that may land in a place, and whether there is one."""
        at = place + self.before
        if self.gap == 1:
            q, k = at // self.stride - n, at % self.stride + n * self.stride
            return q, k, inside([q], [self.count]) & below(k, self.length)
        start = at - n * self.gap
        return start // self.stride, n, inside([start // self.stride], [self.count]) & same(start % self.stride, 0)


def _landed(axes: Sequence[_Blocks], place: Shape, read: Callable[[Shape, Shape], Expr]) -> Expr:
    """The sum of `read(block, element)` over all that lands in one place."""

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
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Buffer:
    image, block = listed(image_shape), [fixed(length, "a block's size") for length in listed(block_shape)]
    rank = len(image)
    require(columns.rank == 3, f"the columns must have rank 3, but have shape {show(columns.shape)}")
    require(len(block) == rank > 0 and min(block) > 0, f"blocks of {show(block)} do not fit an image of {show(image)}")
    pads = per_axis("pads", pads, 2 * rank, 0)
    steps = zip(per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1))
    axes = [
        _Blocks(greatest((extent + low + high - (length - 1) * gap - 1) // stride + 1, 0), length, stride, gap, low)
        for extent, length, (stride, gap), low, high in zip(image, block, steps, pads, pads[rank:])
    ]
    channels, counts = columns.shape[1] // product(block), [axis.count for axis in axes]
    require_shape(columns, [columns.shape[0], channels * product(block), product(counts)], "the columns")

    def element(i: Shape) -> Expr:
        return _landed(
            axes, i[2:], lambda q, k: columns[i[0], flatten((i[1], *k), [channels, *block]), flatten(q, counts)]
        )

    return compute([columns.shape[0], channels, *image], element)


@operator("ConvTranspose")
def conv_transpose(
    x: Buffer,
    w: Buffer,
    b: Buffer | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Buffer:
    """Here `pads` crop the result. `output_shape` and the SAME modes decide the result's size, and so the pads."""
    kernel = [fixed(length, "the size of a filter") for length in kernel_of(w, kernel_shape)]
    rank = len(kernel)
    require(x.rank == w.rank > 2 and min(kernel) > 0, f"filters {show(w.shape)} do not fit an operand {show(x.shape)}")
    require(group > 0 and w.shape[0] % group == 0, f"{w.shape[0]} channels do not divide into {group} groups")
    require_equal(x.shape[1], w.shape[0], "the operand's channels and those that the filters take")
    filters = w.shape[1] * group
    if b:
        require_shape(b, [filters], "the bias")
    auto_pad = one_of("auto_pad", auto_pad or "NOTSET", AUTO_PADS)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    extra = per_axis("output_padding", output_padding, rank, 0)
    if output_shape and len(output_shape) == x.rank:  # Some exporters include the batch and the channels.
        output_shape = output_shape[2:]

    axes: list[_Split] = []
    image: list[Size] = []
    for axis, (extent, length, stride, gap) in enumerate(zip(x.shape[2:], kernel, strides, dilations)):
        full = (extent - 1) * stride + (length - 1) * gap + 1
        before: Size = pads[axis]
        size = full + extra[axis] - before - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = per_axis("output_shape", output_shape, rank, 0)[axis] if output_shape else extent * stride
            cropped = greatest(full + extra[axis] - wanted, 0)
            before = cropped // 2 if auto_pad == "SAME_UPPER" else (cropped + 1) // 2
            size = wanted if output_shape else full + extra[axis] - cropped
        axes.append(_split(extent, length, stride, gap, before, full - before - size))
        image.append(size)

    blocks = [axis.blocks for axis in axes]
    stacked = [group, *(each.length for each in blocks), w.shape[1]]
    columns = _columns(x, w, axes, stacked)

    def element(i: Shape) -> Expr:
        g, f = unflatten(i[1], [group, w.shape[1]])
        total = _landed(blocks, i[2:], lambda q, k: columns[(i[0], flatten((g, *k, f), stacked), *q)])
        return total + b[i[1]] if b else total

    return compute([x.shape[0], filters, *image], element)


@dataclass(frozen=True)
class _Split:
    """One axis of a ConvTranspose: a convolution with so many taps and such padding, and the blocks that it gives."""

    taps: int
    gap: int
    before: Size
    after: Size
    blocks: _Blocks


def _split(extent: Size, length: int, stride: int, gap: int, before: Size, after: Size) -> _Split:
    """`before` and `after` are cropped from the full result. Blocks that they would cover are not computed."""
    if stride > 1 and (gap > 1 or length % stride):
        return _Split(1, 1, 0, 0, _Blocks(extent, length, stride, gap, before))
    reach = (length // stride - 1) * gap
    low, high = (reach - clamp(crop // stride, 0, reach) for crop in (before, after))
    blocks = _Blocks(extent + low + high - reach, stride, stride, 1, before - (reach - low) * stride)
    return _Split(length // stride, gap, low, high, blocks)


def _columns(x: Buffer, w: Buffer, axes: Sequence[_Split], stacked: Sequence[Size]) -> Buffer:
    """The convolution. Its filters are `stacked` by group, by element of a block, and by channel of the result."""
    taps, gaps, before, after, counts = zip(*((a.taps, a.gap, a.before, a.after, a.blocks.count) for a in axes))
    window = Window(taps, [1] * len(axes), gaps, before, after, counts)
    group = fixed(stacked[0], "the number of groups")
    depth = w.shape[0] // group

    def weight(i: Shape) -> Expr:
        g, *element, f = unflatten(i[0], stacked)
        tap = [k + (axis.taps - 1 - t) * axis.blocks.stride for axis, k, t in zip(axes, element, i[2:])]
        return w[(g * depth + i[1], f, *tap)]

    weights, padded = compute([product(stacked), depth, *taps], weight), window.padded(x)
    return convolved(x.shape, weights.shape, window, group, lambda i: padded[i], lambda i: weights[i], None)
