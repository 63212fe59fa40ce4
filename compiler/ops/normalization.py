"""Softmax, Hardmax and the normalisations. A variance is taken about the mean, never as a difference of squares."""

from collections.abc import Sequence

from compiler.ir.expr import Buffer, Expr, apply, cast, equal, guard, same, select
from compiler.ir.guards import inside
from compiler.ir.reductions import ARG_MAX
from compiler.ir.sizes import Shape
from compiler.ir.tensor import Unsupported, compute, converted, reduce, require
from compiler.ops import common
from compiler.ops.common import axis_of, broadcast, dtype_of, elementwise, replaced, require_broadcast, working_type
from compiler.ops.reductions import mean_over, position_among, position_of, reduced
from compiler.ops.registry import operator
from compiler.ops.shaping import reshaped


def softmax_over(x: Buffer, axes: Sequence[int]) -> Buffer:
    """A row that is all minus infinity gives NaN, which exporters test for."""
    top = reduced("max", x.shape, axes, lambda i: x[i])
    powers = elementwise(lambda value, shift: apply("exp_flushed", value - shift), x, top)
    scale = reduced("add", x.shape, axes, lambda i: powers[i], lambda total: 1 / total)
    return elementwise(Expr.__mul__, powers, scale)


def softmax_axes(rank: int, axis: int | None, opset: int) -> Sequence[int]:
    """Returns the axes that form one row. Before opset 13, those were all the axes from `axis` on."""
    if opset < 13:
        return range(axis_of(1 if axis is None else axis, rank), rank)
    return [axis_of(-1 if axis is None else axis, rank)]


@operator("Softmax")
def softmax(x: Buffer, *, opset: int, axis: int | None = None) -> Buffer:
    return softmax_over(x, softmax_axes(x.rank, axis, opset))


@operator("LogSoftmax")
def log_softmax(x: Buffer, *, opset: int, axis: int | None = None) -> Buffer:
    """Each maximum adds exactly 1 to the sum. The others are summed apart, so that a tiny loss is not rounded to 0."""
    axes = softmax_axes(x.rank, axis, opset)
    top = reduced("max", x.shape, axes, lambda i: x[i])

    def gap(i: Shape) -> Expr:
        return x[i] - broadcast(top, i)

    maxima = reduced("add", x.shape, axes, lambda i: cast(equal(gap(i), 0), x.dtype))
    others = reduced("add", x.shape, axes, lambda i: select(equal(gap(i), 0), 0, apply("exp_flushed", gap(i))))
    total = elementwise(lambda count, rest: apply("log1p", count - 1 + rest), maxima, others)
    return elementwise(lambda value, shift, log_total: value - shift - log_total, x, top, total)


@operator("Hardmax")
def hardmax(x: Buffer, *, opset: int, axis: int | None = None) -> Buffer:
    axes = softmax_axes(x.rank, axis, opset)
    first = position_of(ARG_MAX, x, axes)
    return compute(x.shape, lambda i: cast(equal(broadcast(first, i), position_among(x.shape, axes, i)), x.dtype))


def moments(x: Buffer, axes: Sequence[int]) -> tuple[Buffer, Buffer]:
    """Returns the mean and the variance over `axes`, which are kept with size 1."""
    mean = mean_over(x.shape, axes, lambda i: x[i])
    return mean, mean_over(x.shape, axes, lambda i: apply("pow", x[i] - broadcast(mean, i), 2))


def inverse_deviation(variance: Expr, epsilon: float) -> Expr:
    return 1 / apply("sqrt", variance + epsilon)


@operator("LayerNormalization", moves_data=True)
def layer_normalization(
    x: Buffer, scale: Buffer, bias: Buffer | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Buffer, Buffer, Buffer]:
    """Returns the result, the mean and the inverse standard deviation. The last two have the type `stash_type`."""
    wide = working_type(x.dtype)
    data = converted(x, wide)
    mean, variance = moments(data, range(axis_of(axis, x.rank), x.rank))
    inverse = elementwise(lambda v: inverse_deviation(v, epsilon), variance)
    require_broadcast(scale, x.shape, "the scale")
    require_broadcast(bias or scale, x.shape, "the bias")

    def element(i: Shape) -> Expr:
        y = (data[i] - broadcast(mean, i)) * broadcast(inverse, i) * cast(broadcast(scale, i), wide)
        return cast(y + cast(broadcast(bias, i), wide) if bias else y, x.dtype)

    return compute(x.shape, element), converted(mean, dtype_of(stash_type)), converted(inverse, dtype_of(stash_type))


def rms_normalized(x: Buffer, scale: Buffer, axis: int, epsilon: float) -> tuple[Buffer, Buffer]:
    """Returns the result, which has the scale's type, and the inverse of the root mean square."""
    require_broadcast(scale, x.shape, "the scale")
    data = converted(x, working_type(x.dtype))
    squares = mean_over(x.shape, range(axis_of(axis, x.rank), x.rank), lambda i: data[i] * data[i])
    inverse = elementwise(lambda square: inverse_deviation(square, epsilon), squares)

    def element(i: Shape) -> Expr:
        return cast(data[i] * broadcast(inverse, i) * cast(broadcast(scale, i), data.dtype), scale.dtype)

    return compute(x.shape, element), inverse


@operator("RMSNormalization", moves_data=True)
def rms_normalization(
    x: Buffer, scale: Buffer, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Buffer:
    return rms_normalized(x, scale, axis, epsilon)[0]


def _require_channels(x: Buffer) -> None:
    require(x.rank >= 2, f"the operand needs a batch and a channel axis, but has shape {common.show(x.shape)}")


def _standardised(x: Buffer, axes: Sequence[int], epsilon: float) -> Buffer:
    mean, variance = moments(x, axes)
    inverse = elementwise(lambda v: inverse_deviation(v, epsilon), variance)
    return elementwise(lambda value, shift, factor: (value - shift) * factor, x, mean, inverse)


def _affine(x: Buffer, scale: Buffer, bias: Buffer) -> Buffer:
    """Applies a scale and a bias that have one value for each position along axis 1."""
    for operand in (scale, bias):
        common.require_shape(operand, x.shape[1:2], "each of the scale and the bias")
    return compute(x.shape, lambda i: x[i] * scale[i[1]] + bias[i[1]])


@operator("InstanceNormalization")
def instance_normalization(x: Buffer, scale: Buffer, bias: Buffer, *, epsilon: float = 1e-5) -> Buffer:
    _require_channels(x)
    return _affine(_standardised(x, range(2, x.rank), epsilon), scale, bias)


@operator("GroupNormalization")
def group_normalization(
    x: Buffer, scale: Buffer, bias: Buffer, *, opset: int, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Buffer:
    """Before opset 21, the scale and the bias were those of a group, and not of a channel."""
    _require_channels(x)
    channels = x.shape[1]
    require(num_groups > 0, f"num_groups is {num_groups}; it must be positive")
    require(same(channels % num_groups, 0), f"{channels} channels do not divide into {num_groups} groups")
    groups = reshaped(x, replaced(x.shape, 1, num_groups, channels // num_groups))
    y = _standardised(groups, range(2, groups.rank), epsilon)
    return _affine(reshaped(y, x.shape), scale, bias) if opset >= 21 else reshaped(_affine(y, scale, bias), x.shape)


@operator("MeanVarianceNormalization", is_unofficial=True)
def mean_variance_normalization(
    x: Buffer,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Buffer:
    """Here `epsilon` is added to the deviation, and not to the variance. The two flags are from before opset 9."""
    common.require_dtype("the operand", common.FLOATS, x)
    mean, variance = moments(x, common.axes_of((0, 1, 2, 3) if across_channels else axes or range(x.rank), x.rank))
    if not normalize_variance:
        return elementwise(Expr.__sub__, x, mean)
    deviation = elementwise(lambda v: apply("sqrt", v) + epsilon, variance)
    return elementwise(lambda value, shift, divisor: (value - shift) / divisor, x, mean, deviation)


@operator("LpNormalization")
def lp_normalization(x: Buffer, *, axis: int = -1, p: int = 2) -> Buffer:
    along = [axis_of(axis, x.rank)]
    if common.one_of("p", p, [1, 2]) == 1:
        norm = reduced("add", x.shape, along, lambda i: abs(x[i]))
    else:
        norm = reduced("add", x.shape, along, lambda i: x[i] * x[i], lambda total: apply("sqrt", total))
    return elementwise(lambda value, length: select(equal(length, 0), 0, value / length), x, norm)


@operator("LRN")
def local_response_normalization(
    x: Buffer, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Buffer:
    """A window of even size has one more channel after its centre than before it."""
    _require_channels(x)
    require(size > 0, f"size is {size}; it must be positive")

    def square(i: Shape) -> Expr:
        channel = i[1] - (size - 1) // 2
        return guard(inside([channel], x.shape[1:2]), apply("pow", x[replaced(i, 1, channel)], 2), 0)

    # The squares are stored with a border of zeros, so that a vector of channels needs no test for each lane.
    squares = compute(replaced(x.shape, 1, x.shape[1] + size - 1), square)
    totals = compute(x.shape, lambda i: reduce("add", [size], lambda k: squares[replaced(i, 1, i[1] + k[0])]))
    return elementwise(lambda value, total: value * _inverse_power(bias + alpha / size * total, beta), x, totals)


def _inverse_power(base: Expr, exponent: float) -> Expr:
    """Computes `base ** -exponent`. Nearly every model keeps the default, 0.75, which takes only square roots."""
    return 1 / apply("sqrt", base * apply("sqrt", base)) if exponent == 0.75 else apply("pow", base, -exponent)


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
) -> list[Buffer]:
    """The statistics are per channel, or without `spatial`, which opset 9 dropped, per element of a sample.

    In `training_mode` the batch's own statistics are used, and the updated running statistics are returned too.
    """
    if outputs > 1 and not training_mode:
        raise Unsupported("it gives the statistics that training saves; export the model for inference")
    require(x.rank > 0, "the operand cannot be a scalar")
    wide = working_type(x.dtype)
    data = converted(x if x.rank > 1 else reshaped(x, [x.size, 1]), wide)
    last = 2 if spatial else data.rank
    for operand in (scale, bias, mean, var):
        common.require_shape(operand, data.shape[1:last], "each of scale, bias, mean and variance")

    def moving_average(old: Buffer, new: Buffer) -> Buffer:
        return elementwise(lambda a, b: cast(cast(a, wide) * momentum + b * (1 - momentum), old.dtype), old, new)

    running: list[Buffer] = []
    if training_mode:
        current = [reshaped(moment, mean.shape) for moment in moments(data, [0, *range(last, data.rank)])]
        running = list(map(moving_average, (mean, var), current))
        mean, var = current
    factor = elementwise(lambda s, v: cast(s, wide) * inverse_deviation(cast(v, wide), epsilon), scale, var)

    def element(i: Shape) -> Expr:
        at = i if x.rank > 1 else (*i, 0)
        c = at[1:last]
        return cast((data[at] - cast(mean[c], wide)) * factor[c] + cast(bias[c], wide), x.dtype)

    return [compute(x.shape, element), *running]
