from itertools import product

import numpy as np
import pytest

from tests.support.expecting import Cases, assert_faults, ints
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at

BOXES = np.float32([[0.5, 1, 4.2, 5], [-3, -2, 2, 12], [2, 2, 2.1, 2], [20, 20, 30, 24], [-20, -9, 25, 14]])
IMAGES = ints(1, 0, 1, 1, 0)


@pytest.mark.parametrize(
    ("opset", "mappings"),
    [(10, [{}]), (16, [{}, {"coordinate_transformation_mode": "output_half_pixel"}])],
)
def test_regions_inside_across_and_beyond_the_image(opset, mappings):
    graph = Graph(opset)
    x = graph.input(normal(2, 2, 6, 7) - 1, [2, 2, "H", "W"])
    boxes, images = graph.input(BOXES, ["R", 4]), graph.input(IMAGES, ["R"])
    for mapping, mode, (ratio, scale) in product(mappings, ["avg", "max"], [(0, 0.5), (2, 1.0)]):
        bins = {"output_height": 2, "output_width": 1, "sampling_ratio": ratio, "spatial_scale": scale}
        graph.node("RoiAlign", x, boxes, images, mode=mode, **bins, **mapping)
    numbered = graph.input(np.column_stack([IMAGES, BOXES]).astype(np.float32), ["R", 5])
    graph.node("MaxRoiPool", x, numbered, pooled_shape=[2, 3], spatial_scale=0.5)
    assert_right_at(graph, {"R": [0, 1, 5], "H": [2, 1, 6], "W": [2, 3, 7]})


def test_huge_regions_cost_no_more_than_the_image_and_nan_wins():
    cases, x = Cases(), np.float32([[[[1, 2], [3, 4]], [[1, np.nan], [3, 4]]]])
    huge = np.float32([[0, -1e30, -1e30, 1e30, 1e30]])
    cases.expect(np.float32([[[[4]], [[np.nan]]]]), "MaxRoiPool", [x], [huge], pooled_shape=[1, 1])
    share = np.full((1, 1, 1, 1), 9 / 2.0**60, np.float32)  # Three samples each way lie within a pixel of the image.
    cases.expect(
        share, "RoiAlign", [np.ones((1, 1, 2, 2), np.float32)], [np.float32([[0, 0, 2**30, 2**30]])], [ints(0)]
    )
    cases.check()


def test_the_number_of_the_image_is_checked():
    graph = Graph()
    x, images, numbered = (
        graph.input(normal(2, 1, 3, 3)),
        graph.input(ints(1)),
        graph.input(np.float32([[1, 0, 0, 1, 1]])),
    )
    graph.node("RoiAlign", x, BOXES[:1], images)
    graph.node("MaxRoiPool", x, numbered, pooled_shape=[1, 1])
    wild = [
        {images: ints(2)},
        {images: ints(-3)},
        *({numbered: np.float32([[n, 0, 0, 1, 1]])} for n in (2, np.nan, 1e30)),
    ]
    assert_faults(graph, *(("out of bounds", feeds) for feeds in wild))
