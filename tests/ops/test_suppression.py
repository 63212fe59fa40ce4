import numpy as np

from compiler.errors import InvalidModel
from tests.support.expecting import assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right

OPEN_END = ints(2**63 - 1)


def detections(images, count):
    """Corners come in any order, some boxes have no area, and some scores are equal."""
    random = np.random.default_rng(count)
    boxes = random.integers(0, 12, (images, count, 4)).astype(np.float32)
    return {"x0": boxes, "x1": np.round(random.random((images, 3, count), np.float32), 1)}


def test_suppression_agrees_with_the_oracle_at_every_size():
    graph = Graph()
    feeds = detections(2, 17)
    boxes, scores = graph.input(feeds["x0"], ["B", "N", 4]), graph.input(feeds["x1"], ["B", 3, "N"])
    graph.node("NonMaxSuppression", boxes, scores, OPEN_END, np.float32([0.31]))
    graph.node("NonMaxSuppression", boxes, scores, np.array(4), np.float32(0.13), np.float32(0.5), center_point_box=1)
    graph.node("NonMaxSuppression", boxes, scores, ints(5), None, np.float32([0.2]))
    graph.node("NonMaxSuppression", boxes, scores, ints(5), None, np.float32([2]))
    graph.node("NonMaxSuppression", boxes, scores)
    dims = {"B": {"min": 1, "max": 2}, "N": {"min": 0, "max": 40}}
    assert_right(graph.model(), feeds, detections(1, 0), detections(1, 1), detections(2, 40), dims=dims)


def test_boxes_must_match_the_scores():
    message = r"the boxes must have shape \[1, 5, 4\], but has \[1, 6, 4\]"
    assert_refused(InvalidModel, message, "NonMaxSuppression", [normal(1, 6, 4)], [normal(1, 2, 5)], ints(3))
