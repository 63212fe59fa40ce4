"""Quantising the kinds of file that users have."""

import numpy as np
import onnx
import pytest

from compiler.quantise import model_files
from tests.app.placements import brief_timing
from tests.support import decoders
from tests.support.graphs import Graph, normal, parse
from tests.support.quantisable import WIDTH, cosine, perceptron, rows, weight
from tests.support.running import loaded, oracle, placement_in

INT8, INT4 = ("int8", "quantised"), ("int4", "quantised")


def assert_similar(result, model, feeds, least):
    """The library verified, and is near the float model on inputs that the compile never had."""
    assert result.report("verification")["status"] == "passed"
    with loaded(result.out) as library:
        for got, want in zip(library.run(None, feeds), oracle(model, feeds).values(), strict=True):
            assert got.dtype == want.dtype and cosine([got], [want]) > least


def integer_products(result):
    kernels = {kernel.name: kernel for kernel in placement_in(result.out).kernels}
    nodes = result.nodes.items()
    return {name for name, node in nodes for each in node.kernels if any("i8" in x for x in kernels[each].intrinsics)}


def residual_network(opset):
    return parse(
        """(float[1, 8, 12, 12] x) => (float[1, 32, 12, 12] y, float[1, 2, 12, 12] z) {
            a = Conv<pads=[1, 1, 1, 1]>(x, wa, bias)
            b = Relu(a)
            e = Conv(b, we)
            c = Conv<pads=[1, 1, 1, 1], group=2>(e, wc)
            d = Add(c, b)
            y = Conv<pads=[1, 1, 1, 1], group=32>(d, wy)
            z = Conv(d, wz)
        }""",
        opset,
        wa=weight(32, 8, 3, 3),
        bias=normal(32),
        we=weight(32, 32, 1, 1),
        wc=weight(32, 16, 3, 3),
        wy=weight(32, 1, 3, 3),
        wz=weight(2, 32, 1, 1),
    )


@pytest.mark.parametrize(("opset", "samples"), [(21, 6), (7, 0)])
def test_convolutions_become_integer_products_where_that_is_faster(quantised, opset, samples):
    model, (fresh, *cases) = residual_network(opset), [{"x": normal(1, 8, 12, 12, seed=n)} for n in range(samples + 1)]
    result = quantised(model, cases, target="x86-64-v3")
    assert result.precisions(*"acyz") == {"a": INT8, "c": INT8, "y": ("float32", "speed"), "z": ("float32", "speed")}
    assert integer_products(result) >= {"a", "c", "e"}
    assert_similar(result, model, fresh, 0.999)
    graph = onnx.load(result.out / "quantised.onnx").graph
    assert ("b" in next(node.input for node in graph.node if node.output == ["d"])) == (not samples)


def test_an_old_float16_file_with_external_data_and_no_samples(quantised, monkeypatch):
    monkeypatch.setattr(model_files, "_MOST_SINGLE_FILE_BYTES", 1000)
    model = perceptron(opset=9, dtype=np.float16)
    model.ir_version = 3
    model.graph.input.extend(onnx.helper.make_tensor_value_info(x.name, 10, x.dims) for x in model.graph.initializer)
    with brief_timing():
        result = quantised(model_files.copy_of(model), is_external=True, measure={"threads": 1})
    assert result.precisions("a", "b", "y") == {"a": INT8, "b": ("float16", "op"), "y": INT8}
    assert integer_products(result) >= {"a", "y"}
    assert "quantised.onnx.data" in result.report("manifest")["files"]
    assert result.report("benchmark")["onnxruntime"]["latency_ms"] > 0
    quiet = normal(33, WIDTH, dtype=np.float16) * np.float16([0, *[1] * 32])[:, None]
    assert_similar(result, model, {"x": quiet}, 0.999)


def test_layers_in_subgraphs_share_one_weight(quantised):
    model = parse(
        """(float[16, 64] x, bool flag) => (float[16, 64] y) <int64 trips = {2}, bool go = {1}> {
            a = If(flag) <then_branch = yes () => (float[16, 64] p) { p = MatMul(x, w) },
                          else_branch = no () => (float[16, 64] q) { r = Neg(x)\n q = MatMul(r, w) }>
            y = Loop(trips, go, a) <body = trip (int64 n, bool on, float[16, 64] h) => (bool more, float[16, 64] new) {
                more = Identity(on)
                new = MatMul(h, v)
            }>
        }""",
        w=weight(64, 64),
        v=weight(64, 64, seed=1),
    )
    cases = [{**feeds, "flag": np.array(n % 2 == 0)} for n, feeds in enumerate(rows(4))]
    result = quantised(model, cases[1:])
    assert result.precisions("p", "q", "new") == dict.fromkeys(["p", "q", "new"], INT8)
    assert [(node.path, node.index) for node in result.nodes.values()][:4] == [
        *((None, 0), ("0/then_branch", 0), ("0/else_branch", 0), ("0/else_branch", 1))
    ]
    assert "subgraph" in result.nodes["new"].precision_reason
    assert sorted(x.data_type for x in onnx.load(result.out / "quantised.onnx").graph.initializer if x.dims[1:]) == [
        3,
        3,
    ]
    assert_similar(result, model, cases[0], 0.999)
    # Widening has to put its switches inside the subgraphs.
    strict = quantised(model, cases[1:], require={"min_similarity": 1}, plan_only=True)
    assert strict.precisions("p", "new") == dict.fromkeys(["p", "new"], ("float32", "accuracy"))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_each_operator_with_a_weight_has_a_precision_and_a_reason(quantised, precision):
    graph = Graph()
    x, batch, ids = map(graph.input, (normal(16, 72), normal(2, 8, 64), np.arange(16, dtype=np.int32).reshape(2, 8)))
    narrow = [
        graph.node("Gemm", x, weight(72, 40), normal(40)),
        graph.node("MatMul", x, graph.node("Cast", weight(72, 48, dtype=np.float16), to=1, keep=False)),
        graph.node("MatMul", x, graph.node("Constant", value=onnx.numpy_helper.from_array(weight(72, 24)), keep=False)),
        graph.node("MatMul", x, graph.node("Mul", weight(72, 56), normal(56), keep=False)),
        graph.node("Gather", normal(80, 64), ids),
    ]
    in_bytes = [
        graph.node("Gemm", x, weight(72, 32), alpha=0.5),
        graph.node("com.microsoft.FusedMatMul", x, weight(72, 32, seed=1).T, transB=1, alpha=2.0),
        graph.node("com.microsoft.Attention", batch, weight(64, 192), normal(192), num_heads=4),
        graph.node("Gather", normal(120, 40), ids),
    ]
    tables = normal(90, 64), normal(8, 64), None, normal(64, seed=1), normal(64, seed=2)
    in_bytes += graph.node("com.microsoft.EmbedLayerNormalization", ids, None, *tables, outputs=2, keep=False)[:1]
    graph.node("Relu", in_bytes[-1])
    others = {
        graph.node("MatMul", x, graph.node("Transpose", x, keep=False)): "operands",
        graph.node("Gemm", x, weight(16, 32), transA=1): "operands",
        graph.node("MatMul", batch, normal(2, 64, 32)): "operands",
        graph.node("Gather", normal(20, 8), ids): "speed",
        graph.node("Softmax", x): "op",
    }
    model = graph.model()
    result = quantised(model, [graph.feeds] * 2, precision=precision, require={"min_similarity": 0.9})
    assert result.precisions(*narrow) == dict.fromkeys(narrow, (precision, "quantised"))
    assert result.precisions(*in_bytes) == dict.fromkeys(in_bytes, INT8)
    assert result.precisions(*others) == {name: ("float32", code) for name, code in others.items()}
    assert len(result.nodes) == len(model.graph.node)
    assert all(node.precision_reason for node in result.nodes.values() if node.fate == "placed")
    assert_similar(result, model, graph.feeds, 0.99 if precision == "int4" else 0.999)


@pytest.mark.parametrize(("precision", "dtype"), [("int4", np.float32), ("int8", np.float16)])
def test_a_decoder_generates_and_stores_its_tied_embedding_once(quantised, precision, dtype):
    model = decoders.spelled_out(dtype)
    samples = [{"input_ids": (np.arange(12)[None] * n + 1) % decoders.VOCABULARY} for n in range(1, 7)]
    result = quantised(model, samples, precision=precision, generate=True, require={"min_similarity": 0.9})
    names = "words", "place", "q1", "generate/logits"
    assert result.precisions(*names) == dict.fromkeys(names, (precision, "quantised"))
    assert result.report("manifest")["generate"] == {"context": decoders.CONTEXT}
    assert result.report("verification")["status"] == "passed"
    assert [output["name"] for output in result.report("accuracy")["outputs"]] == ["logits"]
    stored = onnx.load(result.out / "quantised.onnx").graph.initializer
    assert sum(x.dims[:1] == [decoders.VOCABULARY] and x.data_type in (x.INT8, x.UINT8) for x in stored) == 1
    reference = decoders.Reference(model)
    with loaded(result.out) as library:
        for ids in [[5, 9, 2, 70]], [[11]], [[40]]:
            got, want = library.run(None, {"input_ids": ids})[0], reference.step(reference.feeds(ids))[:, -1]
            assert cosine([got], [want]) > (0.9 if precision == "int4" else 0.999)
        with pytest.raises((ValueError, RuntimeError), match="index"):
            library.run(None, {"input_ids": [[decoders.VOCABULARY]]})


def test_a_decoders_layers_are_widened_with_their_tied_embedding(quantised):
    result = quantised(decoders.spelled_out(), precision="int4", generate=True, plan_only=True)
    assert result.report("accuracy")["before_widening"] < 0.99 <= result.report("accuracy")["similarity"]
    assert result.precisions("words", "generate/logits") == dict.fromkeys(
        ["words", "generate/logits"], ("int8", "accuracy")
    )
    assert "which 2 nodes share" in result.nodes["words"].precision_reason


def test_pins_name_the_submitted_nodes(quantised):
    fields = {"devices": {"gpu": {"kind": "opencl"}}, "default_device": "cpu", "plan_only": True}
    pins = [{"op": "Gemm", "device": "gpu"}]
    result = quantised(perceptron(), precision="int4", on_device=pins, require={"min_similarity": 0.9}, **fields)
    assert {name: (node.device, node.precision) for name, node in result.nodes.items()} == {
        "a": ("cpu", "int4"),
        "b": ("cpu", "float32"),
        "y": ("gpu", "int4"),
    }
    assert "on_device[0] (op 'Gemm')" in result.nodes["y"].reason
    in_bytes = quantised(perceptron(), on_device=pins, **fields)
    assert "8-bit weights and float activations. A device has no" in in_bytes.nodes["y"].precision_reason


def test_random_numbers_are_frozen_while_accuracy_is_measured(quantised):
    text = (
        "(float[16, 64] x) => (float[16, 64] y) { a = MatMul(x, w)\n noise = RandomNormalLike(a)\n y = Add(a, noise) }"
    )
    result = quantised(parse(text, w=weight(64, 64)), plan_only=True)
    assert result.precisions("a") == {"a": INT8}
    assert 0.999 < result.report("accuracy")["similarity"] < 1
