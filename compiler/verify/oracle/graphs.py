"""The original model's graphs, as `nodewise` walks them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import needed_in_order, qualified, reads
from compiler.frontend.schemas import with_attributes
from compiler.ir.origins import Origin, Place, inner_path
from compiler.ops import OPERATORS

Opsets = tuple[tuple[str, int], ...]


@dataclass(frozen=True, eq=False)
class Node:
    """A node of the model. The compiler reports a function's call as one node, so for a node within a function,
    `place` is that of the outermost call, and `inside` is the node's path within that call."""

    proto: onnx.NodeProto
    origin: Origin
    place: Place
    inside: str
    opsets: Opsets
    reads: Sequence[str]
    bodies: Mapping[str, "Graph"]
    function: "Graph | None"


@dataclass(frozen=True)
class Graph:
    """`nodes` are those that the outputs need, in an order in which they can run."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    weights: dict[str, Any]
    nodes: Sequence[Node]


def main_graph(model: onnx.ModelProto) -> Graph:
    functions = {(qualified(each.domain, each.name), each.overload): each for each in model.functions}
    return _Scope(functions, _versions(model.opset_import)).graph(model.graph)


@dataclass(frozen=True)
class _Scope:
    functions: Mapping[tuple[str, str], onnx.FunctionProto]
    opsets: Mapping[str, int]
    path: str | None = None
    caller: Place | None = None

    def graph(self, proto: onnx.GraphProto) -> Graph:
        inputs, outputs = ([str(each.name) for each in side] for side in (proto.input, proto.output))
        weights: dict[str, Any] = {each.name: each for each in proto.initializer}
        weights |= {each.values.name: each for each in proto.sparse_initializer}
        return Graph(inputs, outputs, weights, self._nodes(proto.node, outputs))

    def _nodes(self, protos: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Node]:
        given = {name for node in protos for name in reads(node)}.union(outputs)
        return [self._node(protos[index], index) for index in needed_in_order(protos, outputs, given)]

    def _node(self, proto: onnx.NodeProto, index: int) -> Node:
        op = qualified(proto.domain, proto.op_type)
        origin = Origin(index, proto.name, op, outputs=tuple(proto.output), path=self.path, inputs=tuple(proto.input))
        place, inside = (self.caller, inner_path(origin.place, "")) if self.caller else ((self.path, index), "")
        function, bodies = None, {}
        if op not in OPERATORS and (called := self.functions.get((op, proto.overload))):
            opsets = {**self.opsets, **_versions(called.opset_import)}
            scope = _Scope(self.functions, opsets, inner_path(origin.place, "function"), place)
            function = scope._function(called, proto)
        else:
            for name, body in subgraphs(proto):
                bodies[name] = replace(self, path=inner_path(origin.place, name)).graph(body)
        return Node(proto, origin, place, inside, tuple(self.opsets.items()), reads(proto), bodies, function)

    def _function(self, body: onnx.FunctionProto, call: onnx.NodeProto) -> Graph:
        attributes = {each.name: each for each in (*body.attribute_proto, *call.attribute)}
        wanted = [output if name else "" for output, name in zip(body.output, call.output)]
        return Graph(body.input, wanted, {}, self._nodes([with_attributes(x, attributes) for x in body.node], wanted))


def _versions(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}
