"""Enforces the limits on nodes and nesting, where possible before the offending nodes are imported."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import onnx

from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import Node, qualified
from compiler.limits import NESTING, NODES

FunctionKey = tuple[str, str]


class _Extent(NamedTuple):
    nodes: int
    levels: int


class Expansion:
    """Predicts how many nodes the model will have once its functions are inlined and its loops unrolled."""

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self._functions = functions
        self._measured: dict[FunctionKey, _Extent] = {}
        self._imported = 0
        self._trips: list[tuple[int, int]] = []  # A trip under way is (the node count at its start, trips to come).

    def check_inlined(self, nodes: Sequence[Node], depth: int = 0) -> None:
        NODES.require(self._measure(nodes, depth).nodes, "With its functions inlined, the model has")

    def count_imported(self, nodes: int) -> None:
        self._imported += nodes
        expected = self._imported
        for start, to_come in reversed(self._trips):
            expected += (expected - start) * to_come
        NODES.require(expected, "With its functions inlined and its loops unrolled, the model has at least")

    @contextmanager
    def trip(self, to_come: int) -> Iterator[None]:
        """Encloses the import of one unrolled trip. Each of the `to_come` trips is assumed to add as many nodes."""
        self._trips.append((self._imported, to_come))
        try:
            yield
        finally:
            self._trips.pop()

    def _measure(self, nodes: Sequence[Node], depth: int) -> _Extent:
        require_shallow(depth)
        inner = [self._measure(body.node, depth + 1) for node in nodes for _, body in subgraphs(node)]
        for key in ((qualified(node.domain, node.op_type), node.overload) for node in nodes):
            if key in self._functions:
                if key not in self._measured:
                    self._measured[key] = self._measure(self._functions[key].node, depth + 1)
                inner.append(self._measured[key])
        levels = max((each.levels + 1 for each in inner), default=0)
        require_shallow(depth + levels)
        return _Extent(len(nodes) + sum(each.nodes for each in inner), levels)


def require_shallow(depth: int) -> None:
    if depth > NESTING.most:
        raise NESTING.exceeded("Functions and subgraphs are nested too deeply, or a function calls itself")
