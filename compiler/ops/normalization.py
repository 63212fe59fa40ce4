"""Softmax and the normalisations. A variance is always taken about the mean, never as a difference of squares."""

from collections.abc import Sequence

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, cast
from compiler.ir.sizes import Shape
from compiler.ir.tensor import Unsupported, compute, converted, require
from compiler.ops.common import axis_of, broadcast, dtype_of, elementwise, require_broadcasts_to, require_shape
from compiler.ops.reductions import mean_over, reduced
from compiler.ops.registry import operator


def softmax_over(x: Buffer, axes: Sequence[int]) -> Buffer:
    """A row that is all minus infinity gives NaN, which exporters test for."""
    top = reduced("max", x.shape, axes, lambda i: x[i])
    powers = elementwise(lambda value, shift: apply("exp", value - shift), x, top)
    scale = reduced("add", x.shape, axes, lambda i: powers[i], lambda total: 1 / total)
    return elementwise(Expr.__mul__, powers, scale)


def softmax_axes(rank: int, axis: int | None, opset: int) -> Sequence[int]:
    """Before opset 13, a row was everything from the axis on."""
    if opset < 13:
        return range(axis_of(1 if axis is None else axis, rank), rank)
    return [axis_of(-1 if axis is None else axis, rank)]


@operator("Softmax")
def softmax(x: Buffer, *, opset: int, axis: int | None = None) -> Buffer:
    return softmax_over(x, softmax_axes(x.rank, axis, opset))


@operator("LogSoftmax")
def log_softmax(x: Buffer, *, opset: int, axis: int | None = None) -> Buffer:
    axes = softmax_axes(x.rank, axis, opset)
    top = reduced("max", x.shape, axes, lambda i: x[i])
    total = reduced("add", x.shape, axes, lambda i: apply("exp", x[i] - broadcast(top, i)), lambda s: apply("log", s))
    return elementwise(lambda value, shift, log_total: value - shift - log_total, x, top, total)


def moments(x: Buffer, axes: Sequence[int]) -> tuple[Buffer, Buffer]:
    """The mean and the variance, with the axes kept."""
    mean = mean_over(x.shape, axes, lambda i: x[i])
    return mean, mean_over(x.shape, axes, lambda i: apply("pow", x[i] - broadcast(mean, i), 2))


def inverse_deviation(variance: Expr, epsilon: float) -> Expr:
    return 1 / apply("sqrt", variance + epsilon)


@operator("LayerNormalization", moves_data=True)
def layer_normalization(
    x: Buffer, scale: Buffer, bias: Buffer | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Buffer, Buffer, Buffer]:
    """The statistics have the stash type, whatever the operand's."""
    wide = DType.FLOAT64 if x.dtype == DType.FLOAT64 else DType.FLOAT32
    data = converted(x, wide)
    mean, variance = moments(data, range(axis_of(axis, x.rank), x.rank))
    inverse = elementwise(lambda v: inverse_deviation(v, epsilon), variance)
    require_broadcasts_to(scale, x.shape, "the scale")
    require_broadcasts_to(bias or scale, x.shape, "the bias")

    def element(i: Shape) -> Expr:
        y = (data[i] - broadcast(mean, i)) * broadcast(inverse, i) * cast(broadcast(scale, i), wide)
        return cast(y + cast(broadcast(bias, i), wide) if bias else y, x.dtype)

    return compute(x.shape, element), converted(mean, dtype_of(stash_type)), converted(inverse, dtype_of(stash_type))


@operator("BatchNormalization", moves_data=True)
def batch_normalization(
    x: Buffer,
    scale: Buffer,
    bias: Buffer,
    mean: Buffer,
    var: Buffer,
    *,
    outputs: int = 1,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Buffer:
    """Each channel has its statistics. Without `spatial`, which opset 9 dropped, each element of a sample has."""
    if training_mode or outputs > 1:
        raise Unsupported("it is in training mode; export the model for inference")
    require(x.rank >= 2, f"the operand needs a batch and a channel axis, but has rank {x.rank}")
    last = 2 if spatial else x.rank
    for operand in (scale, bias, mean, var):
        require_shape(operand, x.shape[1:last], "each of scale, bias, mean and variance")
    wide = DType.FLOAT64 if x.dtype == DType.FLOAT64 else DType.FLOAT32
    factor = elementwise(lambda s, v: cast(s, wide) * inverse_deviation(cast(v, wide), epsilon), scale, var)

    def element(i: Shape) -> Expr:
        c = i[1:last]
        return cast((cast(x[i], wide) - cast(mean[c], wide)) * factor[c] + cast(bias[c], wide), x.dtype)

    return compute(x.shape, element)
