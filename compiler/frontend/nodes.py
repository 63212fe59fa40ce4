"""Analyses a graph's nodes before any is imported: their order, what they read, and their place in the model."""

import ast
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import onnx

from compiler.errors import InvalidModel
from compiler.frontend.files import subgraphs
from compiler.ir.origins import Origin, inner_path

Node = onnx.NodeProto


def qualified(domain: str, op: str) -> str:
    return str(op) if domain in ("", "ai.onnx") else f"{domain}.{op}"


def _captured(node: Node) -> list[str]:
    """The values of enclosing graphs that the node's subgraphs read."""
    names: dict[str, None] = {}
    for _, graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)} | {y for x in graph.node for y in x.output}
        own |= {each.values.name for each in graph.sparse_initializer}
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names |= dict.fromkeys(name for name in used if name not in own)
    return list(names)


def needed_in_order(nodes: Sequence[Node], outputs: Iterable[str], defined: Container[str]) -> list[int]:
    """The positions of the nodes that the outputs depend on. They keep their order, unless it is not topological."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                twice = "One node has two outputs for" if producers[name] == position else "Two nodes give"
                raise InvalidModel(f"{twice} the tensor {name!r}; each tensor must have one source.")
            producers[name] = position

    def sources(names: Iterable[str], reader: str) -> list[int]:
        if missing := [name for name in names if name not in producers and name not in defined]:
            raise InvalidModel(f"{reader} reads {missing[0]!r}, which is no input, weight or output of a node.")
        return [producers[name] for name in names if name in producers]

    predecessors: dict[int, list[int]] = {}
    pending = sources(list(filter(None, outputs)), "An output of the graph")
    while pending:
        if (position := pending.pop()) not in predecessors:
            node = nodes[position]
            predecessors[position] = sources(reads(node), f"{node.op_type} {node.name or position!r}")
            pending += predecessors[position]

    order: dict[int, None] = {}
    entered: set[int] = set()
    pending = sorted(predecessors, reverse=True)
    while pending:
        waiting = [source for source in predecessors[pending[-1]] if source not in order]
        if not waiting:
            order[pending.pop()] = None
        elif pending[-1] in entered:
            raise InvalidModel(f"The graph has a cycle through the tensor {nodes[pending[-1]].output[0]!r}.")
        else:
            entered.add(pending[-1])
            pending += waiting
    return list(order)


def all_origins(graph: onnx.GraphProto, path: str | None = None) -> Iterator[Origin]:
    """The origin of every node, each followed by the nodes of its subgraphs."""
    scopes: dict[str, str] = {}
    for index, node in enumerate(graph.node):
        scope = _own_scope(node) or (scopes.get(node.input[0], "") if node.input else "")
        scopes.update(dict.fromkeys(node.output, scope))
        inputs, outputs = tuple(map(str, node.input)), tuple(map(str, node.output))
        origin = Origin(index, str(node.name), qualified(node.domain, node.op_type), scope, outputs, path, inputs)
        yield origin
        for name, inner in subgraphs(node):
            yield from all_origins(inner, inner_path(origin.place, name))


def attributes_of(node: Node) -> dict[str, Any]:
    """The node's attributes, as onnx reads them."""
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def reads(node: Node) -> list[str]:
    """The names of the node's inputs, and of the values that its subgraphs capture."""
    return [*filter(None, node.input), *_captured(node)]


def _own_scope(node: Node) -> str:
    """The path of the module that the node came from. PyTorch lists the enclosing modules, and then the node."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            try:
                return str(ast.literal_eval(entry.value)[-2])
            except (ValueError, SyntaxError, TypeError, LookupError, RecursionError):
                break
    return ".".join(filter(None, str(node.name).split("/")[:-1]))
