"""The check of a library's stored tensors against the oracle."""

from unittest.mock import patch

import numpy as np
import pytest

from compiler.verify import kernels
from compiler.verify.kernels import KERNEL_LIMITS, KernelCheck
from compiler.verify.model_analysis import ModelFacts
from compiler.verify.oracle.nodewise import Nodewise
from tests.support.graphs import normal, parse
from tests.support.running import saved

BRANCHES = """(bool c, float[8] x) => (float[8] a, float[8] b, float[8] d) {
    a, b, d = If(c) <
        then_branch = yes () => (float[8] p, float[8] q, float[8] r) { p = Neg(x)  q = Abs(x)  r = Add(x, x) },
        else_branch = no () => (float[8] s, float[8] t, float[8] u) { s = Abs(x)  t = Neg(x)  u = Mul(x, x) }>
}"""


@pytest.mark.parametrize(("room", "runs"), [(1 << 20, 1), (32, 2), (0, 3)])
def test_the_outputs_of_one_node_share_its_runs_as_far_as_there_is_room(monkeypatch, room, runs):
    monkeypatch.setattr(kernels, "_MOST_KEPT_BYTES", room)
    x = normal(8)
    with saved(parse(BRANCHES)) as path:
        oracle = Nodewise(path, ModelFacts())

        def check(*values):
            return KernelCheck(oracle, KERNEL_LIMITS)({"c": np.array(True), "x": x}, [*"abd"], iter(values), {})

        with patch.object(oracle, "compute", wraps=oracle.compute) as compute:
            assert check(-x, abs(x), x + x).judged == {"a": 8, "b": 8, "d": 8}
        assert compute.call_count == runs
        assert check(-x, abs(x), abs(x)).divergence.tensor == "d"
