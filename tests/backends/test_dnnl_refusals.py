"""What `dnnl` declines, and where it is not available."""

import re
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from compiler.errors import InvalidSpec
from tests.backends.onednn import DNNL_FIRST
from tests.support.expecting import ints
from tests.support.graphs import Graph, normal, parse
from tests.support.running import bundle, placement_in

DIMS = {"n": {"min": 1, "max": 4}, "m": {"min": 1, "max": 4}, "z": {"min": 0, "max": 4}}
IMAGE, STATISTICS = [1, 2, 6, 6], [normal(2)] * 4
POOL = {"kernel_shape": [3, 3], "strides": [2, 2]}

# The operator, its operands, its attributes, and the code and some words of the refusal. A list is an input's shape.
REFUSALS = [
    ("Erf", [[3]], {}, "op", "Erf"),
    ("Log", [[3]], {}, "accuracy", "1e-40"),
    ("Softplus", [[3]], {}, "accuracy", "negative"),
    ("LeakyRelu", [[3]], {"alpha": 0.0}, "accuracy", "minus infinity"),
    ("GlobalAveragePool", [[1, 2, 512, 512]], {}, "accuracy", "262144"),
    ("MatMul", [[2, 9000], [9000, 2]], {}, "accuracy", "9000 terms"),
    ("Softmax", [[2, 9000]], {}, "accuracy", "9000 terms"),
    ("Relu", [[1] * 13], {}, "rank", "rank 13"),
    ("Relu", [["n", 2**27]], {}, "size", "2147483648"),
    ("Clip", [[3], []], {}, "not_constant", "'x1'"),
    ("Max", [[3], [3], [3]], {}, "operands", "3 operands"),
    ("Add", [[3, 1], [1, 4]], {}, "broadcast", "[3, 4]"),
    ("Sub", [[], [4]], {}, "broadcast", "[] and [4]"),
    ("Add", [[4], ["n"]], {}, "broadcast", "only a run"),
    ("Mul", [[2, 3, 4, 5], [3, 1, 5]], {}, "broadcast", "reference"),
    ("MatMul", [["n", 2, 2], ["m", 2, 2]], {}, "broadcast", "only a run"),
    ("MatMul", [[2, "z"], ["z", 2]], {}, "empty", "is z"),
    ("Gemm", [[2, 3], [3, 4], [2, 1]], {}, "broadcast", "[2, 1]"),
    ("Conv", [[1, 1, 2, 2, 2, 2], [1, 1, 1, 1, 1, 1]], {}, "rank", "4 axes"),
    ("Conv", [IMAGE, [2, 2, 1, 1]], {"pads": [0, 1, 0, 0]}, "padding", "[0, 1, 0, 0]"),
    ("Conv", [[1, 2, "z"], [2, 2, 3]], {"pads": [2, 2]}, "empty", "is z"),
    ("ConvTranspose", [[1, 2, 3], [2, 2, 3]], {"output_shape": [7]}, "padding", "0 and -2"),
    ("MaxPool", [IMAGE], {**POOL, "outputs": 2}, "indices", "indices"),
    ("MaxPool", [IMAGE], {**POOL, "dilations": [1, 2]}, "dilation", "[1, 2]"),
    ("AveragePool", [IMAGE], {**POOL, "ceil_mode": 1, "count_include_pad": 1}, "ceil_mode", "count_include_pad"),
    ("GlobalMaxPool", [[1, 2, "z"]], {}, "empty", "is z"),
    ("ReduceMean", [IMAGE, ints(1)], {}, "attribute", "[1]"),
    ("LayerNormalization", [[2, 3], [2, 3]], {}, "broadcast", "[2, 3]"),
    ("BatchNormalization", [IMAGE, *STATISTICS], {"training_mode": 1, "outputs": 3}, "training", "training_mode"),
]


def refusal_in(model, **spec):
    with bundle(model, **DNNL_FIRST, plan_only=True, **spec) as out:
        (node,) = placement_in(out).nodes
    assert node.backend == "native"
    (refusal,) = node.declined
    return refusal


@pytest.mark.parametrize(("op", "operands", "attributes", "code", "words"), REFUSALS)
def test_a_refusal_has_its_code_and_the_offending_values(op, operands, attributes, code, words):
    graph = Graph()
    graph.node(op, *(graph.input(normal(), x) if isinstance(x, list) else x for x in operands), **attributes)
    dims = {name: DIMS[name] for x in operands if isinstance(x, list) for name in x if name in DIMS}
    refusal = refusal_in(graph.model(), dims=dims)
    assert (refusal.code, words in refusal.reason) == (code, True), refusal.reason


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32])
def test_only_float32_is_taken(dtype):
    graph = Graph()
    graph.node("Abs", graph.input(np.ones(3, dtype)))
    refusal = refusal_in(graph.model())
    assert (refusal.code, refusal.reason) == ("dtype", f"it works on {np.dtype(dtype)}; dnnl takes float32")


def test_the_manual_lists_every_code():
    table = (Path(__file__).parents[2] / "docs/dnnl.md").read_text().partition("| Cause |")[2]
    listed = re.findall(r"^\| `([a-z_]+)` \|", table, re.MULTILINE)
    assert set(listed) == {code for *_, code, _ in REFUSALS} | {"dtype"}


RELU = parse("(float[3] x) => (float[3] y) { y = Relu(x) }")


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    def files(package):
        raise metadata.PackageNotFoundError(package)

    monkeypatch.setattr(metadata, "files", files)
    with (
        pytest.raises(InvalidSpec, match=re.escape('pip install "onednn-devel')),
        bundle(RELU, **DNNL_FIRST),
    ):
        pass


def test_another_architecture_is_an_error():
    target = {"kind": "cpu", "arch": "aarch64"}
    with pytest.raises(InvalidSpec, match="the target is aarch64"), bundle(RELU, **DNNL_FIRST, target=target):
        pass
