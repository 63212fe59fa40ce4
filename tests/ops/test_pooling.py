from dataclasses import replace
from random import Random

import numpy as np
import pytest

from compiler.errors import UnsupportedOps
from tests.support.expecting import Cases, assert_faults, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.windows import naive_pool, random_problem

POOLS = [
    ("MaxPool", {}, lambda values, _: values.max(0)),
    ("AveragePool", {}, lambda values, _: values.mean(0)),
    ("AveragePool", {"count_include_pad": 1}, lambda values, count: values.sum(0) / count),
    ("LpPool", {"p": 3}, lambda values, _: np.cbrt((abs(values) ** 3).sum(0))),
]


def row(*values, dtype=np.float32):
    return np.array([[values]], dtype)


@pytest.mark.parametrize("seed", range(2))
def test_random_pools_match_plain_loops(seed):
    random, cases = Random(seed), Cases()
    for op, options, combine in POOLS * 6:
        problem = random_problem(random, pool=True)
        x = normal(random.randint(1, 2), random.choice([1, 3, 17]), *problem.image)
        if "count_include_pad" in options and max(problem.dilations) > 1:
            problem = replace(problem, ceil_mode=0)
        want = naive_pool(problem, x, combine)
        cases.expect(want, op, [x], ceil_mode=problem.ceil_mode, **problem.attributes, **options)
    cases.check()


def test_the_edges_of_windows():
    cases, x = Cases(), row(2, 4, 6, 8)
    hanging = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    cases.expect(row(3, 6, 8), "AveragePool", [x], **hanging)
    cases.expect(row(2, 6, 4), "AveragePool", [x], count_include_pad=1, **hanging)
    cases.expect(row(2, 6), "MaxPool", [x[..., :3]], kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    cases.expect(row(3, 5, 7, 8), "AveragePool", [x], kernel_shape=[2], auto_pad="SAME_UPPER")
    cases.expect(row(2, 3, 5, 7), "AveragePool", [x], kernel_shape=[2], auto_pad="SAME_LOWER")
    cases.expect(row(-2, -2, -4, -6, -8), "MaxPool", [-x], kernel_shape=[2], pads=[1, 1])
    lowest = row(-128, -5, dtype=np.int8)
    cases.expect(row(-128, -5, -5, dtype=np.int8), "MaxPool", [lowest], kernel_shape=[2], pads=[1, 1])
    cases.check()


def test_a_dilated_average_is_refused_only_where_its_divisor_is_disputed():
    window = {"kernel_shape": [2], "dilations": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    assert_refused(UnsupportedOps, "disagree on the divisor", "AveragePool", [row(2, 4, 6, 8)], **window)
    cases = Cases()
    cases.expect(row(4, 8), "AveragePool", [row(2, 4, 6, 8, 10)], **window)
    cases.check()


def test_nan_and_ties_in_a_maximum():
    cases, x = Cases(), row(np.nan, 1, 2, np.nan, 3, 3, -np.inf, -np.inf)
    want = row(np.nan, np.nan, 3, -np.inf)
    cases.expect(want, "MaxPool", [x], kernel_shape=[2], strides=[2])
    cases.expect((want, row(0, 3, 4, 6, dtype=np.int64)), "MaxPool", [x], kernel_shape=[2], strides=[2])
    for place in (0, 17, 39):
        wide = normal(1, 1, 40)
        wide[..., place] = np.nan
        cases.expect(row(np.nan), "GlobalMaxPool", [wide])
    cases.check()


def test_ranged_images():
    graph = Graph()
    x = graph.input(normal(2, 3, 9, 9), ["N", 3, "H", "W"])
    window = {"kernel_shape": [3, 2], "strides": [2, 2]}
    graph.node("MaxPool", x, pads=[1, 0, 1, 1], ceil_mode=1, outputs=2, storage_order=1, **window)
    graph.node("AveragePool", x, pads=[1, 0, 1, 1], ceil_mode=1, count_include_pad=1, **window)
    graph.node("AveragePool", x, auto_pad="SAME_LOWER", **window)
    graph.node("LpPool", x, **window)
    for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        graph.node(op, x)
    top, offsets = graph.node("MaxPool", x, outputs=2, **window)
    graph.node("MaxUnpool", top, offsets, graph.node("Shape", x, keep=False), **window)
    assert_right_at(graph, {"N": [1, 2, 3], "H": [3, 8, 17], "W": [2, 7, 20]})


def test_unpooling_infers_its_size_and_lets_the_later_element_win():
    cases = Cases()
    cases.expect(
        row(0, 5, 0, 0, 7, 0), "MaxUnpool", [row(5, 6, 7)], [row(1, 4, 4, dtype=int)], kernel_shape=[2], strides=[2]
    )
    offsets = ints(3, 0).reshape(1, 1, 2)
    cases.expect(row(6, 0, 0, 5), "MaxUnpool", [row(5, 6)], [offsets], kernel_shape=[3], strides=[2], pads=[1, 0])
    cases.check()


def test_unpooling_checks_its_offsets():
    graph = Graph()
    offsets = graph.input(row(0, 3, dtype=np.int64))
    graph.node("MaxUnpool", graph.input(row(1, 2)), offsets, kernel_shape=[2], strides=[2])
    assert_faults(graph, *(("out of bounds", {offsets: row(0, wild, dtype=np.int64)}) for wild in (4, -5, 1 << 62)))
