"""Random graphs against onnxruntime. `SEEDS=100..200 pytest tests/test_random_graphs.py` tries others."""

import os

import pytest

from tests.support.kernels import runnable
from tests.support.random_graphs import assert_random_graphs_right

SEEDS = range(*map(int, os.environ.get("SEEDS", "0..9").split("..")))
PRESETS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed):
    assert_random_graphs_right(seed, graphs=12, target=runnable(PRESETS[seed % 3]).describe())


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_graphs_with_open_sizes(seed):
    assert_random_graphs_right(seed + 1000, graphs=12, is_open=True, target=runnable(PRESETS[seed % 3]).describe())
