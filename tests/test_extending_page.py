"""The examples in docs/extending.md work as they are written."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from compiler.backends import BACKENDS
from compiler.ops import OPERATORS
from compiler.schedule.intrinsics.registry import REGISTRY
from tests.support.graphs import normal, parse
from tests.support.running import assert_right

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()


@pytest.fixture
def extended():
    with patch.dict(OPERATORS), patch.dict(REGISTRY), patch.dict(BACKENDS):
        for example in re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S):
            exec(example, {})
        yield


def test_the_operator_the_intrinsic_and_the_backend(extended):
    text = """(float[n,3] a, double[7,5] b) => (float[] windows, float[] sine, double[] other) {
        windows = com.microsoft.UnfoldTensor<size=2>(a)
        sine = Sin(windows)
        product = MatMul(b, w)
        other = Sin(product) }"""
    model = parse(text, w=normal(5, 8, dtype=np.float64))
    feeds = {"a": normal(2, 3), "b": normal(7, 5, dtype=np.float64)}
    placement = assert_right(model, feeds, dims={"n": {"min": 1, "max": 4}}, backends=["libm"])
    assert [node.backend for node in placement.nodes] == ["native", "libm", "native", "native"]
    assert [refusal.reason for refusal in placement.nodes[3].declined] == ["it is float64; libm takes float32"]
    assert any(name.startswith("cpu.f64") for kernel in placement.kernels for name in kernel.intrinsics)
