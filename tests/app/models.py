"""Small models for tests of the service, and the check that a bundle computes one."""

import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from compiler.bundle.load import load_model
from compiler.target import probe_host

HOST = probe_host().describe()


def _model(nodes, rows, columns, weights=(), domains=()):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, 16])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [rows, columns])
    opsets = [helper.make_opsetid("", 17), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(helper.make_graph(nodes, "test", [x], [y], weights), opset_imports=opsets, ir_version=8)


def dense(path, rows=4, *, location=None):
    """MatMul, bias and Softmax. With `location`, the weights are external data."""
    rng = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(rng.standard_normal(shape, np.float32), name)
        for name, shape in {"w": (16, 24), "b": (24,)}.items()
    ]
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], "matmul"),
        helper.make_node("Add", ["product", "b"], ["logits"], "bias"),
        helper.make_node("Softmax", ["logits"], ["y"], "softmax"),
    ]
    (path.parent / (location or path.name)).parent.mkdir(parents=True, exist_ok=True)
    external = {"save_as_external_data": True, "location": location, "size_threshold": 0} if location else {}
    onnx.save(_model(nodes, rows, 24, weights), path, **external)
    return path


def cached(model, cache, *, shared=()):
    """Moves the model's folder into a Hugging Face cache. The files in `shared` go on to the cache's shared store."""
    repository, paths = cache / "models--org--net", sorted(filter(Path.is_file, model.parent.rglob("*")))
    for number, path in enumerate(paths):
        name = path.relative_to(model.parent).as_posix()
        chain = [repository / "snapshots/rev/onnx" / name, repository / f"blobs/etag{number}"]
        if name in shared:
            chain.append(cache / f"blobs/{number:02}/hash{number}")
        for each in chain:
            each.parent.mkdir(parents=True, exist_ok=True)
        for link, target in pairwise(chain):
            link.symlink_to(os.path.relpath(target, link.parent))
        path.rename(chain[-1])
    if shared:
        (cache / "blobs/.huggingface-shared-blobs").write_text("1\n")
    return repository / "snapshots/rev/onnx" / model.name


def relocated(path, location):
    """Makes a saved model look for its external data at `location`."""
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())
    return path


def rankless(path):
    """The dense model, without the shape of its input."""
    model = onnx.load(dense(path))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    return path


def unsupported(path):
    nodes = [
        helper.make_node("Frobnicate", ["x"], ["a"], "first", domain="com.example"),
        helper.make_node("Defrobnicate", ["a"], ["y"], "second", domain="com.example"),
    ]
    onnx.save(_model(nodes, 4, 16, domains=["com.example"]), path)
    return path


def rows_of(count):
    return {"x": np.random.default_rng(count).standard_normal((count, 16), np.float32)}


def assert_computes(bundle, model, feeds=None):
    feeds = feeds or rows_of(4)
    with load_model(bundle) as compiled:
        results = compiled.run(None, feeds)
    for got, want in zip(results, onnxruntime.InferenceSession(model).run(None, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(want).max(), strict=True)
