"""Values that a careless order of operations gets wrong. Each is checked on the CPU, on devices, and when folded."""

import numpy as np
import pytest

from compiler.verify.compare import Limits
from tests.support.graphs import Graph, normal, parse
from tests.support.kernels import runnable
from tests.support.running import assert_right, assert_same, compiled, imported, interpret, oracle

HALF = np.float16


@pytest.fixture(params=["x86-64-v3", "x86-64-v4", "opencl", "emulated_cuda"])
def place(request):
    if request.param.startswith("x86"):
        return {"target": runnable(request.param).describe()}
    return request.getfixturevalue(request.param)


def error(got, exact):
    return np.abs(got - exact).max() / np.abs(exact).max()


def long_sums(length):
    """Each with its exact value. The terms are all alike, so every rounding leans the same way."""
    graph, exact, tenth = Graph(), [], np.float32(0.1)

    def expect(value, op, x, *others, **attributes):
        graph.node(op, graph.input(np.full(x, tenth)) if isinstance(x, tuple) else x, *others, **attributes)
        exact.append(value * float(tenth))

    side = int(length**0.5)
    image = graph.node(
        "Conv", graph.input(np.full((1, 1, side, side), tenth)), np.ones((16, 1, 1, 1), "f4"), keep=False
    )
    expect(1, "GlobalAveragePool", image)
    expect(length, "ReduceSum", (2, length), [1])
    expect(length, "ReduceSum", (length, 5), [0])
    expect(length // 7 * 7, "ReduceSum", (length // 7, 3, 7), [0, 2])
    expect(1, "AveragePool", image, kernel_shape=[side, 3])
    expect(length + 3, "MatMul", (5, length + 3), np.ones((length + 3, 17), "f4"))
    expect(length, "MatMul", (1, length), np.ones((length, 1), "f4"))
    return graph, exact


def test_long_sums_do_not_drift(place):
    graph, exact = long_sums(1 << 16)
    with compiled(graph.model(), **place) as library:
        errors = list(map(error, library.run(None, graph.feeds), exact))
    assert max(errors) < 3e-6, errors


def test_folded_sums_do_not_drift():
    graph, exact = long_sums(1 << 16)
    assert max(map(error, interpret(imported(graph.model()), graph.feeds).values(), exact)) < 3e-7


def test_sums_of_any_length_keep_infinities():
    graph, lengths = Graph(), (1, 33, 257, 9000, 0)
    x = graph.input(normal(5, 1), [5, "n"])
    graph.node("ReduceSum", x, [1])
    graph.node("MatMul", x, graph.node("Transpose", graph.node("Concat", x, x, axis=0, keep=False), keep=False))
    cases = [{x: np.abs(normal(5, n)) + 1} for n in lengths]
    for feeds in cases:
        feeds[x][1, :1] = np.inf
    assert_right(graph.model(), *cases, dims={"n": {"min": 0, "max": 9000}})


def test_a_normalisation_of_raw_pixels_is_nearer_to_the_truth_than_onnxruntime():
    graph, x = Graph(), 180 + 5 * normal(1, 1, 1080, 1920)
    image = graph.node("Conv", graph.input(x), np.ones((16, 1, 1, 1), "f4"), keep=False)
    graph.node("InstanceNormalization", image, np.ones(16, "f4"), np.zeros(16, "f4"))
    exact = (x - x.mean(dtype=float)) / np.sqrt(x.var(dtype=float) + 1e-5)
    with compiled(graph.model()) as library:
        ours = error(library.run(None, graph.feeds)[0], exact)
    assert ours < min(2e-6, error(*oracle(graph.model(), graph.feeds).values(), exact))


def test_equal_products_cancel(place):
    text = "(float[99] a, float[99] b) => (float[99] y, float[99] z) { p = Mul(a, a)  q = Mul(b, b)  y = Sub(p, q)"
    model = parse(text + " r = Mul(a, b)  minus = Neg(q)  z = Add(r, minus) }")
    with compiled(model, **place) as library:
        np.testing.assert_array_equal(library.run(None, {"a": normal(99), "b": normal(99)}), np.zeros((2, 99)))


def test_the_logarithm_of_a_tiny_exponential(place):
    model, x = parse("(float[3] x) => (float[3] y) { e = Exp(x)  y = Log(e) }"), np.float32([-86.4, -86.6, -87.2])
    assert_right(model, {"x": x}, want=[x], **place)


HALVES = {
    "a square above the range": (
        "(float16[1, 4] x) => (float16[1, 4] y) { s = Mul(x, x)  v = ReduceMean(s)  r = Sqrt(v)  y = Div(x, r) }",
        [[300, -100, 50, 20]],
        [[1.8705, -0.6235, 0.31174, 0.1247]],
    ),
    "a wholly masked row": (
        "(float16[1, 2] x) => (float16[1, 2] y) { s = Add(x, lowest)  y = Softmax(s) }",
        [[-20, -21]],
        [[0.731, 0.269]],
    ),
    "folded angles": (
        """(float16[1024] x) => (float16[1024] y) {
            r = Range(zero, count, one)  c = Cast<to = 10>(r)  a = Mul(c, step)  s = Sin(a)  y = Add(s, x) }""",
        np.zeros(1024),
        np.sin(np.arange(1024) * 0.316162109375),
    ),
    "a folded square that meets data": (
        "(float16[2] x) => (float16[2] y) { large = Mul(lowest, lowest)  s = Mul(x, large)  y = Div(s, large) }",
        [3, -0.5],
        [3, -0.5],
    ),
    "moves and a choice between": (
        """(float16[2] x) => (float16[4] y) {
            s = Mul(x, x)  both = Concat<axis = 0>(s, x)  big = Greater(both, step)  w = Where(big, both, step)
            y = Sqrt(w) }""",
        [400, -900],
        [400, 900, 20, 0.316162109375**0.5],
    ),
    "a cast, which rounds": (
        "(float16[2] x) => (float16[2] y) { s = Mul(x, x)  f = Cast<to = 1>(s)  h = Cast<to = 10>(f)  y = Sqrt(h) }",
        [400, 3],
        [np.inf, 3],
    ),
    "a loop's state": (
        """(float16[2] x) => (float16[2] y) {
            z = Loop(one, "", x) <body = g (int64 i, bool c, float16[2] p) => (bool c, float16[2] q) { q = Mul(p, p) }>
            y = Sqrt(z) }""",
        [400, 3],
        [400, 3],
    ),
}


def half_model(name):
    text, x, y = HALVES[name]
    model = parse(text, lowest=HALF(-65504), step=HALF(0.316162109375), zero=0, count=1024, one=1)
    return model, {"x": HALF(x)}, HALF(y)


@pytest.mark.parametrize("name", HALVES)
def test_float16_is_float32_between_nodes(name):
    model, feeds, y = half_model(name)
    assert_right(model, feeds, want=[y], limits=Limits(rtol=1e-3, atol=1e-5), verify={})


@pytest.mark.parametrize("pinned", ["Mul", "ReduceMean"])
def test_float16_is_float32_on_the_way_to_and_from_a_device(opencl, pinned):
    model, feeds, y = half_model("a square above the range")
    assert_right(model, feeds, want=[y], **opencl, on_device=[{"op": pinned, "device": "cpu"}], verify={})


def test_tensor_cores_get_only_the_float16_that_cannot_overflow(emulated_cuda):
    graph, w = Graph(), normal(64, 32, dtype=HALF) / 64
    x = graph.input(normal(48, 64, dtype=HALF) * 200)
    bounded = graph.node("MatMul", graph.node("Tanh", x, keep=False), w)
    unbounded = graph.node("MatMul", graph.node("Mul", x, x, keep=False), w)
    placement = assert_right(graph.model(), graph.feeds, limits=Limits(2e-3, 1e-3), **emulated_cuda)
    kernels = {kernel.name: kernel for kernel in placement.kernels}
    used = {node.name: [name for k in node.kernels for name in kernels[k].intrinsics] for node in placement.nodes}
    assert ".f16." in used[bounded][0] and ".f32." in used[unbounded][0]


def test_an_output_that_is_listed_twice_is_given_twice():
    model, x = (
        parse("(float[3] x) => (float[3] y, float[3] z, float[3] y, float[3] y) { y = Neg(x) z = Abs(x) }"),
        normal(3),
    )
    with compiled(model, verify={}, require={"verified": "any"}) as library:
        assert [port.name for port in library.get_outputs()] == ["y", "z", "y", "y"]
        assert_same(dict(enumerate(library.run(None, {"x": x}))), dict(enumerate([-x, abs(x), -x, -x])))
