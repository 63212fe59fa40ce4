"""onnxruntime's operators on quantised tensors. Each means: dequantise, apply the float operator, and quantise.

Where onnxruntime orders that arithmetic differently, these definitions follow it, because the rounding depends on it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, const, select
from compiler.ir.sizes import product
from compiler.ir.tensor import Malformed, require
from compiler.ops.activations import ACTIVATIONS, sigmoid
from compiler.ops.common import axes_of, elementwise, require_dtype, to_float32
from compiler.ops.normalization import softmax
from compiler.ops.pooling import averaged
from compiler.ops.quantization import QuantParams, centred, dequantised, quant_params, saturated
from compiler.ops.reductions import reduced, without_axes
from compiler.ops.registry import operator
from compiler.ops.shaping import concat
from compiler.ops.window import PerAxis, channels_first, make_window


@dataclass(frozen=True)
class _Unary:
    """The operands of an operator on one tensor. The last two are the scale and the zero point of the result."""

    x: Buffer
    x_scale: Buffer
    x_zero: Buffer | None
    scale: Buffer
    zero: Buffer | None = None

    def dequantised(self) -> Buffer:
        return dequantised(self.x, self.x_scale, self.x_zero)

    def output(self) -> QuantParams:
        return quant_params(self.scale, self.zero, self.x.dtype)


def _rounded(level: Expr, params: QuantParams) -> Expr:
    """Rounds a value that already includes the zero point. With an odd zero point, ties then go the other way."""
    return saturated(level, const(0, params.zero.dtype))


def _binary(name: str, level: Callable[[Expr, QuantParams, Expr, QuantParams, QuantParams], Expr]) -> None:
    @operator(f"com.microsoft.{name}")
    def define(
        a: Buffer,
        a_scale: Buffer,
        a_zero: Buffer | None,
        b: Buffer,
        b_scale: Buffer,
        b_zero: Buffer | None,
        scale: Buffer,
        zero: Buffer | None = None,
    ) -> Buffer:
        require_dtype("both operands", [a.dtype], b)
        of_a, of_b = quant_params(a_scale, a_zero, a.dtype), quant_params(b_scale, b_zero, a.dtype)
        out = quant_params(scale, zero, a.dtype)
        return elementwise(lambda x, y: _rounded(level(x, of_a, y, of_b, out), out), a, b)


def _sum(a: Expr, of_a: QuantParams, b: Expr, of_b: QuantParams, out: QuantParams) -> Expr:
    a_ratio, b_ratio = of_a.scale / out.scale, of_b.scale / out.scale
    offset = to_float32(out.zero) - (a_ratio * to_float32(of_a.zero) + b_ratio * to_float32(of_b.zero))
    return to_float32(a) * a_ratio + (to_float32(b) * b_ratio + offset)


def _product(a: Expr, of_a: QuantParams, b: Expr, of_b: QuantParams, out: QuantParams) -> Expr:
    steps = centred(a, of_a.zero) * centred(b, of_b.zero)
    return to_float32(steps) * (of_a.scale * of_b.scale / out.scale) + to_float32(out.zero)


_binary("QLinearAdd", _sum)
_binary("QLinearMul", _product)


@operator("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(operands: _Unary) -> Buffer:
    return elementwise(lambda value: operands.output().quantise(sigmoid(value)), operands.dequantised())


@operator("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(operands: _Unary, *, alpha: float = 0.01) -> Buffer:
    out, leaky_relu = operands.output(), partial(ACTIVATIONS["leakyrelu"], alpha=alpha)
    return elementwise(out.quantise, elementwise(leaky_relu, operands.dequantised()))


@operator("com.microsoft.QLinearSoftmax")
def qlinear_softmax(operands: _Unary, *, opset: int, axis: int = -1) -> Buffer:
    """Here `opset` is an attribute that names the version of Softmax. As in onnxruntime, `1 / scale` is floored."""
    out = operands.output()
    probabilities = softmax(operands.dequantised(), opset=opset, axis=axis)
    return elementwise(lambda p: saturated(p * apply("floor", 1 / out.scale), out.zero), probabilities)


def _requantised(x: Buffer, scale: Buffer, zero: Buffer | None, out: QuantParams) -> Buffer:
    require_dtype("the operands and the result", [out.zero.dtype], x)
    return elementwise(out.quantise, dequantised(x, scale, zero))


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Buffer, zero: Buffer, *operands: Buffer, axis: int) -> Buffer:
    if not operands or len(operands) % 3 or None in operands:
        raise Malformed("each operand must come with its scale and its zero point")
    out = quant_params(scale, zero, zero.dtype)
    triples = zip(operands[::3], operands[1::3], operands[2::3])
    return concat(*(_requantised(*triple, out) for triple in triples), axis=axis)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Buffer,
    x: Buffer,
    x_scale: Buffer,
    x_zero: Buffer,
    y: Buffer,
    y_scale: Buffer,
    y_zero: Buffer,
    scale: Buffer,
    zero: Buffer,
) -> Buffer:
    require_dtype("the condition", [DType.BOOL], condition)
    out = quant_params(scale, zero, x.dtype)
    return elementwise(select, condition, _requantised(x, x_scale, x_zero, out), _requantised(y, y_scale, y_zero, out))


@operator("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    operands: _Unary,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Buffer:
    """Unlike AveragePool, this counts as padding the taps that `ceil_mode` puts beyond the padding."""
    out = operands.output()

    def run(image: Buffer) -> Buffer:
        window = make_window(image, kernel_shape, strides, None, pads, auto_pad, ceil_mode)
        window = replace(window, after=tuple(pad + stride for pad, stride in zip(window.after, window.strides)))
        means = averaged(replace(operands, x=image).dequantised(), window, count_include_pad)
        return elementwise(lambda mean: _rounded(mean / out.scale + to_float32(out.zero), out), means)

    return channels_first(run, operands.x) if channels_last else run(operands.x)


def _mean(operands: _Unary, axes: Sequence[int]) -> Buffer:
    """Averages over the axes, which are kept with size 1. The sum is exact."""
    x = operands.x
    of_x, out = quant_params(operands.x_scale, operands.x_zero, x.dtype), operands.output()
    ratio = of_x.scale / (out.scale * product(x.shape[axis] for axis in axes))
    sums = reduced("add", x.shape, axes, lambda i: centred(x[i], of_x.zero))
    return elementwise(lambda total: saturated(to_float32(total) * ratio, out.zero), sums)


@operator("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Buffer, x_scale: Buffer, x_zero: Buffer, scale: Buffer, zero: Buffer, *, channels_last: int = 0
) -> Buffer:
    require(x.rank > 2, f"an image needs at least 3 axes, but has {x.rank}")
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _mean(_Unary(x, x_scale, x_zero, scale, zero), axes)


@operator("com.microsoft.QLinearReduceMean")
def qlinear_reduce_mean(operands: _Unary, *, axes: Sequence[int], keepdims: int) -> Buffer:
    along = axes_of(axes or range(operands.x.rank), operands.x.rank)
    y = _mean(operands, along)
    return y if keepdims else without_axes(y, along)
