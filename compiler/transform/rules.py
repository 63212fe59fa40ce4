"""The rewrites of `simplify`. Each is a pattern, and a function that gives the call to replace a match, or None."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.pattern import Match, Number, OneOf, Op, Pattern, Value
from compiler.ops import make_call
from compiler.ops.common import axes_of
from compiler.transform.builder import GraphBuilder


@dataclass(frozen=True)
class Rule:
    """`rewrite` adds any new constants to the builder that it is given. `reason` goes into the report."""

    pattern: Pattern
    rewrite: Callable[[Match, GraphBuilder], Call | None]
    reason: str


def _replacement(found: Match, graph: GraphBuilder, op: str, *operands: Buffer | None, **options: object) -> Call:
    return make_call(op, operands, options, [found.calls[-1].results[0].name], traced=graph.traced)


x = Value("x")

_statistics = [Value(name, constant=True) for name in ("scale", "bias", "mean", "variance")]
_conv_norm = Op("BatchNormalization", Op("Conv", x, Value("w", constant=True), name="conv"), *_statistics, name="norm")


def batch_norm_into_conv(found: Match, graph: GraphBuilder) -> Call | None:
    """norm(conv(x, w, b)) = conv(x, w * f, norm(b)), where f = scale / sqrt(variance + epsilon)"""
    conv, norm = found.named["conv"], found.named["norm"]
    scale, bias, mean, variance = (graph.constants[found.values[each.name]].astype(float) for each in _statistics)
    old_bias = conv.operands[2] if len(conv.operands) > 2 else None
    if norm.options["training_mode"] or scale.ndim != 1 or (old_bias and old_bias not in graph.constants):
        return None
    if norm.results[0].dtype.is_half:  # Rounding the scaled weights to 16 bits would lose digits.
        return None
    weights, name = graph.constants[found.values["w"]], norm.results[0].name
    with np.errstate(all="ignore"):
        factor = scale / (variance + norm.options["epsilon"]) ** 0.5
        w = (weights * factor.reshape(-1, *[1] * (weights.ndim - 1))).astype(weights.dtype)
        b = (((graph.constants[old_bias] if old_bias else 0) - mean) * factor + bias).astype(weights.dtype)
    if not (np.isfinite(w).all() and np.isfinite(b).all()):
        return None
    operands = found.values["x"], graph.constant(f"{name}~w", w), graph.constant(f"{name}~b", b)
    return _replacement(found, graph, "Conv", *operands, **conv.options)


def _squared(value: Pattern) -> Pattern:
    return OneOf(Op("Pow", value, Number(2)), Op("Mul", value, value))


_centred = Op("Sub", x, Op("ReduceMean", x, name="mean"))
_variance = Op("ReduceMean", _squared(_centred), name="variance")
_deviation = Op("Sqrt", Op("Add", _variance, Value("epsilon", constant=True)))
_normalised = OneOf(Op("Div", _centred, _deviation), Op("Mul", _centred, Op("Reciprocal", _deviation)))
_scaled = Op("Mul", _normalised, Value("scale", constant=True))
_shifted = Op("Add", _scaled, Value("bias", constant=True))


def layer_norm(found: Match, graph: GraphBuilder) -> Call | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) * scale + bias, with both means over the last axes"""
    data, epsilon = found.values["x"], graph.constants[found.values["epsilon"]]
    means = [found.named["mean"].options, found.named["variance"].options]
    if not (data.dtype.is_float and epsilon.size == 1 and all(mean["keepdims"] and mean["axes"] for mean in means)):
        return None
    axes, others = (sorted(axes_of(mean["axes"], data.rank)) for mean in means)
    if not axes == others == list(range(axes[0], data.rank)) or found.calls[-1].results[0].shape != data.shape:
        return None
    operands = data, found.values["scale"], found.values.get("bias")
    return _replacement(found, graph, "LayerNormalization", *operands, axis=axes[0], epsilon=float(epsilon.item()))


def _gelu_around(curve: Pattern) -> Pattern:
    """x * 0.5 * (1 + curve), with the factors grouped in any way"""
    half, step = Number(0.5), Op("Add", curve, Number(1))
    orders: list[tuple[Pattern, ...]] = [(x, half, step), (x, step, half), (step, half, x)]
    return OneOf(*(Op("Mul", Op("Mul", a, b), c) for a, b, c in orders))


_erf = Op("Erf", OneOf(Op("Div", x, Number(math.sqrt(2))), Op("Mul", x, Number(math.sqrt(0.5)))))
_cubed = OneOf(Op("Pow", x, Number(3)), Op("Mul", x, _squared(x)))
_cubic = Op("Add", x, Op("Mul", _cubed, Number(0.044715)))
_tanh = Op("Tanh", Op("Mul", _cubic, Number(math.sqrt(2 / math.pi))), name="tanh")


def gelu(found: Match, graph: GraphBuilder) -> Call | None:
    approximate = "tanh" if "tanh" in found.named else "none"
    return _replacement(found, graph, "Gelu", found.values["x"], approximate=approximate)


RULES = (
    Rule(_conv_norm, batch_norm_into_conv, "The BatchNormalization is folded into the Conv's weights."),
    Rule(OneOf(_shifted, _scaled), layer_norm, "It is part of a spelled-out LayerNormalization."),
    Rule(_gelu_around(OneOf(_erf, _tanh)), gelu, "It is part of a spelled-out Gelu."),
)
