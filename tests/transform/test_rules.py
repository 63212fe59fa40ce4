"""Each rewrite, where it must fire and where it must not."""

import numpy as np
import pytest

from compiler.verify.compare import Limits
from tests.support.graphs import normal, parse
from tests.support.rewriting import assert_becomes, assert_stays, calls_of, fates_of, simplified
from tests.support.running import assert_right

STATISTICS = {"scale": normal(4, seed=1), "shift": normal(4, seed=2), "mean": normal(4), "var": normal(4, seed=3) ** 2}
NORM = "y = BatchNormalization<epsilon=0.01>(c, scale, shift, mean, var)"


def convolution(nodes, inputs="", outputs=""):
    weights = {"w": normal(4, 4, 3, 3), "grouped": normal(4, 2, 3, 3), "b": normal(4, seed=4), **STATISTICS}
    return parse(f"(float[2,4,5,5] x{inputs}) => (float[] y{outputs}) {{ {nodes} }}", **weights)


@pytest.mark.parametrize("conv", ["Conv(x, w)", "Conv<group=2, pads=[1,0,2,1], strides=[2,1]>(x, grouped, b)"])
def test_batch_norm_goes_into_the_conv(conv):
    module = assert_becomes(convolution(f"c = {conv} {NORM}"), "y = Conv(x, y~w, y~b)")
    assert fates_of(module) == {"c": "placed", "y": "placed"}
    assert len(module.main.constants) == 2


def test_a_conv_that_shares_the_weights_keeps_them():
    model = convolution(f"c = Conv(x, w, b) {NORM} z = Conv(y, w, b)", outputs=", float[] z")
    assert_becomes(model, "y = Conv(x, y~w, y~b)", "z = Conv(y, w, b)")


@pytest.mark.parametrize(
    ("nodes", "inputs", "outputs"),
    [
        (f"c = Conv(x, w) {NORM}", "", ", float[] c"),
        (f"c = Conv(x, w) {NORM} z = Relu(c)", "", ", float[] z"),
        (f"c = Conv(x, given) {NORM}", ", float[4,4,1,1] given", ""),
        (f"c = Conv(x, w, given) {NORM}", ", float[4] given", ""),
        ("c = Conv(x, w) y = BatchNormalization(c, scale, shift, given, var)", ", float[4] given", ""),
        ("c = Conv(x, w) y, m, v = BatchNormalization<training_mode=1>(c, scale, shift, mean, var)", "", ""),
        (f"c = ConvTranspose(x, w) {NORM}", "", ""),
    ],
    ids=["output", "other user", "fed weights", "fed bias", "fed mean", "training", "transposed"],
)
def test_batch_norm_stays(nodes, inputs, outputs):
    assert_stays(convolution(nodes, inputs, outputs))


def test_batch_norm_stays_for_a_user_inside_a_branch():
    branches = "then_branch = f () => (float[] p) { p = Neg(c) }, else_branch = g () => (float[] q) { q = Neg(y) }"
    assert_stays(convolution(f"c = Conv(x, w) {NORM} z = If<{branches}>(flag)", ", bool flag", ", float[] z"))


def test_batch_norm_stays_where_the_new_weights_would_overflow():
    one = np.ones(1, np.float16)
    model = parse(
        """(float16[1,1,4] x) => (float16[] y) {
            small = Mul(x, tiny) c = Conv(small, w) y = BatchNormalization(c, scale, one, one, one) }""",
        tiny=one / 1000,
        w=np.full((1, 1, 1), 500, np.float16),
        scale=one * 500,
        one=one,
    )
    assert_stays(model, Limits(rtol=1e-2, atol=1e-2))


def layer_norm(*, shape="2,4,4", outputs="", scale=(4,), bias=(4,), **changes):
    """A change replaces the node that gives the tensor of its name."""
    nodes = {
        "mean": "ReduceMean<axes=[-1]>(x)",
        "centred": "Sub(x, mean)",
        "square": "Pow(centred, two)",
        "variance": "ReduceMean<axes=[-1]>(square)",
        "padded": "Add(variance, epsilon)",
        "deviation": "Sqrt(padded)",
        "unit": "Div(centred, deviation)",
        "scaled": "Mul(unit, scale)",
        "y": "Add(scaled, bias)",
    }
    body = " ".join(f"{name} = {node}" for name, node in (nodes | changes).items())
    numbers = {"two": np.float32(2), "four": np.float32(4), "epsilon": np.float32(0.1), "many": normal(4) ** 2}
    weights = {"scale": normal(*scale), "bias": normal(*bias, seed=1), **numbers}
    return parse(f"(float[{shape}] x) => (float[] y{outputs}) {{ {body} }}", opset=17, **weights)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"square": "Mul(centred, centred)", "padded": "Add(epsilon, variance)", "y": "Add(bias, scaled)"},
        {"unit": "Mul(centred, inverse)", "inverse": "Reciprocal(deviation)"},
        {"mean": "ReduceMean<axes=[2,1]>(x)", "variance": "ReduceMean<axes=[-2,-1]>(square)", "scale": (4, 4)},
        {"scale": (4, 1), "bias": (2, 1, 1)},
    ],
)
def test_a_spelled_out_layer_norm_becomes_one_call(changes):
    module = assert_becomes(layer_norm(**changes), "y = LayerNormalization(x, scale, bias)")
    assert set(fates_of(module).values()) == {"placed"}


@pytest.mark.parametrize("changes", [{"bias": (3, 1, 1, 4)}, {"outputs": ", float[] scaled"}])
def test_a_bias_that_cannot_join_the_layer_norm_follows_it(changes):
    assert_becomes(layer_norm(**changes), "scaled = LayerNormalization(x, scale)", "y = Add(scaled, bias)")


@pytest.mark.parametrize(
    "changes",
    [
        {"mean": "ReduceMean<axes=[1]>(x)", "variance": "ReduceMean<axes=[1]>(square)"},
        {"variance": "ReduceMean<axes=[1,2]>(square)"},
        {"shape": "4,4", "mean": "ReduceMean<axes=[-1], keepdims=0>(x)"},
        {"centred": "Sub(mean, x)"},
        {"square": "Pow(centred, four)"},
        {"padded": "Add(variance, many)"},
        {"unit": "Div(x, deviation)"},
        {"scale": (3, 1, 1, 4)},
        {"outputs": ", float[] mean"},
    ],
)
def test_what_only_resembles_a_layer_norm_stays(changes):
    assert_stays(layer_norm(**changes))


ERF = "u = Div(x, root) curve = Erf(u)"
TANH = "c = Pow(x, three) d = Mul(c, small) e = Add(x, d) u = Mul(factor, e) curve = Tanh(u)"
HALVED = "step = Add(curve, one) p = Mul(x, step) y = Mul(p, half)"


def gelu(nodes, outputs="", **changes):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "three": 3, "small": 0.044715, "factor": (2 / np.pi) ** 0.5}
    weights = {name: np.float32(value) for name, value in (numbers | changes).items()}
    return parse(f"(float[9] x, float[9] z) => (float[] y{outputs}) {{ {nodes} }}", **weights)


@pytest.mark.parametrize(("curve", "approximate"), [(ERF, "none"), (TANH, "tanh")])
@pytest.mark.parametrize(
    "rest",
    [
        HALVED,
        "step = Add(one, curve) p = Mul(half, x) y = Mul(step, p)",
        "step = Add(curve, one) p = Mul(step, half) y = Mul(x, p)",
    ],
)
def test_a_spelled_out_gelu_becomes_one_call(curve, approximate, rest):
    (call,) = assert_becomes(gelu(f"{curve} {rest}"), "y = Gelu(x)").main.calls
    assert call.options["approximate"] == approximate


@pytest.mark.parametrize(
    ("nodes", "changes"),
    [
        (ERF, {"root": 1.4}),
        (TANH, {"small": 0.04}),
        (ERF, {"half": [[0.5]]}),
        (ERF, {"outputs": ", float[] curve"}),
        ("u = Div(z, root) curve = Erf(u)", {}),
        ("u = Div(root, x) curve = Erf(u)", {}),
    ],
)
def test_what_only_resembles_a_gelu_stays(nodes, changes):
    assert_stays(gelu(f"{nodes} {HALVED}", **changes))


def test_a_value_that_is_only_measured_does_not_hold_a_rewrite_back():
    model = gelu(f"{ERF} {HALVED} size = Shape(curve)", ", int64[] size")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    dims = {"N": {"min": 1, "max": 9}}
    assert calls_of(simplified(model, dims=dims)) == ["y = Gelu(x)", "size = Shape(curve)"]
    assert_right(model, {"x": normal(5), "z": normal(9)}, dims=dims)


def test_neighbours_that_other_compilers_merge_wrongly():
    """A Pad's zeros count in a pool, an Add need not fit Gemm's bias, and a Transpose need not swap the last axes."""
    model = parse(
        """(float[1,2,4,4] image, float[3,3] x, float[3,3,3] cube)
           => (float[] most, float[] mean, float[] conv, float[] wider, float[] after, float[] batch, float[] both) {
            low = Sub(image, ten)
            padded = Pad(low, pads)
            most = MaxPool<kernel_shape=[2,2]>(padded)
            mean = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(padded)
            tens = Pad(image, pads, ten)
            conv = Conv(tens, kernel)
            product = Gemm<alpha=2.0, beta=0.0>(x, w, w)
            wider = Add(product, cube)
            scaled = Gemm<alpha=0.5, beta=3.0, transB=1>(x, w, w)
            after = Add(scaled, w)
            rolled = Transpose<perm=[1,0,2]>(cube)
            batch = MatMul(rolled, w)
            turned = Transpose(x)
            both = Gemm<transA=1>(turned, turned) }""",
        ten=np.float32(10),
        pads=[0, 0, 1, 1, 0, 0, 1, 1],
        kernel=normal(3, 2, 3, 3),
        w=normal(3, 3, seed=1),
    )
    assert_right(model, {"image": normal(1, 2, 4, 4), "x": normal(3, 3), "cube": normal(3, 3, 3)})
