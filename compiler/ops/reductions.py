"""Reductions over axes."""

from collections.abc import Callable, Sequence

from compiler.ir import tensor
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, OnExpr, apply, as_expr, below, cast, equal, index, same, select
from compiler.ir.offsets import flatten
from compiler.ir.reductions import ARG_MAX, ARG_MIN, Reducer, Terms
from compiler.ir.sizes import Shape, Size, greatest, product
from compiler.ir.tensor import compute, converted, require
from compiler.ops.common import axes_of, axis_of, broadcast, elementwise, replaced, show
from compiler.ops.registry import operator
from compiler.ops.shaping import reshaped

Reduction = Callable[[Buffer, Sequence[int]], Buffer]


def reduced(
    op: str | Reducer, shape: Shape, axes: Sequence[int], element: Callable[[Shape], Expr], finish: OnExpr = lambda x: x
) -> Buffer:
    """Reduces `element(i)` by `op` over some axes of `shape`, and applies `finish`. Those axes stay, with size 1."""
    axes = sorted(axes)

    def total(i: Shape) -> Expr:
        def term(k: Shape) -> Expr:
            return element(tuple(k[axes.index(axis)] if axis in axes else at for axis, at in enumerate(i)))

        return finish(tensor.reduce(op, [shape[axis] for axis in axes], term))

    return compute([1 if axis in axes else extent for axis, extent in enumerate(shape)], total)


def mean_over(shape: Shape, axes: Sequence[int], element: Callable[[Shape], Expr]) -> Buffer:
    """ONNX leaves the mean of no elements undefined. Here it is 0, as in onnxruntime."""
    count = greatest(product(shape[axis] for axis in axes), 1)
    return reduced("add", shape, axes, element, lambda total: total / as_expr(count, total.dtype))


def without_axes(x: Buffer, axes: Sequence[int]) -> Buffer:
    return reshaped(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def _reduction(name: str, over_axes: Reduction) -> None:
    @operator(name)
    def define(
        data: Buffer, *, axes: Sequence[Size] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Buffer:
        everything = [] if noop_with_empty_axes else list(range(data.rank))
        along = everything if axes is None or axes == () else axes_of(axes, data.rank)
        kept = over_axes(data, along)
        return kept if keepdims else without_axes(kept, along)


def _simple(op: str, before: OnExpr = lambda x: x) -> Reduction:
    return lambda x, axes: reduced(op, x.shape, axes, lambda i: before(x[i]))


def _in_floats(reduction: Reduction) -> Reduction:
    return lambda x, axes: converted(reduction(x if x.dtype.is_float else converted(x, DType.FLOAT64), axes), x.dtype)


def _followed_by(op: str, reduction: Reduction) -> Reduction:
    return _in_floats(lambda x, axes: elementwise(lambda total: apply(op, total), reduction(x, axes)))


def _log_sum_exp(x: Buffer, axes: Sequence[int]) -> Buffer:
    """The largest value is subtracted first, so that nothing overflows, unless that value is infinite."""
    shift = reduced("max", x.shape, axes, lambda i: x[i], lambda top: select(equal(top - top, 0), top, 0))
    total = reduced("add", x.shape, axes, lambda i: apply("exp", x[i] - broadcast(shift, i)))
    return elementwise(lambda a, b: apply("log", a) + b, total, shift)


def _mean(x: Buffer, axes: Sequence[int]) -> Buffer:
    """Small integers are summed in 64 bits."""
    wide = x.dtype if x.dtype.is_float or x.dtype.bytes == 8 else DType.INT64
    return converted(mean_over(x.shape, axes, lambda i: cast(x[i], wide)), x.dtype)


_reduction("ReduceSum", _simple("add"))
_reduction("ReduceProd", _simple("mul"))
_reduction("ReduceMax", _simple("max"))
_reduction("ReduceMin", _simple("min"))
_reduction("ReduceL1", _simple("add", abs))
_reduction("ReduceSumSquare", _simple("add", lambda x: x * x))
_reduction("ReduceL2", _followed_by("sqrt", _simple("add", lambda x: x * x)))
_reduction("ReduceLogSum", _followed_by("log", _simple("add")))
_reduction("ReduceLogSumExp", _in_floats(_log_sum_exp))
_reduction("ReduceMean", _mean)


def position_among(shape: Shape, axes: Sequence[int], i: Shape) -> Size:
    return flatten([i[axis] for axis in axes], [shape[axis] for axis in axes])


def position_of(best: Reducer, x: Buffer, axes: Sequence[int], *, last: bool = False) -> Buffer:
    """Returns the row-major position, within `axes`, of the first best value, or with `last` of the last."""
    sign = -1 if last else 1  # The lowest position wins a tie.

    def candidate(i: Shape) -> Expr:
        return Terms((x[i], index(sign * position_among(x.shape, axes, i))))

    return reduced(best, x.shape, axes, candidate, lambda position: position * sign)


def _arg_reduction(name: str, best: Reducer) -> None:
    @operator(name)
    def define(data: Buffer, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Buffer:
        along = axis_of(axis, data.rank)
        others = replaced(data.shape, along)
        message = f"axis {axis} needs an element to choose, but the shape is {show(data.shape)}"
        require(below(0, data.shape[along]) | same(product(others), 0), message)
        kept = position_of(best, data, [along], last=bool(select_last_index))
        return kept if keepdims else reshaped(kept, others)


_arg_reduction("ArgMax", ARG_MAX)
_arg_reduction("ArgMin", ARG_MIN)
