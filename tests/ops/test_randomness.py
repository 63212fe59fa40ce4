"""Distributions are held to about five standard errors, and the draws are the same in every run of the tests."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.graphs import Graph
from tests.support.running import imported, interpret

COUNT = 40_000
CHANCES = np.float32([0, 0.1, 0.6, 0.3, 0])


@pytest.fixture(scope="module")
def drawn():
    """The results by name."""
    graph = Graph()
    ones, training = graph.input(np.ones(COUNT, np.float32), ["N"]), graph.input(np.array(True))
    with np.errstate(divide="ignore"):
        logits = np.log(np.stack([CHANCES, CHANCES[::-1]])) + 500
    names = {
        "uniform": graph.node("RandomUniform", shape=[COUNT], low=-1.0, high=3.0),
        "unseeded": graph.node("RandomUniform", shape=[COUNT], low=-1.0, high=3.0),
        "seeded": graph.node("RandomUniformLike", ones, seed=1.0),
        "same seed": graph.node("RandomUniform", shape=[COUNT], seed=1.0),
        "other seed": graph.node("RandomUniformLike", ones, seed=1.5),
        "normal": graph.node("RandomNormal", shape=[200, 200], mean=2.0, scale=3.0, dtype=TensorProto.DOUBLE),
        "half normal": graph.node("RandomNormalLike", ones, dtype=TensorProto.FLOAT16),
        "coins": graph.node("Bernoulli", np.tile(np.float16([0, 0.25, 1]), (COUNT, 1)), dtype=TensorProto.BOOL),
        "classes": graph.node("Multinomial", logits, sample_size=COUNT),
    }
    names["dropped"], names["mask"] = graph.node("Dropout", ones, np.float32(0.2), training, outputs=2)
    module = imported(graph.model(), dims={"N": {"min": 1, "max": COUNT}})
    results = interpret(module, graph.feeds)
    return {label: results[name] for label, name in names.items()}


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


def test_uniform_numbers_fill_their_range_evenly(drawn):
    counts, _ = np.histogram(drawn["uniform"], 10, (-1, 3))
    assert (drawn["uniform"].dtype, counts.sum()) == (np.float32, COUNT)
    assert counts / COUNT == pytest.approx(0.1, abs=0.008)


def test_normal_numbers_have_their_mean_deviation_and_tails(drawn):
    assert (drawn["normal"].dtype, drawn["half normal"].dtype) == (np.float64, np.float16)
    for standard in ((drawn["normal"] - 2) / 3, drawn["half normal"].astype(np.float64)):
        assert (standard.mean(), standard.std()) == pytest.approx((0, 1), abs=0.025)
        assert (abs(standard) > 1.96).mean() == pytest.approx(0.05, abs=0.006)


def test_only_an_equal_seed_makes_two_streams_alike(drawn):
    assert np.array_equal(drawn["seeded"], drawn["same seed"])
    assert correlation(drawn["seeded"], drawn["other seed"]) < 0.025
    assert correlation(drawn["uniform"], drawn["unseeded"]) < 0.025
    assert correlation(drawn["uniform"][1:], drawn["uniform"][:-1]) < 0.025


def test_outcomes_follow_their_chances(drawn):
    never, sometimes, always = drawn["coins"].mean(0)
    assert (drawn["coins"].dtype, never, sometimes, always) == (bool, 0, pytest.approx(0.25, abs=0.012), 1)
    assert drawn["classes"].dtype == np.int32
    assert set(drawn["classes"].ravel()) == {1, 2, 3}
    for samples, chances in zip(drawn["classes"], (CHANCES, CHANCES[::-1])):
        assert np.bincount(samples, minlength=5) / COUNT == pytest.approx(chances, abs=0.013)


def test_dropout_in_training_scales_what_it_keeps(drawn):
    assert drawn["mask"].mean() == pytest.approx(0.8, abs=0.01)
    np.testing.assert_allclose(drawn["dropped"], drawn["mask"] / 0.8, rtol=1e-6)


def test_dropout_outside_training_is_no_call_at_all():
    graph = Graph()
    kept = graph.node("Dropout", graph.input(CHANCES), np.float32(0.5), np.array(False), keep=False)
    graph.node("Relu", kept)
    assert [call.op for call in imported(graph.model()).main.calls] == ["Relu"]
