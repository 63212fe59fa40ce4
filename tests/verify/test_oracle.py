import os
import signal

import numpy as np
import onnx
import pytest

from compiler.verify.oracle import answers as oracle
from compiler.verify.oracle.answers import NoOracle, Refusal, consult

X = np.array([[1, -2, 3]], np.float32)


def save(folder, graph, opset=17, ir_version=9):
    proto = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]> graph {graph}')
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def test_inner_tensors_can_be_asked_for(tmp_path):
    model = save(tmp_path, "(float[1, 3] x) => (float[1, 3] y) { inner = Relu(x) y = Neg(inner) }")
    testimony = consult(model, [{"x": X}], ["y", "inner"])
    assert (testimony.oracle, testimony.note) == ("onnxruntime", None)
    np.testing.assert_equal(testimony.answers, [{"y": [[-1, 0, -3]], "inner": [[1, 0, 3]]}])


def test_shapes_that_the_spec_overrides_are_taken(tmp_path):
    model = save(tmp_path, "(float[8, 3] x) => (float[8, 3] y) { y = Neg(x) }")
    np.testing.assert_equal(consult(model, [{"x": X}], ["y"]).answers, [{"y": -X}])


def test_one_refusal_leaves_the_other_answers(tmp_path):
    model = save(tmp_path, "(float[3] x, int64 i) => (float y) { y = Gather(x, i) }")
    refused, answered = consult(model, [{"x": X[0], "i": np.array(i)} for i in (3, 2)], ["y"]).answers
    assert isinstance(refused, Refusal)
    assert answered == {"y": 3}


def test_onnxruntime_answers_for_the_newest_opset_when_the_operators_are_older(tmp_path):
    graph = "(float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }"
    testimony = consult(save(tmp_path, graph, onnx.defs.onnx_opset_version(), onnx.IR_VERSION), [{"x": X}], ["y"])
    assert testimony.oracle == "onnxruntime"
    np.testing.assert_equal(testimony.answers, [{"y": -X}])


def test_the_reference_answers_for_what_onnxruntime_cannot_load(tmp_path):
    model = save(tmp_path, "(double[1, 3] x) => (double[1, 3] y) { y = Asinh(x) }")
    testimony = consult(model, [{"x": X.astype(float)}], ["y"])
    assert testimony.oracle == "onnx.reference"
    assert "onnxruntime cannot load the model" in testimony.note
    np.testing.assert_allclose(testimony.answers[0]["y"], np.arcsinh(X.astype(float)))


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = Softmax(a)", "Softmax and its kin"),
        ('y = Loop(n, "", a) <body = g (int64 i, bool c, double[] p) => (bool c, double[] p) {}>', "no trip"),
        ("s = SequenceConstruct(a) t = SequenceInsert(s, x, n) y = SequenceAt(t, n)", "at its start"),
        ("y = LSTM<clip=0.5>(a, a, a)", "ignores LSTM's clip"),
        ('y = GRU(a, a, a, "", n)', "ignores GRU's sequence_lens"),
    ],
)
def test_the_reference_is_not_asked_where_it_is_known_to_be_wrong(tmp_path, nodes, words):
    graph = f"(double[1, 3] x) => (double[1, 3] y) <int64 n = {{1}}> {{ a = Asinh(x) {nodes} }}"
    model = save(tmp_path, graph, opset=11)
    with pytest.raises(NoOracle, match=words):
        consult(model, [{"x": X.astype(float)}], ["y"])


@pytest.mark.parametrize("declared", [1, 5], ids=["as it is", "adapted"])
def test_a_model_over_two_gigabytes(tmp_path, declared):
    """Its table is a sparse file, which onnxruntime maps."""
    rows = (1 << 27) + 1000
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * 16)
        file.write(np.arange(4, dtype=np.float32).tobytes())
    model = save(tmp_path, f"(int64[{declared}] i) => (float[{declared}, 4] y) {{ y = Gather(table, i) }}")
    proto = onnx.load(model)
    table = proto.graph.initializer.add(name="table", dims=[rows, 4], data_type=onnx.TensorProto.FLOAT)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    model.write_bytes(proto.SerializeToString())

    testimony = consult(model, [{"i": np.array([rows - 1])}], ["y"])
    assert testimony.oracle == "onnxruntime"
    np.testing.assert_equal(testimony.answers, [{"y": [[0, 1, 2, 3]]}])


def test_a_crash_refuses_only_its_own_feeds(tmp_path, monkeypatch):
    def session(names, feeds):
        if feeds["x"] == 2:
            os.kill(os.getpid(), signal.SIGSEGV)
        return [-feeds["x"]]

    monkeypatch.setattr(oracle, "open_onnxruntime", lambda *_: session)
    answers = consult(tmp_path, [{"x": np.array(n)} for n in (1, 2, 3)], ["y"]).answers
    assert answers == [{"y": -1}, Refusal("It crashed with SIGSEGV."), {"y": -3}]


def test_a_crash_on_loading_leaves_the_model_to_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(oracle, "open_onnxruntime", lambda *_: os.abort())
    testimony = consult(save(tmp_path, "(float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }"), [{"x": X}], ["y"])
    assert testimony.note == "onnxruntime cannot load the model: It crashed with SIGABRT."
    np.testing.assert_equal(testimony.answers, [{"y": -X}])


@pytest.mark.parametrize("start", [lambda *_: np.empty(1 << 60, bool), lambda *_: os.kill(os.getpid(), signal.SIGKILL)])
def test_running_out_of_memory_is_no_refusal(tmp_path, monkeypatch, start):
    monkeypatch.setattr(oracle, "open_onnxruntime", start)
    with pytest.raises(MemoryError):
        consult(tmp_path, [{"x": X}], ["y"])
