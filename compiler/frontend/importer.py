"""Turns the nodes of a graph, a subgraph or a function's body into calls.

A node that cannot be compiled does not stop the import. It is noted, what depends on it is skipped, and the rest
goes on, so that one error can list every such node.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from compiler.errors import InvalidModel, LimitExceeded, UnboundDims
from compiler.frontend.arguments import arrange, attribute_value, constant_value
from compiler.frontend.files import read_tensor
from compiler.frontend.known import OPEN, Known
from compiler.frontend.nodes import Node, captured, needed_in_order, qualified
from compiler.frontend.schemas import check_node, function_body, schema_of, with_attributes
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Fate, Origin
from compiler.ir.sizes import largest, variables
from compiler.ir.steps import Definition
from compiler.ir.tensor import Malformed, Unbounded, Unsupported
from compiler.ops import OPERATORS, make_call
from compiler.ops.registry import FIRST_OPSET, call_of, has_body
from compiler.transform import GraphBuilder, simplify

MOST_BYTES = 1 << 40
_MOST_DEPTH = 32

Values = Sequence[Buffer | None]


@dataclass
class Model:
    """What all the graphs of one model share."""

    folder: Path
    functions: Mapping[tuple[str, str], onnx.FunctionProto]
    origins: Mapping[tuple[str | None, int], Origin]
    bounds: Mapping[str, int]
    refusals: dict[Origin, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """A node that is being imported. `names` are for its results, and `bound` is the spec's limit for their sizes."""

    node: Node
    inputs: Values
    names: Sequence[str]
    origins: tuple[Origin, ...]
    bound: int | None


class Skipped(Exception):
    """The node depends on one that was refused."""


STRUCTURED: dict[str, Callable[[Importer, Site], Sequence[Buffer]]] = {}
"""Operators that hold subgraphs, and so cannot be defined by their operands alone."""


class Importer:
    """One scope of names. Without a `path`, it is the main graph or, if it has a `caller`, a function's body."""

    def __init__(
        self,
        model: Model,
        graph: GraphBuilder,
        opsets: Mapping[str, int],
        *,
        outer: Importer | None = None,
        prefix: str = "",
        path: str | None = None,
        caller: Site | None = None,
    ) -> None:
        self.model, self.graph, self.opsets = model, graph, opsets
        self.prefix, self.path, self.caller = prefix, path, caller
        self.values: ChainMap[str, Buffer | Unsupported | Skipped | None] = ChainMap()
        self.known: Known = outer.known if outer and outer.graph is graph else Known(graph)
        self.depth: int = outer.depth + 1 if outer else 0
        if self.depth > _MOST_DEPTH:
            raise InvalidModel(f"Functions and subgraphs are nested over {_MOST_DEPTH} deep, or one calls itself.")

    def name(self, name: str) -> str:
        """A name of the model as one that is unique in the module. A single `~` marks the compiler's own names."""
        return self.prefix + str(name).replace("~", "~~")

    def run(self, body: onnx.GraphProto) -> list[Buffer]:
        """Imports a graph whose inputs are in `values`, and returns its outputs."""
        weights = [(each.name, each) for each in body.initializer] + [
            (s.values.name, s) for s in body.sparse_initializer
        ]
        for name, tensor in weights:
            if name not in self.values.maps[0]:
                try:
                    self.values[name] = self.graph.constant(self.name(name), read_tensor(tensor, self.model.folder))
                except Unsupported as error:
                    self.values[name] = Unsupported(f"in its input {name!r}, {error}")
        return self._run(body.node, [value.name for value in body.output])

    def lookup(self, name: str) -> Buffer | None:
        value = self.values[name] if name else None
        if isinstance(value, Exception):
            raise value
        return value

    def definition(self, params: Sequence[Buffer], results: Sequence[Buffer]) -> Definition:
        """What this scope's own builder has gathered."""
        outputs = [(f"{self.prefix}result{position}~copy", value) for position, value in enumerate(results)]
        function = self.graph.finish("body", params, outputs)
        return simplify(function, self.graph.fates).expand()

    def add(self, call: Call, site: Site) -> tuple[Buffer, ...]:
        for result in call.results:
            learnt = [size for size in result.shape if any(largest(var) >= OPEN for var in variables(size))]
            if any(largest(size) >= OPEN // 64 for size in learnt):
                raise Unbounded
            if result.type.max_bytes > MOST_BYTES:
                raise LimitExceeded(
                    f"{self._describe(site)}: its result can have shape {list(result.type.max_shape)}, and a tensor "
                    f"can take at most {MOST_BYTES} bytes. Lower the largest sizes in `dims`, `shapes` or `bounds`."
                )
        return self.graph.add(call)

    def _run(self, nodes: Sequence[Node], outputs: Sequence[str]) -> list[Buffer]:
        for position in needed_in_order(nodes, outputs, self.values):
            node = nodes[position]
            origins = () if self.caller else (self.model.origins[self.path, position],)
            results: Sequence[Buffer | Skipped]
            try:
                results = self._node(node, origins, position)
            except (Unsupported, Skipped) as error:
                if self.caller:
                    raise
                if isinstance(error, Unsupported):
                    self.model.refusals.update(dict.fromkeys(origins, str(error)))
                results = [Skipped()] * len(node.output)
            self.values.update({name: result for name, result in zip(node.output, results) if name})
        found = [self.lookup(name) for name in outputs]
        if None in found:
            raise InvalidModel(f"The output {outputs[found.index(None)]!r} is an input that was left out.")
        return list(filter(None, found))

    def _node(self, node: Node, origins: tuple[Origin, ...], position: int) -> Sequence[Buffer]:
        if reason := self._why_unknown(node):
            raise Unsupported(reason)
        inputs = [self.lookup(name) for name in node.input]
        for name in captured(node):
            self.lookup(name)
        named = max((count for count, name in enumerate(node.output, 1) if name), default=1)
        names = [self.name(name) or f"{self.prefix}~{position}.{n}" for n, name in enumerate(node.output[:named])]
        bounds = [self.model.bounds[name] for name in node.output if name in self.model.bounds]
        site = Site(node, inputs, names, origins, self.caller.bound if self.caller else min(bounds, default=None))
        try:
            results = self._call(site)
            if len(results) < len(names):
                raise Malformed(f"it has {len(names)} outputs, but the operator gives {len(results)}")
            return results
        except Malformed as error:
            if self.caller:
                raise
            types = ", ".join(str(operand.type) for operand in inputs if operand)
            raise InvalidModel(f"{self._describe(site)}: {error}. Its inputs are {types or 'none'}.") from None
        except Unbounded:
            if self.caller:
                raise
            name = next(filter(None, node.output))
            raise UnboundDims(
                f"{self._describe(site)}: the size of {name!r} depends on data. Give the largest that it can have, as "
                f'in "bounds": {{"{name}": 1000}}, or fix the inputs that decide it through `constants`.',
                tensors=[name],
                fix={"bounds": {name: 1000}},
            ) from None

    def _why_unknown(self, node: Node) -> str | None:
        op, opset = qualified(node.domain, node.op_type), self.opsets.get("", 0)
        if (op, node.overload) in self.model.functions:
            return None
        if op != node.op_type:
            return None if op in OPERATORS else f"the domain {node.domain!r} has no such operator that is taken"
        if not (schema := schema_of(op, opset)):
            return f"ONNX has no such operator in opset {opset}"
        if opset < FIRST_OPSET and schema.since_version != schema_of(op, FIRST_OPSET).since_version:  # type: ignore[union-attr]
            return f"opset {opset} is older than {FIRST_OPSET}; upgrade the model with onnx.version_converter"
        taken = op in OPERATORS or op in STRUCTURED or op == "Constant" or has_body(schema)
        return None if taken else "the operator is not among those that GET /v1/ops lists"

    def _call(self, site: Site) -> Sequence[Buffer]:
        node = site.node
        op, opset = qualified(node.domain, node.op_type), self.opsets.get(qualified(node.domain, "").rstrip("."), 1)
        if op not in OPERATORS and (op, node.overload) in self.model.functions:
            return self._compose(site, self.model.functions[op, node.overload])
        schema = schema_of(op, opset) if op == node.op_type else None
        if schema and op != "Constant":
            check_node(node, schema, opset, site.inputs)
        if op in STRUCTURED:
            return STRUCTURED[op](self, site)
        attributes = {str(each.name): attribute_value(each, self.model.folder) for each in node.attribute}
        if op == "Constant":
            self.graph.fates.update(dict.fromkeys(site.origins, Fate("folded", "It is a constant.")))
            return [self.graph.constant(site.names[0], constant_value(attributes))]
        if op not in OPERATORS:
            if not (schema and (body := function_body(node, schema, opset, site.inputs))):
                raise Unsupported("ONNX does not spell it out for these types and attributes")
            return self._compose(site, body)
        operands, options = arrange(
            OPERATORS[op],
            schema,
            site.inputs,
            attributes,
            {"opset": opset, "outputs": len(site.names), "dtypes": tuple(x and x.dtype for x in site.inputs)},
            known=lambda value: self.known.value(value, site.names[0], site.origins, site.bound),
            constant=lambda name, data: self.graph.constant(f"{site.names[0]}~{name}", data),
        )
        call = make_call(op, operands, options, site.names, site.origins, bound=site.bound, traced=self.graph.traced)
        return self.add(call, site)

    def _compose(self, site: Site, body: onnx.FunctionProto) -> Sequence[Buffer]:
        """One call, whose definition is the body."""
        node = site.node
        opsets = {**self.opsets, **opset_versions(body.opset_import)}
        inner = Importer(
            self.model, GraphBuilder(self.graph), opsets, outer=self, prefix=f"{site.names[0]}~", caller=site
        )
        inner.values.update(dict.fromkeys(body.input) | dict(zip(body.input, site.inputs)))
        attributes = {attribute.name: attribute for attribute in (*body.attribute_proto, *node.attribute)}
        wanted = [position for position, name in enumerate(node.output[: len(body.output)]) if name]
        nodes = [with_attributes(each, attributes) for each in body.node]
        results = inner._run(nodes, [body.output[position] for position in wanted])
        definition = inner.definition(list(filter(None, site.inputs)), results)
        options = {str(each.name): attribute_value(each, self.model.folder) for each in node.attribute}
        op, names = qualified(node.domain, node.op_type), [site.names[position] for position in wanted]
        call = replace(call_of(op, definition, site.inputs, options, names, site.origins), attrs={"composite": op})
        found = dict(zip(wanted, self.add(call, site)))
        return [found.get(position, found[wanted[0]]) for position in range(wanted[-1] + 1)]

    def _describe(self, site: Site) -> str:
        return str(site.origins[0]) if site.origins else f"{site.node.op_type} in a function"


def opset_versions(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}
