"""A small model, both as ONNX and as the C of toy.c, so that bundles are tested without the compiler.

y = table[ids] * x[..., None]    has a weight, uses the arena and scratch, and faults on a bad index
positive = x[x > 0]              has a size that depends on data
"""

from pathlib import Path

import numpy as np
import onnx

from compiler.bundle.build import build_bundle
from compiler.ir.dtypes import DType
from compiler.ir.sizes import Dim
from compiler.ir.types import Port, Signature, TensorType
from compiler.link.linked import Linked
from compiler.link.memory import Weight
from compiler.spec import parse_spec
from compiler.target import probe_host
from compiler.verify.cases.samples import read_samples
from compiler.verify.cases.sizes import trial_sizes
from compiler.verify.model_analysis import ModelFacts
from compiler.verify.verdict import verify_bundle

TABLE = np.random.default_rng(0).standard_normal((10, 4), np.float32)
FACTS = ModelFacts(index_limits={"ids": len(TABLE)})

BATCH, LENGTH, FOUND = Dim("batch", 1, 4, 2), Dim("length", 0, 64, 16), Dim("found", 0, 256, 256)
SIGNATURE = Signature(
    inputs=(
        Port("ids", TensorType(DType.INT64, (BATCH, LENGTH))),
        Port("x", TensorType(DType.FLOAT32, (BATCH, LENGTH))),
    ),
    outputs=(
        Port("y", TensorType(DType.FLOAT32, (BATCH, LENGTH, 4))),
        Port("positive", TensorType(DType.FLOAT32, (FOUND,))),
    ),
    dims=(BATCH, LENGTH),
    data_dims=(FOUND,),
)


def spec(**fields):
    return parse_spec({"target": probe_host().describe(), **fields})


def linked(table=TABLE, edit=("", "")):
    """`edit` replaces one piece of the C by another."""
    source = Path(__file__).with_name("toy.c").read_text()
    assert edit[0] in source
    sources = {
        "toy.c": source.replace(*edit),
        "toy.h": "enum { ROWS = 10, WIDTH = 4, TABLE_OFFSET = 128, ARENA_BYTES = 4096 };\n",
    }
    return Linked(SIGNATURE, sources, [Weight(128, table.nbytes, lambda: table)], arena_bytes=4096, scratch_bytes=16)


def build(out, table=TABLE, edit=("", ""), **fields):
    out.mkdir(parents=True, exist_ok=True)
    build_bundle(linked(table, edit), spec(**fields), "0" * 64, out)
    return out


def model():
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        toy (int64[batch, length] ids, float[batch, length] x) => (float[batch, length, 4] y, float[found] positive)
        <int64[1] last = {2}, int64[1] flat = {-1}, float zero = {0}> {
            rows = Gather(table, ids)
            column = Unsqueeze(x, last)
            y = Mul(rows, column)
            above = Greater(x, zero)
            wanted = Reshape(above, flat)
            positive = Compress(x, wanted)
        }""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    return proto


def verify(out, proto=None, *, samples=None, facts=FACTS, **fields):
    path = out.with_suffix(".onnx")
    onnx.save(proto or model(), path)
    inputs = read_samples(samples, SIGNATURE) if samples else trial_sizes(SIGNATURE, ())
    return verify_bundle(out, path, SIGNATURE, spec(**fields), inputs, facts)


def feeds(batch=2, length=5, seed=0):
    random = np.random.default_rng(seed)
    shape = batch, length
    return {"ids": random.integers(len(TABLE), size=shape), "x": random.standard_normal(shape, np.float32)}


def assert_right(library, given, table=TABLE):
    y, positive = library.run(None, given)
    np.testing.assert_array_equal(y, table[given["ids"]] * given["x"][..., None], strict=True)
    np.testing.assert_array_equal(positive, given["x"][given["x"] > 0], strict=True)
