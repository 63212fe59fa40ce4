"""Pools and depthwise convolutions, after a product has put the channels innermost."""

import pytest

from compiler.schedule.cpu.window import Windows
from tests.support.graphs import Graph, normal
from tests.support.kernels import runnable
from tests.support.ranges import cases_at
from tests.support.running import assert_right


@pytest.mark.parametrize(("channels", "preset"), [(20, "x86-64-v2"), (32, "x86-64-v3"), (20, "x86-64-v4")])
def test_windows_are_summed_together_and_test_for_the_border_themselves(channels, preset, recording):
    graph = Graph()
    x = graph.input(normal(1, 5, 11, 13), [1, 5, "height", "width"])
    laid = graph.node("Conv", x, normal(channels, 5, 1, 1), keep=False)
    for size, stride in (3, 1), (3, 2), (5, 2), (7, 1):
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        graph.node("Conv", laid, normal(channels, 1, size, size), normal(channels), group=channels, **window)
    pooled = graph.node("MaxPool", laid, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], keep=False)
    graph.node("Conv", pooled, normal(8, channels, 1, 1))
    cases, dims = cases_at(graph, {"height": [1, 11, 2, 6], "width": [13, 3, 1, 8]})
    placement = assert_right(graph.model(), *cases, dims=dims, target=runnable(preset).describe())
    for node in placement.nodes[1:-1]:
        first = recording.configs[node.name][0]
        assert isinstance(first, Windows), "nothing is padded before it"
        assert first.count >= 4
