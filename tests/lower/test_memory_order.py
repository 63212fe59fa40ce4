"""Reductions and transpositions of large operands read them in order, and stay right at ragged edges."""

import numpy as np
import pytest

from compiler.lower.choices import Choices
from compiler.lower.passes import fuse
from compiler.schedule.cpu.preferences import preferences
from compiler.target import probe_host
from tests.support.graphs import Graph, normal
from tests.support.lowering import stages
from tests.support.running import assert_right


def chunked(model, **spec):
    found = stages(model, lambda segment: fuse(segment, preferences(probe_host(), "float32", False, Choices())), **spec)
    return sum(stage.outputs[0].name.endswith("~chunks") for stage in found)


def test_a_reduction_down_many_rows_goes_in_chunks():
    graph, down = Graph(), np.int64([1])
    data = normal(2, 1031, 67)
    data[1, 1030, 5] = np.inf
    x, integers = graph.input(data), graph.input((normal(2, 1031, 67) * 99).astype(np.int32))
    for op, operand in ("ReduceMean", x), ("ReduceMin", x), ("ReduceSum", integers), ("ReduceMax", integers):
        graph.node(op, operand, down)
    graph.node("ReduceProd", graph.input(1 + normal(2, 1031, 67) / 100), down)
    graph.node("ReduceSumSquare", graph.input(normal(1031, 17, 8)), np.int64([0, 2]))
    assert chunked(graph.model()) == 6
    assert_right(graph.model(), graph.feeds)


@pytest.mark.parametrize(("shape", "axis"), [((64, 4096), 0), ((4096, 64), 1), ((200, 64), 0), ((100_000, 3), 0)])
def test_few_rows_short_rows_and_small_operands_do_not(shape, axis):
    graph = Graph()
    graph.node("ReduceSum", graph.input(normal(*shape)), np.int64([axis]))
    assert chunked(graph.model()) == 0


def test_an_open_number_of_rows_may_be_any():
    graph, spec = Graph(), {"dims": {"rows": {"typical": 4096}}}
    x = graph.input(normal(1, 40), ["rows", 40])
    graph.node("ReduceSum", x, np.int64([0]))
    assert chunked(graph.model(), **spec) == 1
    assert_right(graph.model(), *({x: normal(rows, 40)} for rows in (0, 1, 16, 17, 600)), **spec)


def test_a_group_norm_between_convolutions():
    graph = Graph()
    x = graph.node("Conv", graph.input(normal(2, 3, 33, 35)), normal(64, 3, 1, 1), keep=False)
    y = graph.node("GroupNormalization", x, normal(64), normal(64, seed=1), num_groups=8, keep=False)
    graph.node("Conv", y, normal(4, 64, 1, 1))
    assert chunked(graph.model()) == 2
    assert_right(graph.model(), graph.feeds)


def test_chunks_may_join_the_group_of_a_later_reduction():
    graph = Graph()
    x = graph.node("ReduceMean", graph.input(normal(4, 600, 64)), np.int64([1]), keep=False)
    graph.node("Softmax", x)
    assert len(assert_right(graph.model(), graph.feeds).kernels) <= 2


def test_a_large_transposition_goes_in_squares():
    graph, spec = Graph(), {"dims": {"rows": {"typical": 2048}}}
    x, fixed = graph.input(normal(1, 300), ["rows", 300]), graph.input(normal(3, 301, 2, 333))
    graph.node("Transpose", x)
    graph.node("Add", graph.node("Transpose", fixed, perm=[0, 3, 2, 1], keep=False), normal(333, 1, 301))
    cases = (graph.feeds | {x: normal(rows, 300)} for rows in (1, 33, 79))
    kernels = assert_right(graph.model(), *cases, **spec).kernels
    assert ["in squares" in kernel.schedule for kernel in kernels] == [True, True]
