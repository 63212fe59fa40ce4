"""Activations and binary operators. They work in whichever layout their operand has."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from compiler.backends.dnnl.layouts import Layout, extent, row_major, squeezed
from compiler.backends.dnnl.lowering import Declined, Lowering, demand, rule
from compiler.backends.dnnl.primitive import Eltwise, Primitive, Setting, Tensor, scaling
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.sizes import Size, product
from compiler.ops.common import show


def _clip(call: Call) -> Eltwise:
    """Returns Clip as a clamp. If the lower bound is above the upper, ONNX says that the result is the upper."""
    ends = [-math.inf, math.inf]
    for end, bound in enumerate(call.operands[1:]):
        if bound and bound.size != 0:
            known = bound in call.constants and not math.isnan(call.constants[bound].item())
            demand(known, "not_constant", f"its bound {bound.name!r} is not a constant number; dnnl takes only those")
            ends[end] = call.constants[bound].item()
    return _clamping(min(ends), ends[1])


ACTIVATIONS: dict[str, Callable[[Call], Eltwise]] = {
    "Abs": lambda call: Eltwise("abs"),
    "Clip": _clip,
    "Elu": lambda call: Eltwise("elu", call.options["alpha"]),
    "Exp": lambda call: Eltwise("exp"),
    "Gelu": lambda call: Eltwise("gelu_tanh" if call.options["approximate"] == "tanh" else "gelu_erf"),
    "HardSigmoid": lambda call: Eltwise("linear", call.options["alpha"], call.options["beta"], (0, 1)),
    "HardSwish": lambda call: Eltwise("hardswish", 1 / 6, 0.5),
    "LeakyRelu": lambda call: _leaky(call.options["alpha"]),
    "Mish": lambda call: Eltwise("mish"),
    "Neg": lambda call: scaling(-1),
    "Reciprocal": lambda call: Eltwise("pow", 1, -1),
    "Relu": lambda call: _clamping(0),
    "Round": lambda call: Eltwise("round"),
    "Sigmoid": lambda call: Eltwise("logistic"),
    "Sqrt": lambda call: Eltwise("sqrt"),
    "Swish": lambda call: Eltwise("swish", call.options.get("alpha", 1)),
    "Tanh": lambda call: Eltwise("tanh"),
}

REPAIRED = ("Exp", "Gelu")
"""repair.c recomputes a few results of these activations from their operand, so they cannot be post-ops."""

INEXACT = {
    "Log": "oneDNN's is wrong below 1.2e-38: it gives -88.0 for 1e-40, whose logarithm is -92.1",
    "Softplus": "oneDNN's can be negative: it gives -1.9e-6 for -20, whose softplus is 2.1e-9",
}

_BINARY = {"Add": "add", "Sum": "add", "Mul": "mul", "Max": "max", "Min": "min", "Sub": "sub", "Div": "div"}
_COMMUTATIVE = ("Add", "Sum", "Mul", "Max", "Min")


def _clamping(low: float, high: float = math.inf) -> Eltwise:
    return scaling(1)._replace(bounds=(low, high))


def _leaky(slope: float) -> Eltwise:
    reason = "its slope is 0, and oneDNN would then give 0 for minus infinity, where the product is NaN"
    demand(slope != 0, "accuracy", reason)
    return Eltwise("relu", slope)


def eltwise_primitive(function: Eltwise, x: Buffer, y: Buffer) -> Primitive:
    name, alpha, beta, _ = function
    settings = {"algorithm": f"dnnl_eltwise_{name}", "alpha": alpha, "beta": beta, **function.settings}
    return Primitive("eltwise", {"SRC": Tensor(x, [x.size])}, {"DST": Tensor(y, [x.size])}, settings)


def apply_eltwise(function: Eltwise, x: Buffer, y: Buffer, region: Lowering) -> Primitive:
    """Returns the primitive for `y = function(x)`, which works in the layout that `x` already has."""
    layout = region.layout(x)
    return eltwise_primitive(function, region.read(x, layout), region.write(y, layout))


@rule(*ACTIVATIONS)
def activation(call: Call, region: Lowering) -> Iterator[Primitive]:
    yield apply_eltwise(ACTIVATIONS[call.op](call), call.given[0], call.results[0], region)


@rule(*_BINARY)
def binary(call: Call, region: Lowering) -> Iterator[Primitive]:
    demand(len(call.given) == 2, "operands", f"it has {len(call.given)} operands; dnnl takes 2")
    (a, b), (y,) = call.given, call.results
    if call.op in _COMMUTATIVE and not covers(a, y):
        a, b = b, a
    first, second, result = _broadcast(a, b, y, region, ["", "F", "R", "RF", "FR", "RFR", "FRF"])
    settings: dict[str, Setting] = {"algorithm": f"dnnl_binary_{_BINARY[call.op]}"}
    yield Primitive("binary", {"SRC": first, "SRC_1": second}, {"DST": result}, settings)


@rule("PRelu")
def prelu(call: Call, region: Lowering) -> Iterator[Primitive]:
    (x, slope), (y,) = call.given, call.results
    if slope.size == 1 and slope in call.constants:
        yield apply_eltwise(_leaky(call.constants[slope].item()), x, y, region)
    else:
        data, slopes, result = _broadcast(x, slope, y, region, ["", "F", "RF", "FR", "RFR"])
        yield Primitive("prelu", {"SRC": data, "WEIGHTS": slopes}, {"DST": result})


def covers(x: Buffer, y: Buffer) -> bool:
    """Whether `x` has `y`'s extent along every axis of `y`, so that broadcasting repeats none of its elements."""
    return all(extent(x, axis) == y.shape[axis] for axis in row_major(y))


def _broadcast(a: Buffer, b: Buffer, y: Buffer, region: Lowering, fast: Sequence[str]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `a`, `b` and `y` with neighbouring axes merged into runs, along which `b` is Full or Repeated.

    A bias of [C, 1, 1] for [N, C, H, W] has the runs RFR, or RF with the channels last. `fast` lists the sequences of
    runs for which oneDNN has optimised code."""
    shapes = f"its operands are {show(a.shape)} and {show(b.shape)}"
    demand(covers(a, y), "broadcast", f"{shapes}; dnnl takes a first one that has the result's shape, {show(y.shape)}")
    is_known = all(extent(b, axis) in (1, y.shape[axis]) for axis in row_major(y))
    demand(is_known, "broadcast", f"{shapes}, and only a run can tell which sizes are 1; dnnl must know")

    def runs(layout: Layout) -> list[tuple[str, Size]]:
        grouped = groupby(squeezed(y, layout), lambda axis: "R" if extent(b, axis) == 1 else "F")
        return [(kind, product(y.shape[axis] for axis in axes)) for kind, axes in grouped]

    for layout in (region.layout(*(x for x in (a, b) if covers(x, y))), row_major(y)):
        if (kinds := "".join(kind for kind, _ in runs(layout))) in fast:
            # oneDNN broadcasts along the second axis, so these two cases get a batch axis of 1 in front.
            merged = [("R", 1), *runs(layout)] if kinds in ("", "FR") else runs(layout)
            whole, part = [size for _, size in merged], [size if kind == "F" else 1 for kind, size in merged]
            first, second = Tensor(region.read(a, layout), whole), Tensor(region.read(b, layout), part)
            return first, second, Tensor(region.write(y, layout), whole)
    raise Declined("broadcast", f"{shapes}; oneDNN has only its slow reference code for repeating the second so")
