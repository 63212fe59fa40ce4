from random import Random

import numpy as np
import pytest

from compiler.errors import InvalidModel
from compiler.verify.compare import Limits
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.windows import Problem, naive_conv, random_problem


@pytest.mark.parametrize("seed", range(3))
def test_random_convolutions_match_plain_loops(seed):
    random, cases = Random(seed), Cases()
    for _ in range(12):
        problem, group = random_problem(random), random.choice([1, 1, 2, 5])
        depth, filters = random.choice([1, 3, 8]), group * random.choice([1, 2, 7, 17])
        x, w = normal(random.randint(1, 2), group * depth, *problem.image), normal(filters, depth, *problem.kernel)
        bias = random.choice([None, normal(filters)])
        want = naive_conv(problem, x, w, bias).astype(np.float32)
        cases.expect(want, "Conv", [x], random.choice([w, w, [w]]), bias, group=group, **problem.attributes)
    cases.check()


def test_groups_dilation_bias_and_the_odd_pad():
    cases = Cases()
    row, pair = np.float32([[[1, 2, 3, 4]]]), np.float32([[[1, 10]]])
    cases.expect(np.float32([[[21, 32, 43, 4]]]), "Conv", [row], pair, auto_pad="SAME_UPPER")
    cases.expect(np.float32([[[10, 21, 32, 43]]]), "Conv", [row], pair, auto_pad="SAME_LOWER")
    cases.expect(np.float32([[[20, 31, 42, 3]]]), "Conv", [row], pair, auto_pad="SAME_LOWER", dilations=[2])
    cases.expect(np.float32([[[5, 5, 15, 26]]]), "Conv", [row[..., :2]], pair, np.float32([5]), pads=[3, 0])
    two_each = np.float32([1, 2, 3, 4]).reshape(4, 1, 1)
    want = np.float32([[[11], [22], [330], [440]]])
    cases.expect(want, "Conv", [np.float32([[[1], [100]]])], two_each, np.float32([10, 20, 30, 40]), group=2)
    cases.expect(np.zeros((0, 1, 3), np.float32), "Conv", [row[:0]], pair)
    cases.check()


def test_other_floats():
    cases, problem = Cases(), Problem([5, 6], [3, 2], [1, 2], [1, 1], [1, 0, 1, 1])
    for dtype in (np.float16, np.float64):
        x, w, bias = (normal(*shape, dtype=dtype) for shape in [(1, 4, 5, 6), (3, 4, 3, 2), (3,)])
        cases.expect(naive_conv(problem, x, w, bias).astype(dtype), "Conv", [x], w, bias, **problem.attributes)
    cases.check(limits=Limits(rtol=1e-3, atol=1e-6))


def test_ranged_images():
    graph = Graph()
    x = graph.input(normal(2, 4, 9, 9), ["N", 4, "H", "W"])
    graph.node("Conv", x, normal(6, 4, 3, 3), normal(6), pads=[1, 1, 1, 1])
    graph.node("Conv", x, normal(6, 2, 3, 2), group=2, strides=[2, 3], auto_pad="SAME_LOWER")
    graph.node("Conv", x, normal(4, 1, 3, 3), group=4, strides=[2, 2], auto_pad="SAME_UPPER")
    graph.node("Conv", x, normal(5, 4, 1, 1))
    assert_right_at(graph, {"N": [1, 2, 3], "H": [1, 8, 17], "W": [1, 7, 20]})


@pytest.mark.parametrize(
    ("message", "w", "attributes"),
    [
        ("channels .* are 4 and 3", (2, 3, 3), {}),
        ("3 filters do not divide into 2 groups", (3, 2, 3), {"group": 2}),
        ("spans 9 does not fit in 5", (2, 4, 3), {"dilations": [4]}),
        (r"strides \[0\] must be at least 1", (2, 4, 3), {"strides": [0]}),
        (r"by kernel_shape \[2\], W must have shape", (2, 4, 3), {"kernel_shape": [2]}),
    ],
)
def test_filters_that_do_not_fit_are_refused(message, w, attributes):
    assert_refused(InvalidModel, message, "Conv", [normal(1, 4, 5)], normal(*w), **attributes)
