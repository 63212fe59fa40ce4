"""Random graphs on a device. `SEEDS=100..200 pytest tests/devices/test_random_graphs.py` tries others."""

import os

import pytest

from tests.support.on_devices import limited
from tests.support.random_graphs import assert_random_graphs_right

SEEDS = range(*map(int, os.environ.get("SEEDS", "0..2").split("..")))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(device, seed):
    placement = assert_random_graphs_right(seed, graphs=6, **limited(device) if seed % 2 else device)
    assert {node.device for node in placement.nodes if node.kernels} == {"gpu"}


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_graphs_with_open_sizes(device, seed):
    placement = assert_random_graphs_right(seed + 1000, graphs=6, is_open=True, **device)
    assert {node.device for node in placement.nodes if node.kernels} == {"gpu"}


@pytest.mark.parametrize("seed", SEEDS[1::2])
def test_random_graphs_with_triton(triton, seed):
    placement = assert_random_graphs_right(seed + 2000, graphs=4, is_open=seed % 4 == 3, **triton)
    assert "triton" in {kernel.backend for kernel in placement.kernels}
