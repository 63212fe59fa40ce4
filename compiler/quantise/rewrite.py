"""Writes the model with each layer in the form that a plan gives it."""

import json
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import Node, needed_in_order, reads
from compiler.ir.dtypes import Array
from compiler.ir.origins import Place, inner_path
from compiler.quantise.forms import Form
from compiler.quantise.layers import Layer, Use
from compiler.quantise.model_files import all_graphs, copy_of
from compiler.quantise.nodes import CONTRIB, NodeWriter
from compiler.quantise.operands import Operands

Plan = Mapping[Layer, Form]
Ladders = Mapping[Layer, Sequence[Form]]

_SOURCE = "tensorkiln.source"  # This entry of a node's metadata has the place of the submitted node that it is for.


def rewritten(operands: Operands, plan: Plan, fed: Collection[str]) -> onnx.ModelProto:
    """`fed` are the inputs that are given values, although they may have initialisers."""
    return _Rewriter(operands, {layer: [form] for layer, form in plan.items()}, fed).model


def sources_of(model: onnx.ModelProto) -> dict[Place, Place]:
    """Returns the place in the submitted model of what each node of a rewritten model is, or is a part of."""
    nodes = {(path, index): x for path, graph in all_graphs(model.graph) for index, x in enumerate(graph.node)}
    return {place: tuple(json.loads(node.metadata_props[-1].value)) for place, node in nodes.items()}


class Switchable:
    """A `model` in which every layer has all the forms of its ladder, in the branches of Ifs. The `switches` choose
    among them, and are to be made its inputs. Trying another plan then takes a run and no new session."""

    def __init__(self, operands: Operands, ladders: Ladders, fed: Collection[str]) -> None:
        rewriter = _Rewriter(operands, ladders, fed)
        self.ladders, self.model, self.switches = ladders, rewriter.model, rewriter.switches

    def feeds(self, plan: Plan) -> dict[str, Array]:
        """A layer that the plan leaves out is in float."""
        return {name: np.array(plan.get(layer) is form) for (layer, form), name in self.switches.items()}


class _Rewriter:
    def __init__(self, operands: Operands, ladders: Ladders, fed: Collection[str]) -> None:
        self._operands, self._ladders, self._fed = operands, ladders, fed
        self._uses = {use.place: (x, use) for x in ladders for use in x.uses if ladders[x][0] is not Form.FLOAT}
        self.switches = {(x, form): operands.name("switch") for x, forms in ladders.items() for form in forms[:-1]}
        self.model = model = copy_of(operands.folder.model)
        self._rewrite(model.graph, None)
        used = {name for node in model.graph.node for name in reads(node)}
        model.graph.initializer.extend(x for x in operands.constants.values() if x.name in used)
        model.ir_version = max(model.ir_version, 4)  # Before version 4, every initialiser had to be an input too.
        is_contrib = any(node.domain == CONTRIB for _, graph in all_graphs(model.graph) for node in graph.node)
        if is_contrib and all(entry.domain != CONTRIB for entry in model.opset_import):
            model.opset_import.append(helper.make_opsetid(CONTRIB, 1))

    def _rewrite(self, graph: onnx.GraphProto, path: str | None) -> None:
        writer, shortcuts = NodeWriter(self._operands), dict[int, dict[str, str]]()
        for index in _needed(graph.node, graph):
            node, first = graph.node[index], len(writer.nodes)
            for name, body in subgraphs(node):
                self._rewrite(body, inner_path((path, index), name))
            if (path, index) in self._uses:
                layer, use = self._uses[path, index]
                shortcut = self._operands.name("shortcut") * bool(use.shortcuts and Form.STATIC in self._ladders[layer])
                for reader in use.shortcuts if shortcut else ():
                    shortcuts.setdefault(reader, {})[node.input[0]] = shortcut
                self._write(writer, layer, use, self._ladders[layer], list(node.output), shortcut)
            else:
                node.input[:] = [shortcuts.get(index, {}).get(name, name) for name in node.input]
                writer.nodes.append(node)
            for each in writer.nodes[first:]:
                each.metadata_props.add(key=_SOURCE, value=json.dumps([path, index]))
        nodes = [writer.nodes[index] for index in _needed(writer.nodes, graph)]
        del graph.node[:]
        graph.node.extend(nodes)
        self._drop_unused_weights(graph, is_main=path is None)

    def _write(
        self, writer: NodeWriter, layer: Layer, use: Use, forms: Sequence[Form], outputs: Sequence[str], shortcut: str
    ) -> None:
        """Writes the node in the one form, or else as an If between the first form and the rest."""
        if len(forms) == 1:
            writer.write(layer, use, forms[0], outputs, shortcut)
            return

        def branch(own: Sequence[Form]) -> onnx.GraphProto:
            inner, names = NodeWriter(self._operands), [x and self._operands.name("y") for x in (*outputs, shortcut)]
            self._write(inner, layer, use, own, names[:-1], names[-1])
            return helper.make_graph(inner.nodes, "form", [], [onnx.ValueInfoProto(name=x) for x in names if x])

        results, switch = list(filter(None, (*outputs, shortcut))), self.switches[layer, forms[0]]
        branches = {"then_branch": branch(forms[:1]), "else_branch": branch(forms[1:])}
        writer.nodes.append(helper.make_node("If", [switch], results, **branches))

    def _drop_unused_weights(self, graph: onnx.GraphProto, *, is_main: bool) -> None:
        used = {*(name for node in graph.node for name in reads(node)), *(y.name for y in graph.output)}
        used.update(self._fed if is_main else (x.name for x in graph.input))
        unused = {x.name for x in graph.initializer} - used
        present = used.union(name for node in graph.node for name in node.output)
        for entries in graph.initializer, graph.input, graph.value_info:
            for position in reversed(range(len(entries))):
                name = entries[position].name
                is_dropped = name not in present if entries is graph.value_info else name in unused
                if is_dropped:
                    del entries[position]


def _needed(nodes: Sequence[Node], graph: onnx.GraphProto) -> list[int]:
    """Returns the positions of the nodes that the graph's outputs need, in an order in which they can run."""
    outputs = [y.name for y in graph.output]
    return needed_in_order(nodes, outputs, {*outputs, *(name for node in nodes for name in reads(node))})
