"""What `dnnl` takes, held against the oracle."""

from itertools import product

import numpy as np
import pytest

from compiler.bundle.load import load_model
from tests.backends.onednn import DNNL_FIRST, ISAS, assert_right_on_dnnl, feeds_at, run_apart
from tests.support.expecting import ints
from tests.support.graphs import Graph, normal
from tests.support.random_graphs import N, RandomGraphs
from tests.support.running import assert_same, bundle, compiled, oracle, placement_in

INF, NAN, LARGEST = np.inf, np.nan, np.finfo(np.float32).max


def floats(*values):
    return np.array(values, np.float32)


def with_channels_last(graph, x):
    return graph.node("AveragePool", x, kernel_shape=[2, 1], auto_pad="SAME_UPPER", keep=False)


def test_convolutions():
    graph = Graph()
    for x, w, attributes in [
        ((2, 5, 19), (7, 5, 3), {"pads": [2, 0], "strides": [2]}),
        ((1, 3, 20, 17), (16, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
        ((2, 32, 6, 5), (70, 32, 1, 1), {"strides": [2, 1]}),
        ((1, 8, 9, 11), (8, 8, 3, 2), {"dilations": [2, 3], "pads": [1, 0, 2, 3]}),
        ((1, 12, 7, 7), (6, 4, 3, 3), {"group": 3}),
        ((2, 20, 8, 7), (20, 1, 3, 3), {"group": 20, "pads": [1] * 4}),
        ((1, 4, 8, 7), (8, 1, 3, 3), {"group": 4}),
        ((1, 4, 5, 6, 7), (9, 4, 2, 3, 3), {"pads": [1, 0, 1, 0, 2, 1], "strides": [1, 2, 3]}),
        *(((1, 4, 8, 7), (5, 4, 3, 4), {"auto_pad": mode, "strides": [2, 2]}) for mode in ("SAME_UPPER", "SAME_LOWER")),
        ((1, 4, 8, 7), (5, 4, 3, 4), {"auto_pad": "VALID", "strides": [3, 2]}),
    ]:
        graph.node("Conv", graph.input(normal(*x)), normal(*w), normal(w[0]), **attributes)
        graph.node("Conv", graph.input(normal(*x)), graph.input(normal(*w)), **attributes)
    assert_right_on_dnnl(graph, graph.feeds, {name: data[..., ::-1].copy() for name, data in graph.feeds.items()})


def test_transposed_convolutions():
    graph = Graph()
    for x, w, attributes in [
        ((2, 5, 9), (5, 7, 4), {"strides": [2], "pads": [1, 1]}),
        ((1, 8, 5, 4), (8, 16, 3, 3), {"strides": [2, 3], "output_padding": [1, 2]}),
        ((1, 6, 5, 4), (6, 2, 3, 2), {"group": 3, "dilations": [2, 2], "pads": [1, 0, 2, 1]}),
        ((1, 3, 3, 4, 2), (3, 4, 2, 2, 2), {"strides": [3, 1, 2]}),
        ((1, 3, 4, 4), (3, 2, 3, 3), {"strides": [2, 2], "output_shape": [8, 10]}),
        *(((1, 3, 4, 5), (3, 2, 3, 4), {"strides": [2, 2], "auto_pad": mode}) for mode in ("SAME_UPPER", "SAME_LOWER")),
    ]:
        bias = normal(w[1] * attributes.get("group", 1))
        graph.node("Relu", graph.node("ConvTranspose", graph.input(normal(*x)), normal(*w), bias, **attributes))
        graph.node("ConvTranspose", graph.input(normal(*x)), graph.input(normal(*w)), **attributes)
    assert_right_on_dnnl(graph)


def test_products():
    graph = Graph()
    for a, b in [
        *(((7, 33), (33, 70)), ((2, 3, 7, 5), (5, 4)), ((3, 7, 5), (3, 5, 4)), ((2, 1, 7, 5), (3, 5, 4))),
        *(((7, 5), (2, 5, 4)), ((5,), (2, 5, 4)), ((2, 7, 5), (5,)), ((5,), (5,)), ((7, 5), (1, 1, 5, 4))),
    ]:
        graph.node("MatMul", graph.input(normal(*a)), normal(*b))
        graph.node("MatMul", normal(*a), graph.input(normal(*b)))
    square = graph.input(normal(6, 6))
    graph.node("MatMul", square, square)
    for turn_a, turn_b, c in product((0, 1), (0, 1), [(), (9,), (1, 9), (6, 9)]):
        a, b = graph.input(normal(*(6, 5)[:: 1 - 2 * turn_a])), normal(*(5, 9)[:: 1 - 2 * turn_b])
        graph.node("Gemm", a, b, normal(*c), transA=turn_a, transB=turn_b)
        graph.node("Gemm", a, b, graph.input(normal(*c)), transA=turn_a, transB=turn_b, alpha=0.5, beta=-2.0 * turn_a)
    assert_right_on_dnnl(graph)


def test_pools():
    graph = Graph()
    for shape, kernel, attributes in [
        ((2, 8, 2), [3], {"pads": [2, 0]}),
        ((1, 21, 9, 8), [3, 3], {"pads": [1] * 4, "strides": [2, 2]}),
        ((1, 3, 9, 8), [2, 3], {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 3, 9, 8), [3, 2], {"strides": [3, 2], "ceil_mode": 1}),
        ((1, 5, 4, 5, 6), [2, 3, 2], {"pads": [0, 1, 1, 1, 2, 0], "strides": [1, 2, 3]}),
    ]:
        x = graph.input(normal(*shape))
        graph.node("MaxPool", x, kernel_shape=kernel, **attributes)
        for counted in (0, 1):
            graph.node("AveragePool", x, kernel_shape=kernel, count_include_pad=counted, **attributes)
        for op in ("GlobalMaxPool", "GlobalAveragePool"):
            graph.node(op, x)
    x = graph.input(normal(2, 6, 10, 7))
    for op in ("MaxPool", "AveragePool"):
        graph.node(op, x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1)
    for keepdims in (0, 1):
        graph.node("ReduceMean", x, ints(-1, 2), keepdims=keepdims)
    graph.node("GlobalAveragePool", graph.input(normal(1, 2, 256) + 1))
    assert_right_on_dnnl(graph)


def test_normalizations_in_either_layout():
    graph = Graph()
    given = graph.input(normal(2, 5, 3, 18) * 3 + 1)
    for x in (given, with_channels_last(graph, given)):
        for axis in range(4):
            graph.node("Softmax", x, axis=axis)
            graph.node("LogSoftmax", x, axis=axis)
        graph.node("BatchNormalization", x, normal(5), normal(5, seed=1), graph.input(normal(5)), abs(normal(5)))
        graph.node("LayerNormalization", x, normal(18), epsilon=0.5)
        graph.node("LayerNormalization", x, graph.input(normal(3, 18)), normal(3, 18), axis=2, outputs=3)
    graph.node("BatchNormalization", graph.input(normal(4, 5)), *(abs(normal(5, seed=n)) for n in range(4)))
    assert_right_on_dnnl(graph)


def test_softmax_before_opset_13_takes_all_the_last_axes_as_a_row():
    graph = Graph(opset=11)
    x = graph.input(normal(2, 3, 4, 5))
    graph.node("Softmax", x)
    graph.node("LogSoftmax", with_channels_last(graph, x), axis=2)
    assert_right_on_dnnl(graph)


def test_activations():
    graph = Graph(opset=24)
    x = graph.input(np.linspace(-9, 9, 181, dtype=np.float32))
    for op in ("Abs", "Exp", "Gelu", "HardSwish", "Mish", "Neg", "Relu", "Round", "Sigmoid", "Sqrt", "Swish", "Tanh"):
        graph.node(op, x)
    for op in ("Elu", "HardSigmoid", "LeakyRelu", "Swish"):
        graph.node(op, x, alpha=0.7)
    graph.node("Gelu", x, approximate="tanh")
    graph.node("Reciprocal", graph.input(floats(0, -0.0, 3, -1e30, INF)))
    graph.node("PRelu", x, floats(-0.3))
    for low, high in [(-1, 2), (None, 2), (-1, None), (3, 2)]:
        graph.node("Clip", x, *(None if end is None else np.float32(end) for end in (low, high)))
    assert_right_on_dnnl(graph)


def test_binary_operators_in_either_layout():
    graph = Graph()
    given = graph.input(normal(2, 5, 3, 18))
    for x in (given, with_channels_last(graph, given)):
        for op in ("Add", "Sum", "Sub", "Mul", "Div", "Min", "Max", "PRelu"):
            graph.node(op, x, x)
            for shape in [(2, 5, 3, 18), (18,), (5, 1, 1), (5, 3, 18), (2, 5, 3, 1), (3, 1)]:
                graph.node(op, x, normal(*shape))
        for shape in [(), (2, 1, 1, 18), (2, 1, 3, 18), (5, 3, 18), (2, 5, 1, 1), (1, 1, 1, 1, 1)]:
            graph.node("Mul", graph.input(normal(*shape)), x)
    graph.node("Sub", graph.input(normal()), graph.input(normal(seed=1)))
    assert_right_on_dnnl(graph)


def test_ranged_sizes_from_zero_up():
    graph = Graph()
    image = graph.input(normal(2, 8, 5, 9), ["n", 8, 5, "w"])
    y = graph.node("Conv", image, normal(8, 8, 3, 3), auto_pad="SAME_LOWER", strides=[2, 2])
    y = graph.node("Add", graph.node("Conv", y, normal(8, 8, 1, 1), keep=False), y)
    graph.node("ConvTranspose", y, normal(8, 3, 4, 4), strides=[2, 2], pads=[1] * 4)
    graph.node("MaxPool", image, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1], ceil_mode=1)
    graph.node("GlobalAveragePool", image)
    graph.node("BatchNormalization", y, *(abs(normal(8, seed=n)) for n in range(4)))
    rows = graph.input(normal(2, 9, 16), ["n", "w", 16])
    scores = graph.node("MatMul", rows, graph.input(normal(2, 16, 9), ["n", 16, "w"]))
    mixed = graph.node("MatMul", graph.node("Softmax", scores), rows)
    graph.node("LayerNormalization", graph.node("Tanh", graph.node("MatMul", mixed, normal(16, 70))), normal(70))
    sizes = [(0, 4), *((1 + w % 3, w) for w in range(1, 12)), (2, 1), (3, 40)]
    cases = [feeds_at(graph, {"n": n, "w": w}) for n, w in sizes]
    assert_right_on_dnnl(graph, *cases, dims={"n": {"min": 0, "max": 3}, "w": {"min": 1, "max": 40}})


def test_an_image_may_be_empty_if_the_result_then_is():
    graph = Graph()
    x = graph.node("Conv", graph.input(normal(1, 4, 6), [1, 4, "w"]), normal(4, 4, 3), pads=[1, 1], keep=False)
    graph.node("ConvTranspose", x, normal(4, 2, 4), strides=[2], pads=[1, 1])
    with bundle(graph.model(), **DNNL_FIRST, dims={"w": {"min": 0, "max": 6}}) as out:
        assert {node.backend for node in placement_in(out).nodes} == {"dnnl"}
        (empty,), (full,) = run_apart(out, [feeds_at(graph, {"w": 0}), graph.feeds]).outputs
    assert empty.shape == (1, 2, 0)
    assert_same({"ConvTranspose1": full}, oracle(graph.model(), graph.feeds))


def test_softmax_of_masked_rows():
    """Exporters find the rows that are wholly masked by their NaN."""
    graph = Graph()
    rows = floats([-INF] * 3, [-INF, 0, 1], [-LARGEST] * 3, [-LARGEST, -INF, -INF])
    for x in (rows, np.tile(rows, 23)):
        graph.node("Softmax", graph.input(x))
        graph.node("Softmax", graph.input(x.T.copy()), axis=0)
    assert all(np.isnan(y[0, 0]) for y in oracle(graph.model(), graph.feeds).values())
    assert_right_on_dnnl(graph)


def test_log_softmax_keeps_a_small_loss():
    graph, gaps = Graph(), floats(1, 3, 5, 10, 20, 60)
    graph.node("LogSoftmax", graph.input(np.stack([-gaps, 0 * gaps, -INF * gaps], axis=1)))
    with compiled(graph.model(), **DNNL_FIRST) as library:
        np.testing.assert_allclose(library.run(None, graph.feeds)[0][:, 1], -np.log1p(np.exp(-gaps)), rtol=1e-4)


def test_a_maximum_tells_minus_infinity_from_the_lowest_number():
    x = np.random.default_rng(0).choice(floats(-INF, -LARGEST, 1), (2, 30, 3, 5), p=[0.9, 0.07, 0.03])
    graph = Graph()
    graph.node("MaxPool", graph.input(x), kernel_shape=[2, 3], strides=[1, 2], pads=[1, 1, 0, 1])
    graph.node("GlobalMaxPool", graph.input(x))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 1)], constant_values=-INF)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (2, 3))[:, :, :, ::2]
    with compiled(graph.model(), **DNNL_FIRST) as library:
        np.testing.assert_equal(library.run(None, graph.feeds), [windows.max((4, 5)), x.max((2, 3), keepdims=True)])


def test_tensors_that_are_always_empty():
    graph = Graph()
    x = graph.input(normal(0, 4, 3, 3))
    graph.node("Relu", graph.node("Add", graph.node("Conv", x, normal(4, 4, 1, 1), normal(4), keep=False), x))
    graph.node("Softmax", graph.node("MatMul", graph.node("Mul", x, graph.input(normal(3))), normal(3, 2)))
    with compiled(graph.model(), **DNNL_FIRST) as library:
        assert [y.shape[:3] for y in library.run(None, graph.feeds)] == [(0, 4, 3)] * 5


def test_infinities_and_extreme_values_pass_through_activations():
    graph = Graph()
    x = floats(-INF, INF, -1e38, 1e38, -1e20, 1e20, -200, 200, -88.5, 88.5, 1e-40, 0)
    for op, value in product(("Abs", "Elu", "Exp", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"), x):
        graph.node(op, graph.input(floats(value, 1)))
    for op, value in product(("Gelu", "HardSwish", "Mish"), x[2:]):
        graph.node(op, graph.input(floats(value, 1)))
    assert_right_on_dnnl(graph)


def test_nan_and_the_ends_of_the_range_give_what_native_gives():
    graph, odd = Graph(), floats(NAN, INF, -INF, LARGEST, -LARGEST, -87.2, -95, 88.7, 0, 1)
    long = np.concatenate([normal(40_000), odd])  # Several threads share the repair.
    for x in map(graph.input, (odd, long)):
        for op in ("Relu", "HardSigmoid", "Exp", "Sigmoid", "Tanh", "Elu", "LeakyRelu", "Abs"):
            graph.node(op, x)
        graph.node("Clip", x, np.float32(-1), np.float32(6))
    graph.node("PRelu", graph.input(np.stack([odd, odd], 1)), floats(0, 0.5))
    graph.node("Gelu", graph.input(floats(LARGEST, INF, NAN, 1)))
    for op in ("Max", "Min"):
        graph.node(op, graph.input(floats([NAN, 1, 2], [3, 4, 5])), floats(1, NAN, 3))
    graph.node("MaxPool", graph.input(floats([[NAN, 1, 1, NAN, 2, 3]])), kernel_shape=[2], strides=[2])
    for op in ("Softmax", "LogSoftmax"):
        graph.node(op, graph.input(floats([NAN, 0], [INF, 0], [1, 2])))
    image = normal(1, 8, 6, 6)
    image[0, 3, 2, 2] = NAN
    graph.node("Relu", graph.node("Conv", graph.input(image), normal(16, 8, 3, 3), keep=False))
    with compiled(graph.model()) as library:
        wanted = library.run(None, graph.feeds)
    assert np.isnan(wanted[0][0]) and np.isnan(wanted[-1]).sum() == 16 * 9
    with bundle(graph.model(), **DNNL_FIRST) as out:
        assert {node.backend for node in placement_in(out).nodes} == {"dnnl"}
        for isa in ISAS:
            (outputs,) = run_apart(out, [graph.feeds], ONEDNN_MAX_CPU_ISA=isa).outputs
            for output, got, want in zip(graph.model().graph.output, outputs, wanted, strict=True):
                slack = 0 if output.name.startswith("Exp") else 1e-5
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=slack, err_msg=f"{output.name} on {isa}")


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs(seed):
    graphs = RandomGraphs(seed)
    model = graphs.model(graphs=12, length=9)
    with bundle(model, **DNNL_FIRST, dims={N: {"min": 1, "max": 19}}) as out, load_model(out, 2) as library:
        assert sum(node.backend == "dnnl" for node in placement_in(out).nodes) > 20
        for feeds in map(graphs.feeds, (1, 6, 19)):
            for (name, want), got in zip(oracle(model, feeds).items(), library.run(None, feeds), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, err_msg=name, strict=True)
