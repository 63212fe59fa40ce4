"""Activation functions."""

import math
from typing import Any

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, cast, maximum, minimum, select
from compiler.ops.common import elementwise, one_of, require_broadcast
from compiler.ops.elementwise import pointwise
from compiler.ops.registry import operator


def sigmoid(x: Expr) -> Expr:
    """In this form the exponential cannot overflow, and so takes fewer instructions."""
    small = apply("exp_flushed", -abs(x))
    return select(x < 0, small, 1) / (1 + small)


def _softplus(x: Expr) -> Expr:
    """Computes `log(1 + exp(x))` in a form that does not overflow."""
    return maximum(x, 0) + apply("log1p", apply("exp", -abs(x)))


def _hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return minimum(maximum(x * alpha + beta, 0), 1)


def _selu(x: Expr, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Expr:
    return gamma * select(x > 0, x, alpha * apply("expm1", x))


def _shrink(x: Expr, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    wide = x if x.dtype.is_float else cast(x, DType.FLOAT64)
    return cast(select(wide < -lambd, wide + bias, select(wide > lambd, wide - bias, 0)), x.dtype)


ACTIVATIONS: dict[str, Any] = {
    "relu": lambda x: maximum(x, 0),
    "tanh": lambda x: apply("tanh", x),
    "sigmoid": sigmoid,
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": _softplus,
    "leakyrelu": lambda x, alpha=0.01: select(x < 0, x * alpha, x),
    "thresholdedrelu": lambda x, alpha=1.0: select(x > alpha, x, 0),
    "elu": lambda x, alpha=1.0: select(x < 0, alpha * apply("expm1", x), x),
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * apply("tanh", x * beta),
    "hardsigmoid": _hard_sigmoid,
}
"""A recurrent layer can name these functions of one element. Most of them are operators too."""

FUSED_ACTIVATIONS: dict[str, Any] = ACTIVATIONS | {
    "selu": _selu,
    "celu": lambda x, alpha=1.0: select(x < 0, alpha * apply("expm1", x / alpha), x),
    "hardswish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "parametricsoftplus": lambda x, alpha, beta: alpha * _softplus(x * beta),
}
"""onnxruntime's FusedConv and FusedGemm can name these functions."""

for _name in ("Relu", "Sigmoid", "Softsign", "Softplus", "LeakyRelu", "ThresholdedRelu", "Elu", "HardSigmoid"):
    pointwise(_name, ACTIVATIONS[_name.lower()])
pointwise("Selu", _selu)
pointwise("Shrink", _shrink)
pointwise("Mish", lambda x: x * apply("tanh", _softplus(x)))
pointwise("HardSwish", FUSED_ACTIVATIONS["hardswish"])


@operator("Gelu")
def gelu(x: Buffer, *, approximate: str = "none") -> Buffer:
    if one_of("approximate", approximate, ["none", "tanh"]) == "none":
        return elementwise(lambda v: 0.5 * v * (1 + apply("erf", v * math.sqrt(0.5))), x)
    return elementwise(lambda v: 0.5 * v * (1 + apply("tanh", math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))), x)


@operator("PRelu")
def prelu(x: Buffer, slope: Buffer) -> Buffer:
    require_broadcast(slope, x.shape, "the slope")
    return elementwise(lambda v, a: select(v < 0, v * a, v), x, slope)
