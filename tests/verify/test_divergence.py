"""Faults are planted in the code generator, and verification must catch and locate them."""

import json

import numpy as np
import pytest

from compiler.errors import VerificationFailed
from compiler.ir.expr import Apply, apply
from compiler.ir.traverse import Rewriter
from compiler.lower.passes import fuse
from compiler.pipeline import compile_model
from compiler.schedule import kernels
from tests.support.graphs import normal, parse
from tests.support.running import saved, spec_of

TEXT = """(float[rows, 20] x) => (float[rows, 20] y, float[rows, 20] other) {
    other = Abs(x)
    first = MatMul(x, w)
    [bend] bent = Tanh(first)
    [shift] shifted = Add(bent, b)
    second = MatMul(shifted, w)
    y = Softmax(second)
}"""


def erf_for_tanh(node):
    return apply("erf", *node.args) if isinstance(node, Apply) and node.op == "tanh" else node


def add_pass(monkeypatch, plant):
    monkeypatch.setattr(kernels, "fuse", lambda *arguments: plant(fuse(*arguments)))


def failure(monkeypatch, out, is_struck, **spec):
    def plant(segment):
        return segment.of([s.rewritten(Rewriter(erf_for_tanh)) if is_struck(s) else s for s in segment.stages])

    add_pass(monkeypatch, plant)
    model = parse(TEXT, w=normal(20, 20) / 4, b=normal(20))
    with saved(model) as path, pytest.raises(VerificationFailed) as caught:
        compile_model(path, spec_of(dims={"rows": {"min": 1, "max": 9}}, **spec), out)
    assert json.loads((out / "verification.json").read_text())["node"] == caught.value.data["node"]
    return caught.value


def test_a_wrong_operator_is_found_inside_its_fused_kernel(monkeypatch, tmp_path):
    error = failure(monkeypatch, tmp_path, lambda stage: True)
    assert error.data["node"] == {"index": 2, "name": "bend", "op": "Tanh", "tensor": "bent"}
    assert "Output 'y' has" in error.detail
    assert "The first node that diverges is Tanh 'bend': 'bent' has" in error.detail


def test_a_fault_that_needs_the_fusion_is_found_at_the_kernel_s_last_node(monkeypatch, tmp_path):
    error = failure(monkeypatch, tmp_path, lambda stage: len(stage.origins) > 1)
    assert error.data["node"]["name"] == "shift"
    assert "It is right when it is not fused with the nodes before it." in error.detail


def greater_after(monkeypatch, out, error):
    """Tanh is 1 nearly everywhere, and is off by this much. The output says whether it is above 1 + error / 2."""

    def nudge(node):
        return node + error if isinstance(node, Apply) and node.op == "tanh" else node

    add_pass(monkeypatch, lambda segment: segment.of([stage.rewritten(Rewriter(nudge)) for stage in segment.stages]))
    text = "(float[9] x) => (bool[9] y) { far = Mul(x, many) flat = Tanh(far) y = Greater(flat, one) }"
    with saved(parse(text, many=np.float32(1e6), one=np.float32(1 + error / 2))) as path:
        compile_model(path, spec_of(), out)
    return json.loads((out / "verification.json").read_text())


def test_a_near_tie_may_fall_either_way(monkeypatch, tmp_path):
    assert greater_after(monkeypatch, tmp_path, 2.4e-7)["status"] == "passed"


def test_what_is_no_near_tie_may_not(monkeypatch, tmp_path):
    with pytest.raises(VerificationFailed, match=r"diverges is Tanh.*`--samples`"):
        greater_after(monkeypatch, tmp_path, 1e-3)
