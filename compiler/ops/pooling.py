"""Pooling over sliding windows and over whole images, and MaxUnpool."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import FALSE, Buffer, Expr, apply, const, equal, guard, index, maximum, non_negative, same, select
from compiler.ir.guards import checked_index, inside
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Shape, Size, product
from compiler.ir.tensor import Unsupported, compute, declare, procedure, reduce, require
from compiler.ops.common import elementwise, listed, replaced, require_dtype, require_shape, show
from compiler.ops.reductions import mean_over, reduced
from compiler.ops.registry import operator
from compiler.ops.window import PerAxis, Window, channels_first, make_window, per_axis

_WIDEST_MASKED_WINDOW = 32  # A row of such a window becomes one nested expression.


@dataclass(frozen=True, kw_only=True)
class _PoolOptions:
    kernel_shape: Sequence[int]
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    dilations: PerAxis = None
    pads: PerAxis = None
    strides: PerAxis = None

    def window(self, x: Buffer) -> Window:
        """As in onnxruntime, an axis that is short of one window by less than a stride still gets that window."""
        geometry = self.kernel_shape, self.strides, self.dilations, self.pads
        window = make_window(x, *geometry, self.auto_pad, self.ceil_mode)

        def count(axis: int) -> Size:
            extent, stride = x.shape[2 + axis], window.strides[axis]
            span = (self.kernel_shape[axis] - 1) * window.dilations[axis] + 1
            whole = span - window.before[axis] - window.after[axis]
            always_fits = self.auto_pad.startswith("SAME") or sizes.never_negative(sizes.greatest(extent, 1) - whole)
            if always_fits or stride == 1:
                return window.output[axis]
            return sizes.greatest(window.output[axis], sizes.clamp(extent - sizes.greatest(whole - stride, 0), 0, 1))

        return replace(window, output=tuple(map(count, range(len(window.output)))))


def _pooled(x: Buffer, window: Window, element: Callable[[Shape, Shape], Expr]) -> Buffer:
    """Computes `element(outer, at)` for each batch and channel `outer`, and each position `at` of the window."""
    return compute([*x.shape[:2], *window.output], lambda i: element(i[:2], i[2:]))


def _overlaps_widely(window: Window) -> bool:
    """Whether a pass along each axis reads under half as many elements as whole windows do."""
    taps = list(map(sizes.largest, window.kernel))
    return max(window.strides) == 1 and math.prod(taps) > 2 * sum(taps)


def _largest_by_axes(x: Buffer, window: Window) -> Buffer:
    """The maximum of a window is the maximum of its lines' maxima, and neighbouring windows share those."""

    def along(x: Buffer, axis: int) -> Buffer:
        def element(i: Shape, k: Shape) -> Expr:
            place = i[2 + axis] + k[0] * window.dilations[axis] - window.before[axis]
            return guard(inside([place], [x.shape[2 + axis]]), x[replaced(i, 2 + axis, place)], x.dtype.lowest)

        shape, taps = replaced(x.shape, 2 + axis, window.output[axis]), window.taps_within(x)[axis]
        return compute(shape, lambda i: reduce("max", [taps], partial(element, i)))

    return functools.reduce(along, reversed(range(len(window.kernel))), x)


@operator("MaxPool")
def max_pool(x: Buffer, *, options: _PoolOptions, outputs: int = 1, storage_order: int = 0) -> list[Buffer]:
    """The second result is the offset in the whole operand of each window's first maximum."""
    window = options.window(x)

    def largest(outer: Shape, at: Shape) -> Expr:
        return reduce("max", window.taps_within(x), lambda k: window.read(x, outer, at, k, x.dtype.lowest))

    top = _largest_by_axes(x, window) if _overlaps_widely(window) else _pooled(x, window, largest)
    if outputs == 1:
        return [top]

    def first_offset(outer: Shape, at: Shape) -> Expr:
        def offset(k: Shape) -> Expr:
            place = outer + window.position(at, k)
            wins = equal(x[place], top[outer + at]) | ~equal(x[place], x[place])
            found = select(wins, index(flatten(place, x.shape)), DType.INT64.highest)
            return guard(inside(place[2:], x.shape[2:]), found, DType.INT64.highest)

        return reduce("min", window.taps_within(x), offset)

    def column_major(offset: Expr) -> Expr:
        rest, transposed = offset, index(0)
        for extent in reversed(x.shape[2:]):
            rest, transposed = rest / extent, transposed * extent + apply("rem", rest, extent)
        return rest * product(x.shape[2:]) + transposed

    offsets = _pooled(x, window, first_offset)
    return [top, elementwise(column_major, offsets) if storage_order else offsets]


@operator("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(x: Buffer, *, options: _PoolOptions) -> Buffer:
    return channels_first(lambda image: max_pool(image, options=options)[0], x)


@operator("com.microsoft.MaxpoolWithMask")
def masked_max_pool(x: Buffer, mask: Buffer, *, options: _PoolOptions, storage_order: int = 0) -> Buffer:
    """Each row of a window ends at the first 0 in the mask.

    Only onnxruntime's code defines this operator, and this follows two oddities of it. A plane of several axes keeps
    its first element whatever the mask holds. And a plane's offset is wrapped by the mask's number of planes."""
    window = options.window(x)
    require_dtype("the operand", [DType.FLOAT32], x)
    require_dtype("the mask", [DType.INT32], mask)
    require(mask.rank == x.rank, f"the mask must have {x.rank} axes, but has shape {show(mask.shape)}")
    require_shape(mask, [*mask.shape[:2], *x.shape[2:]], "the mask")
    planes, plane = product(mask.shape[:2]), x.shape[2:]
    require(non_negative(planes - 1), "the mask is empty")
    if options.kernel_shape[-1] > _WIDEST_MASKED_WINDOW:
        raise Unsupported(f"its window is {options.kernel_shape[-1]} wide; at most {_WIDEST_MASKED_WINDOW} is taken")
    lowest: Expr = const(float(x.dtype.finfo.min), x.dtype)

    def largest_in_row(outer: Shape, at: Shape, row: Shape) -> Expr:
        start, top = flatten(outer, x.shape[:2]) * product(plane) % planes, lowest
        for tap in reversed(range(options.kernel_shape[-1])):
            place = window.position(at, (*row, tap))
            offset = flatten(place, plane)
            goes_on = ~equal(mask[unflatten(start + offset, mask.shape)], 0) | (same(offset, 0) if row else FALSE)
            top = guard(inside(place, plane), select(goes_on, maximum(x[outer + place], top), lowest), top)
        return top

    return _pooled(x, window, lambda outer, at: reduce("max", window.kernel[:-1], partial(largest_in_row, outer, at)))


@operator("AveragePool")
def average_pool(x: Buffer, *, options: _PoolOptions, count_include_pad: int = 0) -> Buffer:
    """The divisor never counts taps that `ceil_mode` puts beyond the padding. PyTorch, the mode's source, agrees."""
    window = options.window(x)
    is_dilated = max(window.dilations) > 1  # PyTorch has no dilated average that could settle the case below.
    if count_include_pad and is_dilated and window.output != replace(options, ceil_mode=0).window(x).output:
        raise Unsupported(
            "ONNX and onnxruntime disagree on the divisor of a dilated window that ceil_mode lets hang over "
            "the padding; pad the operand first, or set count_include_pad to 0"
        )
    return averaged(x, window, count_include_pad)


def averaged(x: Buffer, window: Window, count_include_pad: int) -> Buffer:
    def taps_inside(axis: int, start: Size) -> Size:
        low, high = (-window.before[axis], window.after[axis]) if count_include_pad else (0, 0)
        dilation, end = window.dilations[axis], x.shape[2 + axis] + high
        first = sizes.greatest(sizes.ceil_divide(low - start, dilation), 0)
        return sizes.least(sizes.ceil_divide(end - start, dilation), window.kernel[axis]) - first

    def average(outer: Shape, at: Shape) -> Expr:
        total = reduce("add", window.taps_within(x), lambda k: window.read(x, outer, at, k))
        starts = window.position(at, [0] * len(at))
        return total / sizes.greatest(product(map(taps_inside, range(len(at)), starts)), 1)

    return _pooled(x, window, average)


@operator("LpPool")
def lp_pool(x: Buffer, *, options: _PoolOptions, p: int = 2) -> Buffer:
    require(p > 0, f"p is {p}; it must be positive")
    window = options.window(x)

    def norm(outer: Shape, at: Shape) -> Expr:
        total = reduce("add", window.taps_within(x), lambda k: apply("pow", abs(window.read(x, outer, at, k)), p))
        return apply("pow", total, 1 / p)

    return _pooled(x, window, norm)


@operator("GlobalAveragePool")
def global_average_pool(x: Buffer) -> Buffer:
    return mean_over(x.shape, range(2, x.rank), lambda i: x[i])


@operator("GlobalMaxPool")
def global_max_pool(x: Buffer) -> Buffer:
    return reduced("max", x.shape, range(2, x.rank), lambda i: x[i])


@operator("GlobalLpPool")
def global_lp_pool(x: Buffer, *, p: int = 2) -> Buffer:
    require(p > 0, f"p is {p}; it must be positive")
    axes = range(2, x.rank)
    return reduced("add", x.shape, axes, lambda i: apply("pow", abs(x[i]), p), lambda total: apply("pow", total, 1 / p))


@operator("MaxUnpool", moves_data=True)
def max_unpool(
    x: Buffer,
    offsets: Buffer,
    *,
    kernel_shape: Sequence[int],
    output_shape: Sequence[Size] = (),
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Buffer:
    """Each offset is a row-major position in the whole result. Where two offsets are equal, the later element wins."""
    rank = len(kernel_shape)
    require(x.rank == rank + 2, f"a window of shape {show(kernel_shape)} does not fit an operand of {show(x.shape)}")
    require_shape(offsets, x.shape, "the indices")
    pads, strides = per_axis("pads", pads, 2 * rank, 0), per_axis("strides", strides, rank, 1)
    spans = zip(x.shape[2:], strides, per_axis("kernel_shape", kernel_shape, rank, 1), pads, pads[rank:])
    inferred = [*x.shape[:2], *((extent - 1) * stride + taps - low - high for extent, stride, taps, low, high in spans)]
    y = declare(x.dtype, listed(output_shape) or inferred)
    require(y.rank == x.rank, f"output_shape {show(y.shape)} must have {x.rank} entries")
    with procedure(y) as b:
        with b.loops("i", y.shape) as i:
            b.store(y[i], 0)
        with b.loops("i", x.shape) as i:
            b.store(y[unflatten(checked_index(offsets[i], y.size), y.shape)], x[i])
    return y
