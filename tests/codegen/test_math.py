"""The functions that generated code brings instead of calling libm."""

import math

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.graphs import Graph
from tests.support.kernels import runnable
from tests.support.running import compiled

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e-30, 88.7, 89.0, 1e30, -1e30]
X = np.concatenate([SPECIAL, np.linspace(-86, 88, 20001), np.linspace(-5, 5, 20001)]).astype(np.float32)


@pytest.mark.parametrize("preset", ["x86-64-v2", "x86-64-v4"])
def test_exp_erf_and_tanh_are_within_a_few_units_in_the_last_place(preset):
    graph = Graph()
    x = graph.input(X)
    functions = {
        "Exp": np.exp,
        "Erf": np.vectorize(math.erf),
        "Tanh": np.tanh,
        "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    }
    for op in functions:
        graph.node(op, x)
    with compiled(graph.model(), target=runnable(preset).describe()) as library, np.errstate(over="ignore"):
        for got, function in zip(library.run(None, graph.feeds), functions.values(), strict=True):
            np.testing.assert_allclose(got, function(X.astype(np.float64)).astype(np.float32), rtol=5e-7)


@pytest.mark.parametrize("preset", ["x86-64-v2", "x86-64-v4"])
def test_logarithms_sines_and_powers_are_right_to_the_last_place_or_two(preset):
    """The first vectors hold special values, and so take the maths library's path where there is one."""
    tiny = np.geomspace(1e-45, 1e38, 4001)
    x = np.concatenate([X, tiny, np.arange(-4000, 4000) * np.pi / 2, [1e6, 2e6, 1]]).astype(np.float32)
    wide, graph = x.astype(np.float64), Graph()
    exponents = np.float32([0.3, -0.75, 2.5, -40, 0, np.inf])
    with np.errstate(all="ignore"):
        wanted = [np.log(wide), np.sin(wide), np.cos(wide), np.logaddexp(wide, 0), *(wide**y for y in exponents)]
        wanted = [each.astype(np.float32) for each in wanted]
    operand = graph.input(x)
    for op in ("Log", "Sin", "Cos", "Softplus"):
        graph.node(op, operand)
    for y in exponents:
        graph.node("Pow", operand, y)
    with compiled(graph.model(), target=runnable(preset).describe()) as library:
        for got, want in zip(library.run(None, graph.feeds), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=3e-7, atol=3e-45)


def test_exp_underflows_gradually_and_overflows_where_float32_does():
    graph, x = Graph(), np.float32([*np.linspace(-110, -80, 999), 88.72283, 88.72284])
    graph.node("Exp", graph.input(x))
    with compiled(graph.model()) as library, np.errstate(over="ignore"):
        want = np.exp(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(library.run(None, graph.feeds)[0], want, rtol=3e-7, atol=1.5e-45)


def test_softmax_keeps_every_normal_probability_and_gives_a_masked_place_exactly_zero():
    graph = Graph()
    graph.node("Softmax", graph.input(np.float32([0, -86.6, -87.3, -1e4, -np.inf])))
    with compiled(graph.model()) as library:
        np.testing.assert_allclose(
            library.run(None, graph.feeds)[0], np.exp(graph.feeds["x0"].astype(float)), rtol=3e-7
        )


def test_float16_converts_exactly_both_ways():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = (finite[1:] + finite[:-1]) / 2
    singles = np.concatenate([X, finite, ties, np.nextafter(ties, np.inf), np.float32([65519.9, 65520])])
    graph = Graph()
    graph.node("Cast", graph.input(halves), to=TensorProto.FLOAT)
    graph.node("Cast", graph.input(singles), to=TensorProto.FLOAT16)
    with compiled(graph.model()) as library, np.errstate(all="ignore"):
        widened, narrowed = library.run(None, graph.feeds)
        np.testing.assert_array_equal(widened, halves.astype(np.float32))
        np.testing.assert_array_equal(narrowed, singles.astype(np.float16))
