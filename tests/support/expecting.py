"""Operator cases whose answers a test gives itself, and checks on what is refused."""

import numpy as np
import pytest

from compiler.ir.evaluate import Fault
from tests.support.graphs import Graph
from tests.support.running import assert_right, compiled, imported, interpret


class Cases(Graph):
    """A graph in which each node comes with its answer. A wrapped array, `[array]`, stands for an input.

    cases = Cases()
    cases.expect(np.cumsum(x), "CumSum", [x], np.array(0))
    cases.check()
    """

    def __init__(self, opset=21):
        super().__init__(opset)
        self._answers = []

    def expect(self, want, op, *inputs, **attributes):
        """`want` is an array, or a tuple of them for a node with several outputs."""
        answers = want if isinstance(want, tuple) else (want,)
        self._answers.extend(answers)
        operands = [self.input(*each) if isinstance(each, list) else each for each in inputs]
        return self.node(op, *operands, outputs=len(answers), **attributes)

    def check(self, **options):
        assert_right(self.model(), self.feeds, want=self._answers, **options)


def ints(*values):
    return np.array(values, np.int64)


def assert_refused(error, message, op, *inputs, opset=21, outputs=1, **attributes):
    """A model of one node does not compile. Its inputs are given as to `Cases.expect`."""
    graph = Graph(opset)
    operands = [graph.input(*each) if isinstance(each, list) else each for each in inputs]
    graph.node(op, *operands, outputs=outputs, **attributes)
    with pytest.raises(error, match=message):
        imported(graph.model())


def assert_faults(graph, *faults, **spec):
    """The graph runs on its own feeds. Each fault is a message, and the feeds to replace in order to get it."""
    module = imported(graph.model(), **spec)
    with compiled(graph.model(), **spec) as library:
        for message, changes in faults:
            with pytest.raises(Fault, match=message):
                interpret(module, graph.feeds | changes)
            with pytest.raises(ValueError, match=message):
                library.run(None, graph.feeds | changes)
        interpret(module, graph.feeds)
        library.run(None, graph.feeds)
