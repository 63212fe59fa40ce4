"""Reports the nodes that cannot be compiled, and finds most of them before any size is looked at.

No change to a spec mends an unknown operator, so users should hear of it before they work on sizes. The scan here needs
neither shapes nor values. It reports only nodes that would certainly fail the import, and leaves the others to it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from compiler.errors import UnsupportedOps
from compiler.frontend.expansion import FunctionKey
from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import Node, qualified
from compiler.frontend.schemas import opset_versions, why_unknown
from compiler.ir.origins import Origin, Place, inner_path
from compiler.ir.tensor import Unsupported
from compiler.ops.common import dtype_of

_MOST_LISTED = 20


def refuse_unknown_operators(model: onnx.ModelProto, origins: Sequence[Origin]) -> None:
    """Raises `UnsupportedOps` if an output needs an unknown operator, or an input or weight of an unknown type.

    The caller has checked that the model's functions are not recursive."""
    scan = _Scan(
        functions={(qualified(each.domain, each.name), each.overload): each for each in model.functions},
        origins={origin.place: origin for origin in origins},
        opset=opset_versions(model.opset_import).get("", 0),
    )
    if refusals := dict(scan.graph(model.graph, None, {})):
        raise refusal_error(refusals)


def refusal_error(refusals: Mapping[Origin, str]) -> UnsupportedOps:
    counts = ", ".join(f"{op} ({count})" for op, count in Counter(origin.op for origin in refusals).items())
    lines = [f"{origin}: {reason}." for origin, reason in refusals.items()]
    more = [f"... and {len(lines) - _MOST_LISTED} more."] if len(lines) > _MOST_LISTED else []
    head = f"These nodes cannot be compiled: {counts}. Replace them in the model, or cut it before them."
    return UnsupportedOps(
        "\n".join([head, *lines[:_MOST_LISTED], *more]),
        nodes=[
            {"index": each.index, "path": each.path, "name": each.name, "op": each.op, "reason": reason}
            for each, reason in refusals.items()
        ],
    )


@dataclass(frozen=True)
class _Scan:
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    origins: Mapping[Place, Origin]
    opset: int

    def graph(self, graph: onnx.GraphProto, path: str | None, outer: Mapping[str, str]) -> Iterator[tuple[Origin, str]]:
        """Yields each refused node with the reason. `outer` has the enclosing graphs' tensors of unknown types."""
        unreadable = {**outer, **dict(_of_unknown_types(graph))}
        for position in _certainly_needed(graph.node, [value.name for value in graph.output]):
            node, origin = graph.node[position], self.origins[path, position]
            by_type = (unreadable[name] for name in node.input if name in unreadable)
            if reason := self._why_refused(node, self.opset) or next(by_type, None):
                yield origin, reason
            # Constants or sizes may rule out one branch of an If, so it counts only if both of them are refused.
            bodies = [
                list(self.graph(body, inner_path(origin.place, name), unreadable)) for name, body in subgraphs(node)
            ]
            if all(bodies):
                yield from (refusal for body in bodies for refusal in body)

    def _why_refused(self, node: Node, opset: int) -> str | None:
        """Says why the node's operator is unknown, or which operator in the body of the function that it calls."""
        function = self.functions.get((qualified(node.domain, node.op_type), node.overload))
        reason = why_unknown(node, opset)
        if not (reason and function):
            return reason
        wanted = [output for output, name in zip(function.output, node.output) if name]
        for inner in (function.node[position] for position in _certainly_needed(function.node, wanted)):
            if reason := self._why_refused(inner, opset_versions(function.opset_import).get("", opset)):
                return f"at {qualified(inner.domain, inner.op_type)} in its body, {reason}"
        return None


def _certainly_needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[int]:
    """The positions of the nodes that the outputs depend on. A value that only subgraphs read may not be needed."""
    producers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needed: set[int] = set()
    pending = list(outputs)
    while pending:
        if (position := producers.get(pending.pop())) is not None and position not in needed:
            needed.add(position)
            pending += nodes[position].input
    return sorted(needed)


def _of_unknown_types(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    """Yields each input and weight whose element type is unknown, with the reason to refuse a node that reads it."""
    declared = [(x.name, x.type.tensor_type.elem_type, "the") for x in graph.input if x.type.tensor_type.elem_type]
    for name, code, whose in [*declared, *((x.name, x.data_type, "its") for x in graph.initializer)]:
        try:
            dtype_of(code)
        except Unsupported as error:
            yield name, f"in {whose} input {name!r}, {error}"
