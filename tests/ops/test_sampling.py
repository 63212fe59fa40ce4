from itertools import product

import numpy as np

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right

PADDINGS = ["zeros", "border", "reflection"]


def test_every_mode_of_grid_sample():
    graph = Graph()
    x, grid = graph.input(normal(2, 3, 4, 5)), graph.input(1.5 * normal(2, 6, 7, 2))
    for mode, padding, corners in product(["nearest", "linear", "cubic"], PADDINGS, [0, 1]):
        graph.node("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=corners)
    volume, points = graph.input(normal(1, 2, 3, 1, 5)), graph.input(normal(1, 2, 3, 4, 3))
    for mode, padding in zip(["linear", "nearest", "linear"], PADDINGS):
        graph.node("GridSample", volume, points, mode=mode, padding_mode=padding, align_corners=1)
    assert_right(graph.model(), graph.feeds)


def test_wild_coordinates_read_nothing_outside_the_image():
    cases, x = Cases(16), np.float32([[[[1, 2], [3, 4]]]])
    far = np.float32([[[[1e30, 1e30], [-1e30, -1e30], [3e9, -3e9]]]])
    for mode in ("nearest", "bilinear"):
        cases.expect(np.float32([[[[0, 0, 0]]]]), "GridSample", [x], [far], mode=mode)
    cases.expect(np.float32([[[[4, 1, 2]]]]), "GridSample", [x], [far], mode="nearest", padding_mode="border")
    cases.expect(np.float32([[[[4, 1, 2]]]]), "GridSample", [x], [far], mode="bilinear", padding_mode="border")
    cases.expect(np.float32([[[[4, 1, 2]]]]), "GridSample", [x], [far], mode="bicubic", padding_mode="border")
    undefined = np.float32([[[[np.nan, 0], [np.inf, -np.inf]]]])
    cases.expect(np.float32([[[[0, 0]]]]), "GridSample", [x], [undefined], mode="nearest")
    cases.expect(np.float32([[[[np.nan]]]]), "GridSample", [x], [undefined[:, :, :1]], padding_mode="reflection")
    cases.check()


def test_ranged_grids():
    graph = Graph()
    x, theta = graph.input(normal(2, 3, 6, 6), ["N", 3, "H", "W"]), graph.input(normal(2, 2, 3), ["N", 2, 3])
    for corners, padding in enumerate(["zeros", "reflection"]):
        grid = graph.node("AffineGrid", theta, graph.node("Shape", x, keep=False), align_corners=corners)
        graph.node("GridSample", x, grid, align_corners=corners, padding_mode=padding)
    graph.node("AffineGrid", graph.input(normal(2, 3, 4)), ints(2, 1, 2, 3, 4))
    assert_right_at(graph, {"N": [1, 2, 3], "H": [1, 4, 9], "W": [2, 7, 5]})


def test_deformable_convolutions():
    graph = Graph()
    x = graph.input(normal(2, 4, 6, 7), ["N", 4, "H", 7])

    def field(channels, width):
        return graph.input(2 * normal(2, channels, 6, width), ["N", channels, "H", width])

    graph.node("DeformConv", x, normal(5, 4, 3, 3), field(18, 7), pads=[1, 1, 1, 1])
    window = {"pads": [2, 0, 0, 0], "dilations": [2, 1], "strides": [1, 2]}
    graph.node(
        "DeformConv", x, normal(6, 2, 2, 3), field(24, 3), normal(6), field(12, 3), group=2, offset_group=2, **window
    )
    assert_right_at(graph, {"N": [1, 2], "H": [2, 6]})


def test_refusals():
    x = [normal(1, 2, 4, 4)]
    assert_refused(InvalidModel, r"grid must have shape \[1, 3, 3, 2\]", "GridSample", x, [normal(1, 3, 3, 3)])
    assert_refused(InvalidModel, "mode is 'bilinear'", "GridSample", x, [normal(1, 3, 3, 2)], mode="bilinear")
    assert_refused(InvalidModel, "without elements", "GridSample", [normal(1, 2, 0, 4)], [normal(1, 3, 3, 2)])
    assert_refused(InvalidModel, r"offsets must have shape \[1, 8, 3, 3\]", "DeformConv", x, normal(1, 2, 2, 2), x)
