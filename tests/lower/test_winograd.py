import json

import numpy as np
import pytest

from compiler.errors import GateFailed, VerificationFailed
from compiler.lower.algorithms import winograd
from tests.support.graphs import Graph, normal
from tests.support.kernels import runnable
from tests.support.ranges import cases_at
from tests.support.running import assert_right, bundle, compiled, loaded, oracle, placement_in


def filters(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


@pytest.fixture
def transformed(recording):
    """For the placement of the latest compile, it gives the nodes that are computed by Winograd's convolution."""
    return lambda placement: [
        node.op for node in placement.nodes if any(launch.kernel.algorithm for launch in recording.launches[node.name])
    ]


def layer():
    graph = Graph()
    graph.node("Conv", graph.input(normal(1, 64, 28, 28)), filters(64, 64, 3, 3), pads=[1, 1, 1, 1])
    return graph


@pytest.mark.parametrize("preset", ["x86-64-v2", "x86-64-v4"])
@pytest.mark.parametrize("tile", [2, 4])
def test_any_size_padding_and_epilogue(tile, preset, monkeypatch, transformed):
    monkeypatch.setattr(winograd.Convolution, "best_tile", lambda *_: tile)
    graph = Graph()
    x = graph.input(normal(2, 17, 9, 11), ["batch", 17, "height", "width"])
    same = graph.node("Conv", x, filters(17, 17, 3, 3), normal(17), pads=[1, 1, 1, 1], keep=False)
    graph.node("Relu", graph.node("Add", same, x, keep=False))
    graph.node("Conv", graph.input(normal(1, 16, 7, 10)), filters(21, 16, 3, 3), pads=[0, 2, 1, 0])
    graph.node("Conv", graph.input(normal(3, 20, 13)), filters(16, 20, 3))
    cases, dims = cases_at(graph, {"batch": [1, 2, 1, 1], "height": [1, 9, 4, 6], "width": [5, 11, 1, 8]})
    placement = assert_right(graph.model(), *cases, dims=dims, target=runnable(preset).describe())
    assert transformed(placement) == ["Conv", "Add", "Conv", "Conv"]


def test_it_is_used_only_where_it_applies_and_pays(transformed):
    graph = layer()
    x = graph.input(normal(1, 64, 28, 28))
    graph.node("Conv", x, filters(64, 64, 3, 3), strides=[2, 2])
    graph.node("Conv", x, filters(64, 64, 3, 3), dilations=[2, 2])
    graph.node("Conv", x, graph.input(filters(64, 64, 3, 3)))
    graph.node("Conv", graph.input(normal(1, 256, 3, 3)), filters(256, 256, 3, 3))
    placement = assert_right(graph.model(), graph.feeds)
    assert transformed(placement) == ["Conv"]
    assert len(placement.nodes[0].kernels) > len(placement.nodes[1].kernels)


def spoil_matrices(monkeypatch):
    a, g, b = winograd._matrices(4)
    monkeypatch.setattr(winograd.Convolution, "best_tile", lambda *_: 4)
    monkeypatch.setattr(winograd, "_matrices", lambda _: (a[::-1], g, b))


def test_a_tolerance_that_is_tighter_than_the_default_rules_it_out(monkeypatch, transformed):
    spoil_matrices(monkeypatch)
    with bundle(layer().model(), verify={"atol": 1e-5}) as out:
        assert json.loads((out / "verification.json").read_bytes())["status"] == "passed"
        assert transformed(placement_in(out)) == []


def test_a_memory_gate_that_only_the_plain_convolution_meets(transformed):
    with bundle(layer().model()) as out:
        assert transformed(placement_in(out)) == ["Conv"]
        taken = json.loads((out / "manifest.json").read_bytes())["memory"]["total_bytes"]
    with bundle(layer().model(), require={"max_memory_bytes": taken - 1}) as out:
        assert transformed(placement_in(out)) == []
        assert "require.max_memory_bytes" in placement_in(out).nodes[0].reason
    with pytest.raises(GateFailed, match="max_memory_bytes"), bundle(layer().model(), require={"max_memory_bytes": 9}):
        pass


@pytest.fixture
def tiles_of_four(monkeypatch):
    monkeypatch.setattr(winograd.Convolution, "best_tile", lambda *_: 4)


@pytest.mark.usefixtures("tiles_of_four")
def test_a_ranged_result_of_one_tile_or_none(transformed):
    graph = Graph()
    graph.node("Conv", graph.input(normal(1, 16, 5, 6), [1, 16, "height", 6]), filters(16, 16, 3, 3))
    cases, dims = cases_at(graph, {"height": [2, 3, 5]})
    assert transformed(assert_right(graph.model(), *cases[1:], dims=dims)) == ["Conv"]
    with compiled(graph.model(), dims=dims) as library:
        assert library.run(None, cases[0])[0].shape == (1, 16, 0, 4)


@pytest.mark.usefixtures("tiles_of_four")
def test_an_epilogue_that_repeats_after_a_ranged_length(transformed):
    graph = Graph()
    x = graph.input(normal(1, 16, 9), [1, 16, "length"])
    y = graph.node("Conv", graph.node("Concat", x, x, axis=2, keep=False), filters(16, 16, 3), pads=[1, 1], keep=False)
    halves = graph.node("Reshape", graph.node("Transpose", y, perm=[0, 2, 1], keep=False), [2, -1, 16], keep=False)
    graph.node("Add", halves, graph.input(normal(9, 16), ["length", 16]))
    cases, dims = cases_at(graph, {"length": [1, 6, 9]})
    assert "Add" in transformed(assert_right(graph.model(), *cases, dims=dims))


@pytest.mark.usefixtures("tiles_of_four")
def test_a_transform_is_no_product_of_a_chain(transformed):
    graph = Graph()
    y = graph.node("Conv", graph.input(normal(2, 16, 4)), filters(16, 16, 3), pads=[1, 1], keep=False)
    graph.node("MatMul", graph.node("Transpose", y, perm=[0, 2, 1], keep=False), graph.input(normal(2, 16, 20)))
    assert transformed(assert_right(graph.model(), graph.feeds)) == ["Conv"]


@pytest.mark.usefixtures("tiles_of_four")
def test_what_a_slice_cuts_off_does_not_reach_the_last_tile(transformed):
    graph, x = Graph(), normal(1, 16, 12)
    x[..., 7:] = np.nan
    graph.node("Conv", graph.node("Slice", graph.input(x), [0], [7], [2], keep=False), filters(16, 16, 3))
    assert "Conv" in transformed(assert_right(graph.model(), graph.feeds))


@pytest.mark.parametrize("preset", ["x86-64-v2", "x86-64-v4"])
@pytest.mark.parametrize("tile", [2, 4])
def test_an_outlier_reaches_only_the_windows_that_hold_it(tile, preset, monkeypatch, transformed):
    monkeypatch.setattr(winograd.Convolution, "best_tile", lambda *_: tile)
    graph, x, w = Graph(), normal(1, 20, 14, 15), filters(24, 20, 3, 3)
    w[0] *= 5000  # A loud filter that does not see the outlier must not hide what it does to the others.
    w[0, 3] = 0
    graph.node("Relu", graph.node("Conv", graph.input(x), w, normal(24), pads=[1] * 4, keep=False))
    with bundle(graph.model(), target=runnable(preset).describe()) as out, loaded(out) as library:
        assert "Conv" in transformed(placement_in(out))
        for outlier in (np.nan, np.inf, 1e9, -999_999, -9999, np.finfo(np.float32).min / 16):
            for row, column in [(0, 0), (5, 6), (7, 8), (13, 14)]:
                feeds = {"x0": x.copy()}
                feeds["x0"][0, 3, row, column] = outlier
                (want,) = oracle(graph.model(), feeds).values()
                np.testing.assert_allclose(library.run(None, feeds)[0][:, 1:], want[:, 1:], rtol=1e-3, atol=1e-4)


def test_a_wrong_transform_fails_default_verification(monkeypatch):
    spoil_matrices(monkeypatch)
    with pytest.raises(VerificationFailed, match="diverges is Conv"), bundle(layer().model(), verify={}):
        pass
