"""Whole models, on each vector width, with and without intrinsics."""

import numpy as np
import pytest

from compiler.ir.loops import If
from tests.support.graphs import Graph, normal
from tests.support.kernels import runnable
from tests.support.lowering import stages
from tests.support.networks import NETWORKS, classifier
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right, bundle, placement_in

each_width = pytest.mark.parametrize("preset", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])


def test_ranged_rows_are_compiled_once_and_tensorized(recording):
    model, spec, cases = classifier()
    assert [len(feeds["x"]) for feeds in cases] == [1, 7, 100]
    placement = assert_right(model, *cases, **spec)
    product, softmax = placement.kernels
    assert [node.kernels for node in placement.nodes] == [[product.name], [product.name], [softmax.name]]
    assert product.intrinsics
    tile = recording.kernels[product.name].facts.config.tile
    assert all(tile.intrinsics[1:]), "a tile of every height has an intrinsic, so the last rows are tensorized too"
    assert not any(recording.declined.values())


def test_the_reports_sentence_is_printed_from_the_config(no_intrinsics, recording):
    graph = Graph()
    node = graph.node("MatMul", graph.input(normal(9, 40)), graph.input(normal(40, 24)))
    (stage,) = stages(graph.model())
    with bundle(graph.model()) as out:
        (kernel,) = placement_in(out).kernels
    (config,), (reason,) = recording.configs[node], recording.declined[node]
    assert kernel.schedule == f"{config.describe(stage)} Not tensorized: {reason}."


@each_width
@pytest.mark.parametrize("network", NETWORKS)
def test_networks_are_right_and_their_products_tensorized(network, preset):
    model, spec, cases = network()
    target = runnable(preset)
    placement = assert_right(model, *cases, **spec, target=target.describe())
    used = {kernel.name: kernel.intrinsics for kernel in placement.kernels}
    products = [
        node for node in placement.nodes if node.op in ("MatMul", "Gemm", "Conv") and node.outputs != ["spread"]
    ]
    assert all(any(used[name] for name in node.kernels) for node in products)
    assert {name.split(".")[0] for names in used.values() for name in names} <= set(target.keys)


@pytest.mark.parametrize("network", NETWORKS)
def test_networks_are_right_with_the_registry_empty(network, no_intrinsics, recording):
    model, spec, cases = network()
    kernels = assert_right(model, *cases, **spec).kernels
    assert not any(kernel.intrinsics for kernel in kernels)
    assert any("no intrinsic for float32 is registered" in why for own in recording.declined.values() for why in own)


@each_width
def test_products_whose_panels_outgrow_the_cache(preset):
    graph = Graph()
    graph.node("MatMul", graph.input(normal(301, 640)), normal(640, 70))
    graph.node("MatMul", graph.input(normal(2, 33, 384)), graph.input(normal(2, 384, 67)))
    graph.node("Conv", graph.input(normal(1, 96, 9, 9)), normal(80, 96, 3, 3), pads=[1, 1, 1, 1])
    assert_right(graph.model(), graph.feeds, target={**runnable(preset).describe(), "l2_bytes": 32 << 10})


@each_width
def test_every_remainder_of_rows_columns_and_depth(preset):
    graph = Graph()
    a, b = graph.input(normal(7, 11), ["m", "k"]), graph.input(normal(11, 13), ["k", "n"])
    graph.node("Softmax", graph.node("MatMul", a, b))
    graph.node("ReduceMax", a, np.array([0]))
    lengths = list(range(1, 36))
    sizes = {"m": lengths, "n": [2 * n + n % 2 for n in lengths[::-1]], "k": [7 * n % 40 + 1 for n in lengths]}
    assert_right_at(graph, sizes, target=runnable(preset).describe())


def test_the_last_band_of_rows_ends_with_the_last_block(recording):
    """Every block is whole here, so no tile looks at the number of rows that are left."""
    graph = Graph()
    name = graph.node("MatMul", graph.input(normal(7, 44, 128), ["batch", 44, 128]), normal(128, 1536))
    assert_right(graph.model(), graph.feeds, target=runnable("x86-64-v3").describe())
    launch = recording.launches[name][0]
    assert (launch.facts.config.blocks.rows, launch.facts.config.blocks.band) == (44, 5)
    assert isinstance(launch.kernel.task_loop.body[-1], If)
