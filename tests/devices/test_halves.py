"""What `precision` stores in 16 bits on a device, and what it keeps in float32. Also the passes that save launches."""

import numpy as np
import onnx
import pytest

from compiler.bundle.load import load_model
from compiler.errors import InvalidSpec
from compiler.ir.dtypes import DType
from compiler.ir.expr import Check, Scope
from compiler.ir.loops import expressions
from compiler.ir.traverse import walk
from compiler.lower.storage.halves import OVERFLOW
from compiler.verify.compare import Limits
from tests.support import decoders
from tests.support.graphs import Graph, normal, parse
from tests.support.minilm import download_minilm
from tests.support.needs import need_triton
from tests.support.on_devices import checked
from tests.support.running import assert_same, bundle, oracle, spec_of
from tests.support.triton_kernels import lowered, projection

H100 = {"devices": {"gpu": "h100"}, "precision": "float16"}
KEEP = {"keep": False}


def is_checked(launch):
    return any(isinstance(x, Check) and x.message == OVERFLOW for x in walk(*expressions(launch.kernel.body)))


def stored(launched):
    """How each result is stored, by its name."""
    return {x.args[-1].name: f"{x.args[-1].dtype}{', checked' * is_checked(x)}" for x in launched}


def operands():
    """A graph of values that each feed a product, and how a device with Triton stores them."""
    graph = Graph()
    x, gain = graph.input(normal(24, 64)), np.ones(64, np.float32)
    normed = graph.node("LayerNormalization", x, gain, **KEEP)
    wanted = {
        normed: "float16",
        graph.node("Gelu", projection(graph, normed, 64, 64, seed=1), **KEEP): "float16",
        graph.node("Softmax", x, **KEEP): "float16",
        graph.node("Relu", x, **KEEP): "float16, checked",
        graph.node("LayerNormalization", graph.input(normal(24, 64)), gain * 1e5, **KEEP): "float32",
        graph.node("LayerNormalization", graph.input(normal(24, 64)), gain * 1e-6, **KEEP): "float32",
        graph.node("Mul", x, x, **KEEP): "float32",
        graph.node("Exp", x, **KEEP): "float32",
        graph.node("Relu", graph.node("MatMul", x, 1e3 * normal(64, 64), **KEEP), **KEEP): "float32",
    }
    for seed, name in enumerate(wanted):
        graph.node("MatMul", name, normal(64, 32, seed=seed))
    return graph, wanted


def test_float32_is_kept_where_a_value_could_overflow():
    need_triton()
    graph, wanted = operands()
    found = stored(lowered(graph.model(), **H100))
    assert {name: found[name] for name in wanted} == wanted
    assert {stored(lowered(graph.model(), **H100 | {"precision": "bfloat16"}))[name] for name in wanted} == {"bfloat16"}


def test_our_own_kernels_narrow_only_what_provably_fits(device):
    graph, wanted = operands()
    model, spec = graph.model(), {**device, "precision": "float16"}
    found = stored(lowered(model, **spec))
    assert [name for name in wanted if found[name] != "float32"] == [x for x in wanted if wanted[x] == "float16"]
    with bundle(model, **spec) as out, load_model(out) as library:
        feeds = graph.feeds | {"x0": 20 * normal(24, 64)}
        want = oracle(model, feeds)
        assert max(np.abs(y).max() for y in want.values()) > 1e20
        assert_same(dict(zip(want, library.run(None, feeds))), want, Limits(0, 2e-3))


def test_a_value_that_was_only_estimated_to_fit_is_checked(triton):
    model = parse("(float[20, 32] x) => (y) { r = Relu(x)  y = MatMul(r, w) }", w=np.eye(32, dtype=np.float32))
    x = np.full((20, 32), 65504, np.float32)
    with bundle(model, precision="float16", **triton) as out, load_model(out) as library:
        np.testing.assert_array_equal(library.run(None, {"x": x})[0], x)
        with pytest.raises(ValueError, match=f"Relu.*{OVERFLOW}"):
            library.run(None, {"x": 2 * x})
        assert not np.isfinite(library.run(None, {"x": x * np.inf})[0]).any()


def test_weights_are_narrow_unless_float16_cannot_hold_them():
    graph = Graph()
    x = graph.node("Softmax", graph.input(normal(24, 64)), **KEEP)
    for scale in 1, 1e5, 1e-6:
        graph.node("MatMul", x, normal(64, 32) * np.float32(scale))
    graph.node("Gather", normal(50, 64), graph.input(np.arange(5)))
    graph.node("Gather", normal(50), graph.input(np.arange(5)))
    launched = lowered(graph.model(), devices={"gpu": {"kind": "opencl"}}, precision="float16")
    weights = [x.dtype for launch in launched for x in launch.kernel.inputs if x.scope == Scope.WEIGHTS]
    assert weights == [DType.FLOAT16, DType.FLOAT32, DType.FLOAT32, DType.FLOAT16, DType.FLOAT32]


def test_float16_needs_a_device():
    with pytest.raises(InvalidSpec, match="precision: float16 is for devices"):
        spec_of(precision="float16")


def test_minilm_takes_few_launches_and_stores_no_scores():
    need_triton()
    launched = lowered(onnx.load(download_minilm()), dims={"batch_size": 1, "sequence_length": 128}, **H100)
    products = [x for x in launched if x.facts.intrinsics]
    assert len(launched) <= 55 and {x.facts.intrinsics for x in products} == {("triton.f16.dot",)}
    assert sum("online softmax" in x.facts.description for x in products) == 6 and len(products) == 30
    assert not any(map(is_checked, launched)), "its norms bound every operand"


def test_siblings_are_one_product_and_scales_are_no_launch(opencl):
    graph = Graph()
    x = graph.input(normal(9, 64), ["rows", 64])
    q = graph.node("Mul", projection(graph, x, 64, 48), np.float32(0.5), **KEEP)
    k = projection(graph, x, 64, 16, seed=1, bias=False)
    v = graph.node("Tanh", projection(graph, x, 64, 16, seed=2), **KEEP)
    quantised = [
        graph.node("com.microsoft.MatMulNBits", x, *decoders.quantised(n, 64, seed=n), K=64, N=n, block_size=32, **KEEP)
        for n in (24, 8)
    ]
    kept = graph.node("MatMul", x, normal(64, 16, seed=3))
    for name in q, k, v, *quantised:
        graph.node("Softmax", name)
    scale = graph.node("Mul", graph.input(normal(12, 40)), np.float32(0.35), **KEEP)
    scaled = graph.node("MatMul", scale, graph.input(normal(40, 20)))
    configs = checked(graph, opencl, {"rows": [9, 1]})
    assert configs[q][0] is configs[k][0] is configs[v][0] is not configs[kept][0]
    assert configs[quantised[0]][0] is configs[quantised[1]][0]
    assert len(configs[scale]) == 1 and configs[scale][0] is configs[scaled][0]


def test_siblings_with_long_epilogues_stay_within_a_kernels_parameters():
    graph = Graph()
    x = graph.input(normal(16, 16))
    for seed in range(4):
        y = projection(graph, x, 16, 16, seed=seed, bias=False)
        for n in range(33):
            y = graph.node(("Max", "Add")[n % 2], y, normal(16, seed=100 * seed + n), **KEEP)
        graph.node("Softmax", y)
    assert max(len(launch.args) for launch in lowered(graph.model(), devices={"gpu": {"kind": "opencl"}})) <= 64
