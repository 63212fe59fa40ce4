"""Shapes on which a kernel once did far more work than its arithmetic needs."""

import re

import pytest

from compiler.ir.sizes import typical
from tests.support.graphs import Graph, normal, parse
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
