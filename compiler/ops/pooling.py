"""Pools."""

from collections.abc import Callable, Sequence

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, equal, guard, index, select
from compiler.ir.guards import checked_index, inside
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Shape, Size, product
from compiler.ir.tensor import Unsupported, compute, declare, procedure, reduce, require
from compiler.ops.common import elementwise, listed, require_shape, show
from compiler.ops.reductions import mean_over, reduced
from compiler.ops.registry import operator
from compiler.ops.window import Window, per_axis, read, sliding


def _pooled(x: Buffer, window: Window, element: Callable[[Shape, Shape], Expr]) -> Buffer:
    """`element` gets the batch and channel, and the window's place."""
    return compute([*x.shape[:2], *window.output], lambda i: element(i[:2], i[2:]))


@operator("MaxPool")
def max_pool(
    x: Buffer,
    *,
    kernel_shape: Sequence[int],
    outputs: int = 1,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> list[Buffer]:
    """The second result is the offset in the whole operand of each window's first maximum."""
    window = sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)

    def largest(outer: Shape, at: Shape) -> Expr:
        return reduce("max", window.kernel, lambda k: read(x, outer, window.position(at, k), x.dtype.lowest))

    top = _pooled(x, window, largest)
    if outputs == 1:
        return [top]

    def first_offset(outer: Shape, at: Shape) -> Expr:
        def offset(k: Shape) -> Expr:
            place = outer + window.position(at, k)
            wins = equal(x[place], top[outer + at]) | ~equal(x[place], x[place])
            found = select(wins, index(flatten(place, x.shape)), DType.INT64.highest)
            return guard(inside(place[2:], x.shape[2:]), found, DType.INT64.highest)

        return reduce("min", window.kernel, offset)

    def column_major(offset: Expr) -> Expr:
        rest, turned = offset, index(0)
        for extent in reversed(x.shape[2:]):
            rest, turned = rest / extent, turned * extent + apply("rem", rest, extent)
        return rest * product(x.shape[2:]) + turned

    offsets = _pooled(x, window, first_offset)
    return [top, elementwise(column_major, offsets) if storage_order else offsets]


@operator("AveragePool")
def average_pool(
    x: Buffer,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Buffer:
    """The divisor never counts what `ceil_mode` lets a window hang over the padding, as in PyTorch, whose mode it is.

    PyTorch has no dilated average, and for that one ONNX and onnxruntime give different answers."""
    window = sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and max(window.dilations) > 1:
        floored = sliding(x, kernel_shape, strides, dilations, pads, auto_pad)
        if window.output != floored.output:
            raise Unsupported(
                "ONNX and onnxruntime disagree on the divisor of a dilated window that ceil_mode lets hang over "
                "the padding; pad the operand first, or set count_include_pad to 0"
            )
    return averaged(x, window, count_include_pad)


def averaged(x: Buffer, window: Window, count_include_pad: int) -> Buffer:
    def taps_inside(axis: int, start: Size) -> Size:
        low, high = (-window.before[axis], window.after[axis]) if count_include_pad else (0, 0)
        gap, end = window.dilations[axis], x.shape[2 + axis] + high
        first = sizes.greatest(sizes.ceil_divide(low - start, gap), 0)
        return sizes.least(sizes.ceil_divide(end - start, gap), window.kernel[axis]) - first

    def average(outer: Shape, at: Shape) -> Expr:
        total = reduce("add", window.kernel, lambda k: read(x, outer, window.position(at, k), 0))
        starts = window.position(at, [0] * len(at))
        return total / sizes.greatest(product(map(taps_inside, range(len(at)), starts)), 1)

    return _pooled(x, window, average)


@operator("LpPool")
def lp_pool(
    x: Buffer,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Buffer:
    require(p > 0, f"p is {p}; it must be positive")
    window = sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)

    def norm(outer: Shape, at: Shape) -> Expr:
        total = reduce("add", window.kernel, lambda k: apply("pow", abs(read(x, outer, window.position(at, k), 0)), p))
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
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Buffer:
    """The offsets count through the whole result. Where two are equal, the later element wins."""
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
