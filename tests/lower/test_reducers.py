"""Reductions with several accumulators, written as an operator's author would write them."""

import numpy as np
import pytest

from compiler.ir.expr import Buffer, apply, const, maximum
from compiler.ir.reductions import Reducer, Terms
from compiler.ops.reductions import reduced
from compiler.ops.registry import OPERATORS, operator
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right


def rescaled(left, right):
    """The online form of softmax's denominator: a maximum, and the sum of exponentials relative to it."""
    top = maximum(left[0], right[0])
    return top, left[1] * apply("exp", left[0] - top) + right[1] * apply("exp", right[0] - top)


def pooled(left, right):
    """Chan's way to merge two counts, means and sums of squared deviations."""
    count, step = left[0] + right[0], right[1] - left[1]
    share = right[0] / maximum(count, 1)
    return count, left[1] + step * share, left[2] + right[2] + step * step * left[0] * share


LOG_SUM_EXP = Reducer("logsumexp", lambda _: (-3e38, 0), rescaled, lambda held: held[0] + apply("log", held[1]))
VARIANCE = Reducer("variance", lambda _: (0, 0, 0), pooled, lambda held: held[2] / held[0])


def one_pass(x: Buffer, *, axis: int) -> list[Buffer]:
    zero, one = const(0, x.dtype), const(1, x.dtype)
    return [
        reduced(LOG_SUM_EXP, x.shape, [axis], lambda i: Terms((x[i], one))),
        reduced(VARIANCE, x.shape, [axis], lambda i: Terms((one, x[i], zero))),
    ]


def assert_reducers_are_right(monkeypatch, **spec):
    monkeypatch.setitem(OPERATORS, "com.microsoft.OnePass", None)
    del OPERATORS["com.microsoft.OnePass"]
    operator("com.microsoft.OnePass")(one_pass)
    graph, want = Graph(), []
    for shape, axis in [((5, 301), 1), ((37, 21), 0), ((1, 40_000), 1), ((3, 1), 1)]:
        x = 100 + normal(*shape)
        graph.node("com.microsoft.OnePass", graph.input(x), axis=axis, outputs=2)
        wide = x.astype(np.float64)
        exact = np.log(np.exp(wide).sum(axis, keepdims=True)), wide.var(axis, keepdims=True)
        want += [each.astype(np.float32) for each in exact]
    assert_right(graph.model(), graph.feeds, want=want, **spec)


def test_online_softmax_and_one_pass_variance(monkeypatch):
    assert_reducers_are_right(monkeypatch)


@pytest.mark.parametrize("last", [0, 1])
def test_an_arg_max_is_one_kernel_and_breaks_ties_by_position(last):
    graph, x = Graph(), np.round(normal(3, 150))
    x[1, [20, 77]], x[2] = np.nan, -np.inf
    graph.node("ArgMax", graph.input(x), axis=1, keepdims=0, select_last_index=last)
    want = 149 - x[:, ::-1].argmax(1) if last else x.argmax(1)
    assert len(assert_right(graph.model(), graph.feeds, want=[want]).kernels) == 1
