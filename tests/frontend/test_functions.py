"""A model's own functions, and the bodies that ONNX gives its operators."""

import numpy as np
import pytest

from compiler.errors import InvalidModel, UnsupportedOps
from tests.support.graphs import Graph, normal, with_functions
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right, assert_same, imported, interpret


def test_attributes_defaults_optional_inputs_and_nesting():
    model = with_functions(
        """(float[N,4] x, bool c) => (float[] a, float[] b, float[] low, float[] high, float[] y, float[] z) {
            a = my.Leak<slope=0.5>(x)
            b = my.Leak(x)
            low = my.Limit(x, zero)
            high = my.Limit(x, "", zero)
            unused, y = my.Both<by=0.125>(x, c)
            z, other = my.Both<by=2.0>(y, c) }""",
        "Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }",
        "Limit (x, least, most) => (y) { y = Clip(x, least, most) }",
        """Both <by> (x, c) => (a, b) {
            a = my.Leak<slope: float = @by>(x)
            b = If(c) <then_branch = f () => (float[] p) { p = Elu<alpha: float = @by>(a) },
                       else_branch = g () => (float[] q) { q = Neg(x) }> }""",
        zero=np.float32(0),
    )
    cases = ({"x": normal(n, 4), "c": np.array(c)} for n, c in [(1, True), (3, False)])
    placement = assert_right(model, *cases, dims={"N": {"min": 1, "max": 3}})
    assert [(node.op, node.fate) for node in placement.nodes][-2:] == [("my.Both", "placed")] * 2


def test_a_function_stays_one_call_and_sizes_pass_through_it():
    model = with_functions(
        "(float[N,6] x) => (float[] y) { shape = my.Halves(x) y = my.View(x, shape) }",
        """Halves (x) => (shape) {
            n = Shape<end=1>(x) rest = Constant<value_ints=[2, -1]>() shape = Concat<axis=0>(n, rest) }""",
        "View (x, shape) => (y) { r = Relu(x) y = Reshape(r, shape) }",
    )
    module = imported(model, dims={"N": {"min": 1, "max": 3}})
    assert [call.op for call in module.main.calls] == ["my.View"]
    assert str(module.signature.outputs[0].type) == "float32[N, 2, 3]"
    assert_same(interpret(module, {"x": normal(2, 6)}), {"y": normal(2, 6).clip(0).reshape(2, 2, 3)})


def test_one_value_for_two_inputs_and_results_that_are_inputs_or_constants():
    model = with_functions(
        "(float[2] x) => (float[] a, float[] b, float[] c) { a, b, c = my.Odd(x, x) }",
        "Odd (p, q) => (a, b, c) { a = Add(p, q) b = Identity(q) c = Constant<value_float=3.0>() }",
    )
    assert_right(model, {"x": normal(2)})


def test_a_function_has_its_own_opset_and_overloads():
    model = with_functions(
        "(float[2,2,2] x) => (float[] a, float[] b) { a = my.F(x) b = my.F(x) }",
        "F (x) => (y) { y = Softmax(x) }",
        "F (x) => (y) { y = Neg(x) }",
        opset=11,
    )
    model.functions[1].overload = model.graph.node[1].overload = "negative"
    x = normal(2, 2, 2)
    assert_same(interpret(imported(model), {"x": x}), {"a": np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), "b": -x})


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        ("F (x) => (y) { y = acme.Magic(x) }", UnsupportedOps, "my.F 'call': at acme.Magic in its body"),
        ("F (x) => (y) { y = Add(x) }", InvalidModel, "my.F 'call': at Add in its body"),
        ("F () => (y) { y = Constant<value_int=1>() }", InvalidModel, "has 1 inputs, but the function takes 0"),
    ],
)
def test_a_fault_in_a_function_is_told_of_its_caller(function, error, message):
    with pytest.raises(error, match=message):
        imported(with_functions("(float[2] x) => (float[] y) { [call] y = my.F(x) }", function))


def test_the_bodies_of_onnx_operators_take_open_sizes():
    graph = Graph(opset=23)
    x, past = graph.input(normal(1, 2, 3, 4), ["N", 2, "S", 4]), graph.input(normal(1, 2, 5, 4), ["N", 2, "P", 4])
    positions = graph.input(np.arange(3)[None], ["N", "S"])
    turned = graph.node("RotaryEmbedding", x, normal(8, 2), normal(8, 2, seed=1), positions)
    graph.node("Attention", turned, x, x, is_causal=1)
    graph.node("Attention", turned, x, x, None, past, past, outputs=3)
    graph.node("Celu", x, alpha=2.0)
    assert_right_at(graph, {"N": [1, 2], "S": [1, 4], "P": [3, 6]})
