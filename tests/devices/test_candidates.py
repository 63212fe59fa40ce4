from compiler.schedule.gpu.contraction.config import BlockTiling
from compiler.schedule.gpu.reductions import GroupReduction
from tests.lower.test_candidates import SIZES, random_kernels
from tests.lower.test_reducers import assert_reducers_are_right
from tests.support.configs import chosen_at_random
from tests.support.ranges import assert_right_at


def test_any_config_is_right(device):
    seed = len(device["devices"]["gpu"])
    with chosen_at_random(seed) as picked:
        assert_right_at(random_kernels(seed, count=1), SIZES, **device)
    assert {BlockTiling, GroupReduction} <= set(map(type, picked))


def test_reductions_with_several_accumulators(opencl, monkeypatch):
    assert_reducers_are_right(monkeypatch, **opencl)
