"""Shapes on which a kernel once did far more work than its arithmetic needs."""

import re

import numpy as np
import pytest

from compiler.ir.loops import expressions
from compiler.ir.printer import show
from compiler.ir.sizes import typical
from compiler.ir.traverse import walk
from compiler.ir.vector import PerLane
from compiler.schedule.cpu.contraction.tiling import Tiling
from tests.support.graphs import Graph, normal, parse
from tests.support.kernels import runnable
from tests.support.lowering import stages
from tests.support.running import assert_right, bundle


def test_a_tile_of_a_convolution_with_open_sizes_divides_nothing():
    text = "(float[batch, 3, height, width] x) => (float[batch, 16, H, W] y) { y = Conv<strides=[2, 2]>(x, w) }"
    model = parse(text, w=normal(16, 3, 3, 3))
    assert_right(model, *({"x": normal(*shape)} for shape in [(1, 3, 3, 3), (3, 3, 5, 8), (2, 3, 40, 23)]))
    with bundle(model) as out:
        source = "".join(path.read_text() for path in (out / "src").glob("kernels*.c"))
    tiles = re.findall(r"static void \w+_tile_.*?\n}\n", source, re.S)
    assert tiles
    assert not any(re.search(r"floor_(quotient|modulo)", tile) for tile in tiles)


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
@pytest.mark.parametrize("side", [7, "side"])
def test_a_window_larger_than_the_image_visits_only_the_image(op, side):
    graph = Graph()
    x = graph.input(normal(1, 8, 7, 7), [1, 8, side, side])
    graph.node(op, x, kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1)
    spec = {"dims": {"side": {"min": 1, "typical": 7}}} if side == "side" else {}
    (stage,) = stages(graph.model(), **spec)
    assert [typical(axis.extent) for axis in stage.compute.summed] in ([7, 7], [49])
    pooled = getattr(graph.feeds[x], "mean" if op == "AveragePool" else "max")(axis=(2, 3), keepdims=True)
    assert_right(graph.model(), graph.feeds, want=[pooled], **spec)


def test_wide_groups_take_winograds_convolution():
    graph = Graph()
    x = normal(2, 192, 28, 27)
    x[0, 70, 5, 5] = float("nan")  # It must reach only its own group, and only the windows that hold it.
    graph.node("Conv", graph.input(x), normal(96 * 3, 64, 3, 3) / 24, normal(96 * 3), group=3, pads=[1] * 4)
    assert any("Winograd" in kernel.schedule for kernel in assert_right(graph.model(), graph.feeds).kernels)


@pytest.mark.parametrize("preset", ["x86-64-v3", "x86-64-v4"])
def test_few_columns_share_a_vector_with_neighbouring_terms(preset, recording):
    graph = Graph()
    image = graph.node(
        "Conv", graph.input(normal(2, 4, 9, 11), ["batch", 4, 9, "width"]), normal(32, 4, 1, 1), keep=False
    )
    narrow = [
        graph.node("Conv", image, normal(3, 32, 9, 9) / 50, normal(3), pads=[4] * 4),
        graph.node("Conv", image, normal(32, 4, 3, 3), group=8, pads=[1] * 4),
        graph.node("MatMul", graph.input(normal(21, 4800)), normal(4800, 2) / 70),
    ]
    smaller = graph.feeds | {"x0": normal(1, 4, 9, 1)}
    assert_right(graph.model(), graph.feeds, smaller, target=runnable(preset).describe())
    tilings = [next(x for x in recording.configs[name] if isinstance(x, Tiling)) for name in narrow]
    assert [(x.tile.columns, x.tile.group > 1) for x in tilings] == [(4, True), (4, True), (2, True)]
    assert [x.blocks.batches_inside for x in tilings] == [False, True, False]


@pytest.mark.parametrize(("rows", "depth"), [(48, 64), (48, 9000), ("rows", 300)])
def test_a_narrower_tile_takes_the_last_columns(rows, depth, recording):
    graph = Graph()
    name = graph.node("MatMul", graph.input(normal(48, depth), [rows, depth]), normal(depth, 101) / 20)
    assert_right(graph.model(), graph.feeds, target=runnable("x86-64-v3").describe())
    (tiling,) = recording.configs[name]
    assert tiling.tile.for_last_panel.columns == 8


@pytest.mark.parametrize("dilations", [[1, 1], [2, 1]])
def test_a_wide_max_pool_goes_along_one_axis_at_a_time(dilations):
    graph = Graph()
    x = graph.input(normal(1, 16, 20, 17), [1, 16, "height", 17])
    graph.node("MaxPool", x, kernel_shape=[9, 13], pads=[4, 6, 3, 5], dilations=dilations)
    assert [stage.compute.reduction.shape for stage in stages(graph.model())] == [(13,), (9,)]
    assert_right(graph.model(), graph.feeds, {x: normal(1, 16, 10, 17)})


@pytest.mark.parametrize("width", [3, 7, 30, "width"])
def test_a_long_depthwise_window_is_right_at_the_sides_and_between(width):
    graph = Graph()
    x = graph.input(normal(1, 4, 9, 30 if width == "width" else width), [1, 4, 9, width])
    image = graph.node("Conv", x, normal(32, 4, 1, 1), keep=False)
    for stride in (1, 2):
        graph.node("Conv", image, normal(32, 1, 7, 7), group=32, pads=[3] * 4, strides=[stride] * 2)
    assert_right(graph.model(), graph.feeds)


def test_a_concat_of_resized_images_moves_whole_vectors(recording):
    graph = Graph()
    image = graph.input(normal(1, 4, 3, 5), ["batch", 4, "height", "width"])
    parts = [graph.node("Conv", image, normal(24, 4, 1, 1, seed=n), keep=False) for n in range(3)]
    resized = [graph.node("Resize", part, None, np.float32([1, 1, 2, 2]), keep=False) for part in parts]
    joined = graph.node("Concat", *resized, axis=1, keep=False)
    graph.node("Conv", joined, normal(16, 72, 1, 1))
    assert_right(graph.model(), graph.feeds)
    kernels = [launch.kernel for launch in recording.launches[joined] if not isinstance(launch.facts.config, Tiling)]
    assert kernels
    assert not any(isinstance(node, PerLane) for kernel in kernels for node in walk(*expressions(kernel.body)))


@pytest.mark.parametrize("rows", [150, "rows"])
def test_tiles_that_a_mask_hides_are_skipped(rows, recording):
    graph = Graph()
    product = graph.node("MatMul", graph.input(normal(150, 24), [rows, 24]), graph.input(normal(24, 140)), keep=False)
    lower = graph.node("Trilu", product, np.int64(3), upper=0)
    q, k = (graph.input(normal(1, 150, 16 * heads, seed=1), [1, rows, 16 * heads]) for heads in (4, 2))
    lengths = np.int32([149]), np.int32(150)
    attention, *_ = graph.node(
        "com.microsoft.GroupQueryAttention", q, k, k, None, None, *lengths, outputs=3, num_heads=4, kv_num_heads=2
    )
    assert_right(graph.model(), graph.feeds)
    for name in (lower, attention.removesuffix("_0")):
        assert any("is_visible" in show(launch.kernel) for launch in recording.launches[name]), name
