from itertools import cycle, product

import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.quantised import codes
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right

MAPPINGS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def floats(*values):
    return np.array(values, np.float32)


def targets():
    """The operands `scales` and `sizes`, which both shrink and grow."""
    by_scale = [(floats(1, 1, *scales), None) for scales in [(2, 3), (0.5, 1.7), (1.5, 0.6)]]
    return cycle([*by_scale, *((None, ints(1, 2, *sizes)) for sizes in [(1, 15), (9, 4), (12, 25), (4, 1)])])


def test_every_mapping_with_every_rounding():
    graph = Graph()
    x = graph.input(normal(1, 2, 6, 10))
    for (mapping, rounding), target in zip(product(MAPPINGS, ROUNDINGS), targets()):
        graph.node("Resize", x, None, *target, coordinate_transformation_mode=mapping, nearest_mode=rounding)
    assert_right(graph.model(), graph.feeds)


def test_every_mapping_with_every_kernel():
    graph = Graph()
    x = graph.input(normal(1, 2, 6, 10))
    kernels = [
        {"mode": "linear"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1, "antialias": 1},
    ]
    for (mapping, kernel), target in zip(product(MAPPINGS, kernels), targets()):
        graph.node("Resize", x, None, *target, coordinate_transformation_mode=mapping, **kernel)
    assert_right(graph.model(), graph.feeds)


def test_ties_and_the_given_scale_against_the_ratio_of_sizes():
    cases, x = Cases(), floats(0, 10, 20, 30)
    for rounding, want in zip(ROUNDINGS, [(0, 20), (10, 30), (0, 20), (10, 30)]):
        cases.expect(floats(*want), "Resize", [x], None, floats(0.5), nearest_mode=rounding)
    linear = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    cases.expect(floats(0, 16), "Resize", [x], None, floats(0.625), **linear)
    cases.expect(floats(0, 20), "Resize", [x], None, None, ints(2), **linear)
    cases.expect(floats(0, 20), "Resize", [x], floats(), floats(), ints(2), **linear)
    for mapping, want in [("half_pixel", 15), ("pytorch_half_pixel", 0), ("align_corners", 0)]:
        cases.expect(
            floats(want), "Resize", [x], None, None, ints(1), mode="linear", coordinate_transformation_mode=mapping
        )
    crop = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1.0}
    cases.expect(floats(15, 30, -1), "Resize", [x], [floats(0.5, 1.5)], None, ints(3), **crop)
    cases.expect(floats(0, 5, 10, 15), "Resize", [x], [floats(0, 0.5)], None, ints(4), **crop)
    cases.expect(floats(), "Resize", [x], None, floats(0.125), mode="linear")
    cases.check()


def test_axes_aspect_ratios_and_types():
    graph = Graph()
    x = graph.input(normal(1, 2, 6, 10))
    for policy in ("not_larger", "not_smaller"):
        graph.node("Resize", x, None, None, ints(7, 8), axes=[3, 2], keep_aspect_ratio_policy=policy, mode="linear")
    graph.node("Resize", graph.input(normal(1, 2, 3, 4, 5)), None, floats(1, 1, 2, 1.5, 0.5), mode="linear")
    for dtype, mode in product([np.uint8, np.int8, np.int32], ["nearest", "linear"]):
        image = graph.input(codes(np.int8, 1, 2, 4, 6).astype(dtype))
        graph.node("Resize", image, None, floats(1, 1, 2, 0.5), mode=mode)
    graph.node("Resize", graph.input(normal(1, 2, 4, 6, dtype=np.float16)), None, floats(1, 1, 2, 1.5))
    assert_right(graph.model(), graph.feeds)


@pytest.mark.parametrize(("opset", "op"), [(7, "Upsample"), (9, "Upsample"), (10, "Resize")])
def test_the_first_opsets_are_asymmetric(opset, op):
    graph = Graph(opset)
    x = graph.input(normal(1, 2, 5, 8), [1, 2, "H", "W"])
    for mode, scales in product(["nearest", "linear"], [(1, 1, 2, 3), (1, 1, 1.5, 0.6 if opset == 10 else 1.75)]):
        if opset == 7:
            graph.node(op, x, mode=mode, scales=list(map(float, scales)))
        else:
            graph.node(op, x, floats(*scales), mode=mode)
    assert_right_at(graph, {"H": [1, 5], "W": [2, 11]})


def test_ranged_images_and_sizes():
    graph = Graph()
    x = graph.input(normal(2, 2, 9, 9), ["N", 2, "H", "W"])
    like = graph.node("Shape", graph.input(normal(1), ["N", 2, "Y", "X"]), keep=False)
    for mode in ("nearest", "linear", "cubic"):
        graph.node("Resize", x, None, floats(1, 1, 2, 1.7), mode=mode)
        graph.node("Resize", x, None, None, like, mode=mode)
    graph.node("Resize", x, None, None, like, mode="linear", antialias=1)
    graph.node("Resize", x, None, None, ints(8, 8), axes=[2, 3], keep_aspect_ratio_policy="not_larger")
    assert_right_at(graph, {"N": [1, 2, 1], "H": [2, 7, 20], "W": [1, 10, 13], "Y": [5, 7, 3], "X": [4, 25, 1]})


def test_refusals():
    x = [normal(2, 3)]
    assert_refused(InvalidModel, "exactly one of scales and sizes", "Resize", x, None, floats(1, 2), ints(2, 6))
    assert_refused(InvalidModel, "must be positive", "Resize", x, None, floats(1, np.nan))
    assert_refused(InvalidModel, "must have 2 entries", "Resize", x, None, floats(2))
    assert_refused(InvalidModel, "mode is 'area'", "Resize", x, None, floats(1, 2), mode="area")
    assert_refused(InvalidModel, "without elements", "Resize", [normal(0)], None, None, ints(3))
