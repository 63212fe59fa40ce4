import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from compiler.errors import InvalidModel
from compiler.ir.loops import LoopFunction
from tests.support.expecting import Cases, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.running import imported
from tests.support.windows import naive_col2im, random_problem


def explicit_problem(random):
    return replace(random_problem(random), auto_pad="NOTSET")


def test_random_columns_match_plain_loops():
    """onnxruntime is no oracle here: it is wrong on dilated blocks, unless they have two axes."""
    random, cases = Random(0), Cases()
    for _ in range(12):
        p = explicit_problem(random)
        columns = normal(2, 3 * math.prod(p.kernel), math.prod(p.output))
        attributes = {"strides": p.strides, "dilations": p.dilations, "pads": p.pads}
        cases.expect(naive_col2im(p, columns), "Col2Im", [columns], ints(*p.image), ints(*p.kernel), **attributes)
    cases.check()


@pytest.mark.parametrize("seed", range(2))
def test_a_transposed_convolution_spreads_what_a_convolution_gathers(seed):
    random, cases = Random(seed), Cases()
    for _ in range(10):
        p, group = explicit_problem(random), random.choice([1, 1, 2, 3])
        depth, filters = random.choice([1, 4]), random.choice([1, 2, 9])
        x, w = normal(2, group * depth, *p.output), normal(group * depth, filters, *p.kernel)
        bias = normal(group * filters)
        columns = np.einsum("ngcq,gck->ngkq", x.reshape(2, group, depth, -1), w.reshape(group, depth, -1))
        want = naive_col2im(p, columns.reshape(2, -1, columns.shape[-1])) + bias.reshape(-1, *[1] * len(p.image))
        ends = [p.starts(n)[-1] + (taps - 1) * p.dilations[n] + 1 for n, taps in enumerate(p.kernel)]
        extra = [extent + p.margins(n)[1] - end for n, (extent, end) in enumerate(zip(p.image, ends))]
        cases.expect(want, "ConvTranspose", [x], w, bias, group=group, output_padding=extra, **p.attributes)
    cases.check()


def test_ranged_images_and_sizes_that_decide_the_pads():
    graph = Graph()
    x = graph.input(normal(2, 4, 5, 5), ["N", 4, "H", "W"])
    graph.node("ConvTranspose", x, normal(4, 3, 4, 4), normal(3), strides=[2, 2], pads=[1, 1, 1, 1])
    graph.node("ConvTranspose", x, normal(4, 3, 2, 2), strides=[2, 2])
    for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        graph.node("ConvTranspose", x, normal(4, 1, 3, 6), normal(2), group=2, strides=[2, 3], auto_pad=auto_pad)
    fixed = graph.input(normal(2, 4, 5), ["N", 4, 5])
    for size, auto_pad in [(10, "NOTSET"), (10, "SAME_UPPER"), (8, "SAME_LOWER"), (12, "NOTSET")]:
        graph.node("ConvTranspose", fixed, normal(4, 2, 3), strides=[2], output_shape=[size], auto_pad=auto_pad)
    assert_right_at(graph, {"N": [1, 2, 2], "H": [1, 4, 9], "W": [1, 7, 6]})


@pytest.mark.parametrize("taps", [3, 4])
def test_the_zeros_of_a_stride_are_not_multiplied(taps):
    graph, x, w = Graph(), normal(1, 32, 16, 16), normal(32, 32, taps, taps)
    graph.node("ConvTranspose", graph.input(x), w, strides=[2, 2], pads=[1, 1, 1, 1])
    stages = [step for step in imported(graph.model()).main.expand().steps if isinstance(step, LoopFunction)]
    assert sum(stage.compute.steps for stage in stages) < 1.25 * 16 * 16 * w.size


def test_refusals():
    x = [normal(1, 4, 5)]
    assert_refused(InvalidModel, "are 4 and 3", "ConvTranspose", x, normal(3, 2, 2))
    assert_refused(InvalidModel, "negative size -2", "ConvTranspose", x, normal(4, 2, 2), pads=[4, 4])
    assert_refused(InvalidModel, r"columns must have shape \[1, 4, 7\]", "Col2Im", x, ints(8), ints(2))
