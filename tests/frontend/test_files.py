"""Files that are no model, and models that break ONNX's rules."""

import numpy as np
import onnx
import pytest

from compiler.errors import InvalidModel, KilnError
from compiler.frontend import import_model
from tests.support.graphs import normal, parse
from tests.support.running import assert_same, imported, interpret, spec_of

GOOD = parse("(float[2,3] x) => (float[2,3] y) { s = Add(x, w) y = Softmax<axis=1>(s) }", w=normal(2, 3))


def import_bytes(folder, data):
    (folder / "model.onnx").write_bytes(data)
    return import_model(folder / "model.onnx", spec_of())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b"<!DOCTYPE html><title>Not found</title>", "not an ONNX model"),
        (onnx.numpy_helper.from_array(normal(3)).SerializeToString(), "no graph with outputs"),
    ],
    ids=["empty", "lfs", "zip", "html", "tensor"],
)
def test_a_file_that_is_no_model(tmp_path, data, message):
    with pytest.raises(InvalidModel, match=message):
        import_bytes(tmp_path, data)


def test_a_path_that_cannot_be_read(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(InvalidModel, match="cannot be read"):
            import_model(path, spec_of())


def test_every_truncation_is_refused(tmp_path):
    model = onnx.ModelProto.FromString(GOOD.SerializeToString())
    del model.opset_import[1:]  # The file is whole without its last opset, which no node uses.
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(InvalidModel):
            import_bytes(tmp_path, data[:length])


def test_a_damaged_byte_is_refused_or_harmless(tmp_path):
    data, codes = GOOD.SerializeToString(), set()
    for position in range(len(data)):
        for flip in (0x01, 0x10, 0x80):
            try:
                import_bytes(tmp_path, data[:position] + bytes([data[position] ^ flip]) + data[position + 1 :])
            except KilnError as error:
                codes.add(error.code)
    assert "invalid_model" in codes
    assert "internal" not in codes


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(ghost)", "reads 'ghost', which is no input"),
        ("z = Relu(x)", "An output of the graph reads 'y'"),
        ("y = Relu(x) y = Neg(x)", "Two nodes give the tensor 'y'"),
        ("x = Constant<value_float=1.0>() y = Relu(x)", "'x' is given by a node, but is already"),
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Add(x)", r"Add \(node 0\): it must have at least 2 inputs, but has 1"),
        ('y = Add(x, "")', "its input 'B' cannot be left out"),
        ("y = Concat(x)", "it needs the attribute 'axis'"),
        ('y = Constant<value="a">()', "'value' must be of type TENSOR, but is STRING"),
        ("y = Elu<alpha: float = @slope>(x)", "refers to that of a function"),
        ("y = Relu<slope=1>(x)", r"Relu \(node 0\): .*slope"),
        ("y, z = Relu(x)", r"Relu \(node 0\): it must have at most 1 outputs, but has 2"),
        ("y = Add(x, n)", "must have one type, but are float32 and int64"),
        ("y = Sin(n)", "is int64, but must be one of float16, float32, float64"),
        ("y = MatMul(x, x)", r"MatMul \(node 0\): .* Its inputs are float32\[2, 3\], float32\[2, 3\]"),
        ("y = Constant()", "must have one value"),
    ],
)
def test_a_graph_that_breaks_the_rules(body, message):
    with pytest.raises(InvalidModel, match=message):
        imported(parse(f"(float[2,3] x, int64[3] n) => (float[2,3] y) {{ {body} }}"))


def test_a_weight_that_does_not_fill_its_shape():
    for dims in ([2, 4], [-2, -3], [2**62, 4]):
        model = onnx.ModelProto.FromString(GOOD.SerializeToString())
        model.graph.initializer[0].dims[:] = dims
        with pytest.raises(InvalidModel, match="'w' does not fill its shape"):
            imported(model)


def test_an_opset_that_is_too_new():
    newest = onnx.defs.onnx_opset_version()
    with pytest.raises(InvalidModel, match=f"newest known is {newest}"):
        imported(parse("(float[2] x) => (float[2] y) { y = Relu(x) }", opset=newest + 1))


def test_nodes_need_not_be_in_order():
    module = imported(parse("(float[2] x) => (float[2] y) { y = Add(a, b) b = Neg(a) a = Abs(x) }"))
    assert [call.op for call in module.main.calls] == ["Abs", "Neg", "Add"]


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_weight(places):
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values = onnx.numpy_helper.from_array(np.float32([7, 9]), "w")
    indices = onnx.numpy_helper.from_array(np.array(places))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 3]))
    got = interpret(imported(model), {"x": np.ones((2, 3), np.float32)})
    assert_same(got, {"y": np.float32([[1, 8, 1], [1, 1, 10]])})
