"""Weights that lie beside the model."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

from compiler.bundle.load import load_model
from compiler.driver import load
from compiler.errors import InvalidModel, MissingData
from compiler.frontend import external_locations, import_model
from compiler.pipeline import compile_model
from tests.app.models import cached
from tests.support.graphs import Graph, normal, parse
from tests.support.running import interpret, spec_of

W = normal(4)


@pytest.fixture
def folder(tmp_path):
    """The model's folder. Beside it lies a file that would do as its data."""
    W.tofile(tmp_path / "outside.bin")
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def external(name, dims, **entries):
    pairs = [onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in entries.items()]
    return onnx.TensorProto(name=name, data_type=1, dims=dims, data_location=1, external_data=pairs)


def write(folder, model):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def adding(folder, **entries):
    model = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }")
    model.graph.initializer.append(external("w", [4], **entries))
    return write(folder, model)


def weight_in(path):
    return interpret(import_model(path, spec_of()), {"x": np.zeros(4, np.float32)})["y"]


def test_a_model_with_external_data_compiles_and_verifies(folder, tmp_path):
    w, b, x = normal(5, 7), normal(7), normal(3, 5)
    model = parse("(float[3,5] x) => (float[3,7] y) { y = Gemm(x, w, b) }", w=w, b=b)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="all.bin", size_threshold=0)
    (tmp_path / "out").mkdir()
    compile_model(folder / "model.onnx", spec_of(require={"verified": "native"}), tmp_path / "out")
    (folder / "all.bin").unlink()
    with load_model(tmp_path / "out", threads=1) as library:
        np.testing.assert_allclose(library.run(None, {"x": x})[0], x @ w + b, atol=1e-5)


def test_attributes_may_be_external_too(folder):
    model = parse("""(float[4] x) => (float[4] y) {
        shape = Constant<value = int64[1] {4}>() w = ConstantOfShape<value = float[1] {0}>(shape) y = Add(x, w) }""")
    model.graph.node[1].attribute[0].t.CopyFrom(external("", [1], location="w.bin", offset=8))
    W.tofile(folder / "w.bin")
    np.testing.assert_array_equal(weight_in(write(folder, model)), W[[2] * 4])


def test_data_in_a_subfolder_at_an_odd_offset_by_a_bare_file_name(folder, monkeypatch):
    (folder / "data").mkdir()
    (folder / "data/w.bin").write_bytes(b"abc" + W.tobytes() + b"more")
    adding(folder, location="./data/w.bin", offset=3)
    monkeypatch.chdir(folder)
    assert external_locations(Path("model.onnx")) == ["./data/w.bin"]
    np.testing.assert_array_equal(weight_in(Path("model.onnx")), W)


@pytest.mark.parametrize("read", [external_locations, weight_in])
def test_a_location_never_leads_out_of_the_folder(folder, read):
    (folder / "file").symlink_to("../outside.bin")
    (folder / "up").symlink_to("..")
    (folder / "dangling").symlink_to("../absent.bin")
    for location in (folder.parent / "outside.bin", "../outside.bin", "a/../../outside.bin", "", ".", "a\0b"):
        with pytest.raises(InvalidModel, match="not a file inside the model's folder"):
            read(adding(folder, location=location))
    for location in ("file", "up/outside.bin", "dangling"):
        with pytest.raises(InvalidModel, match="a link that leads out"):
            read(adding(folder, location=location))
    with pytest.raises(InvalidModel, match="not a file inside"):
        read(adding(folder))


def test_links_that_stay_inside_are_followed(folder, tmp_path):
    W.tofile(folder / "real.bin")
    (folder / "alias.bin").symlink_to("real.bin")
    (tmp_path / "shortcut").symlink_to(folder)
    adding(folder, location="alias.bin")
    np.testing.assert_array_equal(weight_in(tmp_path / "shortcut/model.onnx"), W)


@pytest.mark.parametrize("shared", [(), ("model.onnx", "w.bin"), ("model.onnx",), ("w.bin",)])
def test_a_hugging_face_cache_is_followed_but_not_out_of_it(folder, tmp_path, shared):
    W.tofile(folder / "w.bin")
    model = cached(adding(folder, location="w.bin"), tmp_path / "hub", shared=shared)
    np.testing.assert_array_equal(weight_in(model), W)

    W.tofile(tmp_path / "hub/token")
    blob = model.with_name("w.bin").resolve()
    for elsewhere in ("outside.bin", "hub/token"):
        blob.unlink()
        blob.symlink_to(tmp_path / elsewhere)
        with pytest.raises(InvalidModel, match="a link that leads out"):
            weight_in(model)


@pytest.mark.parametrize("link", ["cache", "shared cache", "symbolic", "hard"])
def test_every_oracle_reads_data_that_lies_behind_a_link(folder, tmp_path, link):
    """The spec's shape makes onnxruntime take an edited model, and the If is explored a node at a time."""
    model = parse("""(float[4] x, bool c) => (float[4] y) {
        y = If(c) <then_branch = a () => (float[4] p) { p = Add(x, w) },
                   else_branch = b () => (float[4] q) { q = Mul(x, w) }> }""")
    model.graph.initializer.append(external("w", [4], location="w.bin"))
    path = write(folder, model)
    W.tofile(folder / "real.bin")
    if link == "hard":
        (folder / "w.bin").hardlink_to(folder / "real.bin")
    elif link == "symbolic":
        (folder / "w.bin").symlink_to("real.bin")
    else:
        (folder / "real.bin").rename(folder / "w.bin")
        path = cached(path, tmp_path / "hub", shared=("model.onnx", "w.bin") if "shared" in link else ())
    (tmp_path / "out").mkdir()
    compile_model(path, spec_of(shapes={"x": [1]}), tmp_path / "out")
    report = json.loads((tmp_path / "out/verification.json").read_bytes())
    assert (report["status"], report["oracle"]["name"]) == ("passed", "onnxruntime")
    assert [branch["reached"] for branch in report["branches"]] == [True, True]


def test_what_is_no_regular_file_is_missing(folder):
    (folder / "folder").mkdir()
    (folder / "circle").symlink_to("circle")
    os.mkfifo(folder / "pipe")
    for location in ("folder", "circle", "pipe", "n" * 300):
        with pytest.raises(MissingData):
            weight_in(adding(folder, location=location))


def test_every_missing_file_is_listed_wherever_its_tensor_is(folder):
    model = parse("""(bool c) => (float[4] y) {
        y = If(c) <then_branch = a () => (float[4] p) { p = Add(w, v) },
                   else_branch = b () => (float[4] q) { q = Constant<value = float[1] {0}>() }> }""")
    then, otherwise = (attribute.g for attribute in model.graph.node[0].attribute)
    model.graph.initializer.append(external("w", [4], location="main.bin"))
    then.initializer.append(external("v", [4], location="branch.bin"))
    otherwise.node[0].attribute[0].t.CopyFrom(external("", [4], location="constant.bin"))
    with pytest.raises(MissingData) as caught:
        import_model(write(folder, model), spec_of())
    assert sorted(caught.value.data["locations"]) == ["branch.bin", "constant.bin", "main.bin"]


@pytest.mark.parametrize(("kept", "offset"), [(0, 0), (15, 0), (16, 1), (16, 2**63)])
def test_truncated_data(folder, kept, offset):
    (folder / "w.bin").write_bytes(W.tobytes()[:kept])
    with pytest.raises(MissingData, match=f"'w' ends at byte {offset + 16} of 'w.bin', which has only {kept}"):
        weight_in(adding(folder, location="w.bin", offset=offset))


@pytest.mark.parametrize("entries", [{"offset": -4}, {"offset": "x"}, {"length": 12}, {"length": 20}])
def test_an_offset_or_length_that_cannot_be(folder, entries):
    (folder / "w.bin").write_bytes(bytes(64))
    with pytest.raises(InvalidModel, match="The external data of 'w' has"):
        weight_in(adding(folder, location="w.bin", **entries))


def test_weights_beyond_two_gigabytes_are_mapped_and_not_copied(folder):
    rows = 3 << 18
    with (folder / "table.bin").open("wb") as file:
        file.truncate(rows * 4096)  # The file is a hole, and takes no room.
    model = parse("(int64[2] ids) => (float[2,1024] y) { same = Identity(table) y = Gather(same, ids) }")
    model.graph.initializer.append(external("table", [rows, 1024], location="table.bin"))
    tracemalloc.start()
    try:
        (data,) = load(write(folder, model), spec_of()).main.constants.values()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (data.nbytes, data.flags.writeable) == (3 << 30, False)
    assert peak < data.nbytes / 100


def test_many_tensors_in_one_file_hold_one_descriptor(folder):
    normal(200, 100).tofile(folder / "all.bin")
    graph = Graph()
    graph.node("Sum", graph.input(normal(100)), *(f"part{n}" for n in range(200)))
    model = graph.model()
    model.graph.initializer.extend(external(f"part{n}", [100], location="all.bin", offset=400 * n) for n in range(200))
    before = len(list(Path("/dev/fd").iterdir()))
    module = import_model(write(folder, model), spec_of())
    assert len(module.main.constants) == 200
    assert len(list(Path("/dev/fd").iterdir())) <= before + 1
