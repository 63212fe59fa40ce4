"""What exporters do at the edges of the format: absent inputs, empty tensors, shared outputs and odd names."""

import numpy as np
import onnx
import pytest

from tests.support.expecting import Cases, ints
from tests.support.graphs import Graph, normal, parse
from tests.support.running import assert_right, assert_same, imported, interpret, oracle

NO_FLOATS, NO_INTS = np.zeros(0, np.float32), ints()


@pytest.mark.parametrize("opset", [11, 21])
def test_optional_inputs_given_as_an_empty_name_or_an_empty_constant(opset):
    cases, x, image = Cases(opset), normal(3, 4), normal(1, 1, 2, 2)
    doubled = image.repeat(2, 2).repeat(2, 3)
    cases.expect(np.minimum(x, 0.5), "Clip", [x], None, np.float32(0.5))
    cases.expect(x, "Clip", [x], None, None)
    cases.expect(x @ x.T, "Gemm", [x], [x], None, transB=1)
    cases.expect(2 * image, "Conv", [image], np.full((1, 1, 1, 1), 2, np.float32), None)
    cases.expect(x[::2], "Slice", [x], ints(0), ints(3), None, ints(2))
    cases.expect(np.pad(x, 1), "Pad", [x], ints(1, 1, 1, 1), None)
    cases.expect(doubled, "Resize", [image], NO_FLOATS, NO_FLOATS, ints(1, 1, 4, 4))
    cases.expect(doubled, "Resize", [image], NO_FLOATS, np.float32([1, 1, 2, 2]), None)
    if opset > 11:
        cases.expect(doubled, "Resize", [image], None, None, ints(1, 1, 4, 4))
        cases.expect(doubled, "Resize", [image], None, np.float32([1, 1, 2, 2]), NO_INTS)
        cases.expect(x, "Dropout", [x], None, None)
        cases.expect(image[0, 0], "Squeeze", [image], None)
        for axes in (None, NO_INTS):
            cases.expect(x.sum(keepdims=True), "ReduceSum", [x], axes)
            cases.expect(x, "ReduceSum", [x], axes, noop_with_empty_axes=1)
    cases.check()


def test_outputs_that_are_left_out_by_an_empty_name():
    model = parse(
        """(float[2,4] x) => (float[] inverse, int64[] counts, float[] y) {
            a, "", inverse = LayerNormalization(x, w)
            b, "", "", counts = Unique(x)
            y, "" = Dropout(x) }""",
        w=normal(4),
    )
    x = normal(2, 4)
    want = {"inverse": (x.var(1, keepdims=True) + 1e-5) ** -0.5, "counts": np.ones(8, np.int64), "y": x}
    assert_same(interpret(imported(model), {"x": x}), want)


def test_rank_0_and_zero_size_in_data():
    cases, one, none, x = Cases(), np.float32(1.5), normal(0, 3), normal(2, 3)
    cases.expect(one + one, "Add", [one], [one])
    cases.expect(none, "Mul", [none], [one])
    cases.expect(one, "ReduceMax", [one], keepdims=0)
    cases.expect(one, "Transpose", [one])
    cases.expect(one, "Reshape", [one[None]], NO_INTS)
    cases.expect(one, "Expand", [one], NO_INTS)
    cases.expect(x[1], "Gather", [x], [np.int64(1)])
    cases.expect(none, "Gather", [x], [NO_INTS])
    cases.expect(x, "Concat", [none], [x], none, axis=0)
    cases.expect(np.zeros((3, 3), np.float32), "MatMul", [none.T], [none])
    cases.expect(np.zeros(3, np.float32), "ReduceSum", [none], ints(0), keepdims=0)
    cases.expect(none, "Softmax", [none])
    cases.expect((none, x), "Split", [x], ints(0, 2))
    cases.check()


def test_rank_0_and_zero_size_in_shape_arithmetic():
    model = parse(
        """(float s, float[N,3] x) => (int64[] no_sizes, int64 one_item, float[] filled, float[] same, float[] flat,
                                       int64 product, int64[] steps, float[] wide) {
            no_sizes = Shape(s)
            one_item = Size(s)
            filled = ConstantOfShape(no_sizes)
            shape = Shape(x)
            nothing = Slice(shape, two, two)
            joined = Concat<axis=0>(no_sizes, shape, nothing)
            same = Reshape<allowzero=1>(x, joined)
            flat = Reshape(x, minus)
            product = ReduceProd<keepdims=0>(nothing)
            n = Gather(shape, zero)
            steps = Range(zero, n, product)
            wide = Expand(s, joined) }""",
        two=[2],
        minus=[-1],
        zero=0,
    )
    assert_right(model, *({"s": normal(), "x": normal(n, 3)} for n in (0, 1, 4)), dims={"N": {"min": 0, "max": 4}})


def test_outputs_that_are_inputs_constants_or_each_other():
    model = parse(
        """(float[2,3] x, float[3] unused, float[3] w)
           => (float[2,3] x, float[3] w, float[] folded, float[] a, float[] b, float[] c, float[] view, float[] d) {
            folded = Neg(w)
            a = Add(x, w)
            b = Identity(a)
            c = Add(x, w)
            view = Flatten<axis=0>(a)
            d = Relu(a) }""",
        w=normal(3),
    )
    assert [port.name for port in imported(model).signature.inputs] == ["x", "unused"]
    assert_right(model, {"x": normal(2, 3), "unused": normal(3)})


def test_a_model_without_inputs_or_nodes():
    assert_right(parse("() => (float[3] w) {}", w=normal(3)), {})


def test_an_output_that_is_listed_twice_is_given_once():
    module = imported(parse("(float[2] x) => (float[2] y, float[2] y) { y = Neg(x) }"))
    assert_same(interpret(module, {"x": normal(2)}), {"y": -normal(2)})


def test_names_that_collide_in_c_or_with_the_compilers_own():
    names = ["a.b", "a_b", "a/b", "A_B", "int", "0", "main", "*/ #error", "//\\", '"\n??/', "%s%n", "größe", "x0"]
    names += ["t1", "i0", "y", "y~t1", "y~copy", "y~~copy", "y~", "y~fixed", "n" * 3000]
    graph = onnx.GraphProto(name="*/")
    for n, name in enumerate(names):
        graph.input.append(onnx.helper.make_tensor_value_info(name, 1, ["a.b", "a_b", "*/ %s"][n % 3 :][:1]))
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(n), f"{name}~w"))
        graph.node.append(onnx.helper.make_node("Add", [name, f"{name}~w"], [f"{name}~t2"], name))
        graph.node.append(onnx.helper.make_node("LogSoftmax", [f"{name}~t2"], [f"{name}~t2~t1"], name))
        graph.output.extend(onnx.ValueInfoProto(name=each) for each in (name, f"{name}~t2", f"{name}~t2~t1"))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    feeds = {name: normal(2 + n % 3, seed=n) for n, name in enumerate(names)}
    assert_right(model, feeds, dims={name: {"min": 1, "max": 4} for name in ("a.b", "a_b", "*/ %s")})


def test_values_that_are_stored_in_fields_of_another_type():
    graph, tensors = Graph(), []
    for data in [np.float16([1.5, -6e-8, np.inf]), np.int8([-128, 5]), np.uint32([2**32 - 1]), np.array([True, False])]:
        code = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
        tensors.append((data, onnx.helper.make_tensor("", code, data.shape, data.tolist())))
        graph.node("Constant", value=tensors[-1][1])
    assert not any(tensor.raw_data for _, tensor in tensors)
    for got, (want, _) in zip(interpret(imported(graph.model()), {}).values(), tensors, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_layer_normalization_in_an_opset_that_does_not_have_it():
    model = parse("(float[2,6] x) => (float[] y) { y = LayerNormalization(x, w) }", opset=11, w=normal(6))
    assert_same(interpret(imported(model), {"x": normal(2, 6)}), oracle(model, {"x": normal(2, 6)}))


def test_a_node_finds_its_scope():
    model = parse("""(float[2] x) => (float[2] y) {
        ["/encoder/layer.0/Relu"] a = Relu(x) b = Neg(a) [other] c = Abs(b) y = Add(x, c) }""")
    model.graph.node[2].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'head', 'head.fc', 'abs']")
    assert [node.scope for node in imported(model).nodes] == ["encoder.layer.0", "encoder.layer.0", "head.fc", ""]


def test_a_graph_may_be_deeper_than_the_stack():
    graph = Graph()
    x = graph.input(normal(2))
    for n in range(3000):
        x = graph.node("Sin", x, keep=n == 2999)
    model = graph.model()
    model.graph.node.reverse()
    assert len(imported(model).main.calls) == 3000
