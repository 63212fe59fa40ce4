"""Activation functions."""

import math

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, cast, maximum, minimum, select
from compiler.ops.common import elementwise, one_of, require_broadcasts_to
from compiler.ops.elementwise import pointwise
from compiler.ops.registry import operator


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def softplus(x: Expr) -> Expr:
    """`log(1 + exp(x))`, in a form that does not overflow."""
    return maximum(x, 0) + apply("log1p", apply("exp", -abs(x)))


def hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return minimum(maximum(x * alpha + beta, 0), 1)


pointwise("Relu", lambda x: maximum(x, 0))
pointwise("Sigmoid", sigmoid)
pointwise("Softplus", softplus)
pointwise("Softsign", lambda x: x / (1 + abs(x)))
pointwise("Mish", lambda x: x * apply("tanh", softplus(x)))
pointwise("HardSwish", lambda x: x * hard_sigmoid(x, 1 / 6, 0.5))


@operator("Gelu")
def gelu(x: Buffer, *, approximate: str = "none") -> Buffer:
    if one_of("approximate", approximate, ["none", "tanh"]) == "none":
        return elementwise(lambda v: 0.5 * v * (1 + apply("erf", v * math.sqrt(0.5))), x)
    return elementwise(lambda v: 0.5 * v * (1 + apply("tanh", math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))), x)


@operator("LeakyRelu")
def leaky_relu(x: Buffer, *, alpha: float = 0.01) -> Buffer:
    return elementwise(lambda v: select(v < 0, v * alpha, v), x)


@operator("PRelu")
def prelu(x: Buffer, slope: Buffer) -> Buffer:
    require_broadcasts_to(slope, x.shape, "the slope")
    return elementwise(lambda v, a: select(v < 0, v * a, v), x, slope)


@operator("HardSigmoid")
def hard_sigmoid_of(x: Buffer, *, alpha: float = 0.2, beta: float = 0.5) -> Buffer:
    return elementwise(lambda v: hard_sigmoid(v, alpha, beta), x)


@operator("Elu")
def elu(x: Buffer, *, alpha: float = 1.0) -> Buffer:
    return elementwise(lambda v: select(v < 0, alpha * apply("expm1", v), v), x)


@operator("Selu")
def selu(x: Buffer, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Buffer:
    return elementwise(lambda v: gamma * select(v > 0, v, alpha * apply("expm1", v)), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Buffer, *, alpha: float = 1.0) -> Buffer:
    return elementwise(lambda v: select(v > alpha, v, 0), x)


@operator("Shrink")
def shrink(x: Buffer, *, bias: float = 0.0, lambd: float = 0.5) -> Buffer:
    def shrunk(value: Expr) -> Expr:
        v = value if value.dtype.is_float else cast(value, DType.FLOAT64)
        return cast(select(v < -lambd, v + bias, select(v > lambd, v - bias, 0)), value.dtype)

    return elementwise(shrunk, x)
