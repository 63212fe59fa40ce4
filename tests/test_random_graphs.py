"""Random graphs against onnxruntime. `SEEDS=100..200 pytest tests/test_random_graphs.py` tries others."""

import os

import numpy as np
import pytest

from tests.support.kernels import runnable
from tests.support.random_graphs import N, RandomGraphs
from tests.support.running import compiled, oracle

SEEDS = range(*map(int, os.environ.get("SEEDS", "0..9").split("..")))
PRESETS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed):
    graphs = RandomGraphs(seed)
    model = graphs.model(graphs=12, length=9)
    with compiled(model, dims={N: {"min": 1, "max": 19}}, target=runnable(PRESETS[seed % 3]).describe()) as library:
        for feeds in map(graphs.feeds, (1, 6, 19)):
            for (name, want), got in zip(oracle(model, feeds).items(), library.run(None, feeds), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, err_msg=name, strict=True)
