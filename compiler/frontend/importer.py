"""Turns the nodes of a graph, a subgraph or a function's body into calls.

A node that cannot be compiled does not stop the import. It is noted, what depends on it is skipped, and the rest
goes on, so that one error can list every such node.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx

from compiler.errors import InvalidModel, LimitExceeded
from compiler.frontend import schemas
from compiler.frontend.arguments import attribute_value, bind_arguments, constant_value
from compiler.frontend.constant_limits import require_room
from compiler.frontend.control.alternatives import MOST_CONDITIONS, Alternatives, Splitter, Undecided
from compiler.frontend.control.assumptions import Assumptions
from compiler.frontend.expansion import Expansion, FunctionKey, require_shallow
from compiler.frontend.external import DataFiles
from compiler.frontend.files import read_tensor, subgraphs
from compiler.frontend.known import shape_value, with_checked_bound
from compiler.frontend.nodes import Node, needed_in_order, qualified
from compiler.frontend.ports.relations import Relations
from compiler.frontend.site import Site, Skipped, Value, described, flattened, names_for, regrouped
from compiler.ir.expr import TRUE, Buffer, Expr, Load, same
from compiler.ir.graph import Call, Fate
from compiler.ir.origins import Origin, Place, inner_path
from compiler.ir.sizes import Dim, largest, variables
from compiler.ir.steps import Definition, Require
from compiler.ir.tensor import Malformed, Unsupported, copy, require, trace
from compiler.ir.traverse import find, renaming
from compiler.limits import RANK
from compiler.ops import OPERATORS, make_call
from compiler.ops.registry import Define, Operator, call_of
from compiler.ops.shaping import reshaped
from compiler.transform import GraphBuilder, simplify


@dataclass
class Model:
    """What all the graphs of one model share."""

    files: DataFiles
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    expansion: Expansion
    origins: Mapping[Place, Origin]
    bounds: Mapping[str, int]
    input_dims: frozenset[Dim]
    relations: Relations
    refusals: dict[Origin, str] = field(default_factory=dict)


Structured = Callable[["Importer", Site], Sequence[Value]]

STRUCTURED: dict[str, Structured] = {}
"""The importers of operators that hold subgraphs or handle sequences, and so cannot be defined by tensors alone."""


def structured(op: str) -> Callable[[Structured], Structured]:
    """A decorator that registers a function in `STRUCTURED` as the importer of `op`."""
    return lambda define: STRUCTURED.setdefault(op, define)


@dataclass(eq=False)
class Importer:
    """Imports one scope of names. The nodes of a function's body are reported under the node that is its `caller`."""

    model: Model
    graph: GraphBuilder
    opsets: Mapping[str, int]
    values: ChainMap[str, Value | Unsupported | Skipped | Alternatives] = field(default_factory=ChainMap)
    prefix: str = ""
    path: str | None = None
    caller: Site | None = None
    depth: int = 0
    enclosing: tuple[Sequence[Node], ...] = ()
    """The nodes of this graph, and of each graph around it."""
    assumed: Assumptions = field(default_factory=Assumptions)
    """What holds of the sizes in every run that gets here."""
    splits_left: int = MOST_CONDITIONS
    """How many more conditions may split the import into cases, as `alternatives` describes."""
    is_case: bool = False
    """Whether the scope imports one such case."""
    passes_on_cases: bool = False
    """Whether an output whose rank varies splits the node that holds this graph, in place of failing some runs."""

    def __post_init__(self) -> None:
        require_shallow(self.depth)

    def name(self, name: str) -> str:
        """Makes a name of this scope unique in the module. A single `~` marks the compiler's own names."""
        return self.prefix + str(name).replace("~", "~~")

    def with_own_builder(self) -> Importer:
        """This scope with an empty builder, to gather the calls that will become the definition of one call."""
        return replace(self, graph=GraphBuilder(self.graph))

    def run(self, body: onnx.GraphProto) -> list[Value]:
        """Imports a graph whose inputs are in `values`, and returns its outputs."""
        weights = {each.name: each for each in body.initializer} | {s.values.name: s for s in body.sparse_initializer}
        for name, tensor in weights.items():
            if name not in self.values.maps[0]:
                try:
                    self.values[name] = self.graph.constant(self.name(name), read_tensor(tensor, self.model.files))
                except Unsupported as error:
                    self.values[name] = Unsupported(f"in its input {name!r}, {error}")
        return self._import_nodes(body.node, [value.name for value in body.output])

    def run_subgraph(
        self,
        site: Site,
        attribute: str,
        arguments: Sequence[Value] = (),
        trip: str = "",
        *,
        passes_on_cases: bool = False,
    ) -> list[Value]:
        """Imports a subgraph into this scope's builder. `trip` keeps the names of repeated imports apart."""
        body = site.subgraph(attribute)
        if len(body.input) != len(arguments):
            raise Malformed(f"its {attribute} must have {len(arguments)} inputs, but has {len(body.input)}")
        path = inner_path(site.origins[0].place, attribute) if site.origins else None
        prefix = f"{site.names[0]}~{attribute}{trip}~"
        values = self.values.new_child({value.name: given for value, given in zip(body.input, arguments)})
        return replace(
            self, values=values, prefix=prefix, path=path, depth=self.depth + 1, passes_on_cases=passes_on_cases
        ).run(body)

    def definition(self, params: Sequence[Buffer], results: Sequence[Buffer], label: str) -> Definition:
        """The builder's calls as one definition, which takes `params` and then the outer values that they read."""
        outputs = [(f"{label}~result{position}", value) for position, value in enumerate(results)]
        function = simplify(self.graph.finish("body", params, outputs), self.graph.fates)
        constants = {x: data for x, data in function.constants.items() if not self.graph.inherits(x)}
        outside = [x for x in function.consumers if x not in function.producers and x not in constants]
        return replace(function, inputs=tuple(dict.fromkeys([*params, *outside])), constants=constants).expand()

    def attributes(self, site: Site) -> dict[str, Any]:
        plain = (each for each in site.node.attribute if each.type != each.GRAPH)
        return {str(each.name): attribute_value(each, self.model.files) for each in plain}

    def value_of(self, site: Site, tensor: Buffer, role: str) -> Any:
        """The numbers or sizes in a tensor that decides a shape. `role` is the input's name in ONNX."""
        if role != "split" and largest(tensor.size) > 2 * RANK.most:  # Pads has two entries for each axis.
            raise RANK.exceeded(f"{site} has {largest(tensor.size):,} entries in its input {role!r}")
        return shape_value(self.graph, tensor, site, site.bound, role)

    def decide(self, condition: Expr, site: Site) -> bool | None:
        """Returns whether a condition on sizes holds in the case that is being imported. If there is no such case yet,
        it raises `Undecided`. It returns None for a condition that the import cannot be split by."""
        if find(condition, Load):
            return None
        holds = self.assumed.truth_of(condition)
        # A size that a case computes from data does not exist yet when a run chooses among the cases.
        is_available = not self.is_case or condition.variables <= self.model.input_dims
        if holds is None and is_available and self.splits_left > 0:
            raise Undecided(condition, site.origins)
        return holds

    def add(self, call: Call, site: Site | None = None) -> tuple[Buffer, ...]:
        """Adds a call to the graph, after checking that its tensors are within the limits."""
        for buffer in (*call.results, *call.definition.buffers):
            require_room(buffer.type, str(site) if site else call.label)
        for step in call.definition.steps if self.is_case else ():
            if isinstance(step, Require) and self.assumed.truth_of(step.value) is False:
                raise Malformed(step.message)
        if self.graph.is_outermost:
            self.model.relations.note(call)
        return self.graph.add(call)

    def checked(self, x: Buffer, checks: Mapping[Expr, str], name: str, origins: tuple[Origin, ...]) -> Buffer:
        """Returns `x` as the result of a call that requires the conditions, each of which has a message."""

        def define(given: Buffer) -> Buffer:
            for condition, message in checks.items():
                require(condition, message)
            return copy(given)

        if all(condition is TRUE for condition in checks):
            return x
        return self.add(call_of("Require", trace(define, [x.type]), [x], {}, [name], origins))[0]

    def define(
        self, site: Site, define: Define, operands: Sequence[Buffer], names: Sequence[str] | None = None
    ) -> tuple[Buffer, ...]:
        """Traces `define`, and adds it as the call for a node whose operator has no registered definition."""
        definition = trace(define, [x.type for x in operands], label=site.names[0])
        return self.add(call_of(site.node.op_type, definition, operands, {}, names or site.names, site.origins), site)

    def lookup(self, name: str) -> Value:
        value = self.values[name] if name else None
        if isinstance(value, Exception):
            raise value
        assert not isinstance(value, Alternatives), "a node is imported for one case at a time"
        return value

    def _import_nodes(self, nodes: Sequence[Node], outputs: Sequence[str]) -> list[Value]:
        if again := [name for node in nodes for name in node.output if name in self.values.maps[0]]:
            raise InvalidModel(f"{again[0]!r} is given by a node, but is already an input or a weight. Rename one.")
        self.model.expansion.count_imported(max(len(nodes), 1))
        self.enclosing, order = (*self.enclosing, nodes), needed_in_order(nodes, outputs, self.values)
        splitter = Splitter(self, [nodes[position] for position in order], outputs)
        for position in order:
            node = nodes[position]
            if self.caller:
                run = partial(Importer._import_function_node, node=node, position=position, caller=self.caller)
                results = splitter.results(node, (), run)
            else:
                origin = self.model.origins[self.path, position]
                results = splitter.results(node, (origin,), partial(Importer._import_node, node=node, origin=origin))
            self.values.update({name: result for name, result in zip(node.output, results) if name})
        splitter.settle_outputs()
        return list(map(self.lookup, outputs))

    def _import_function_node(self, node: Node, position: int, caller: Site) -> Sequence[Value]:
        try:
            return self._checked_results(self._site(node, position, (), [caller.bound] * len(node.output)))
        except (Malformed, Unsupported) as error:
            raise type(error)(f"at {qualified(node.domain, node.op_type)} in its body, {error}") from None

    def _import_node(self, node: Node, origin: Origin) -> Sequence[Value | Skipped]:
        """Imports a node of the model. If it cannot be compiled, that is noted, and its results are `Skipped`."""
        try:
            site = self._site(node, origin.index, (origin,), list(map(self.model.bounds.get, node.output)))
            return [self._bounded(y, bound, origin) for y, bound in zip(self._checked_results(site), site.bounds)]
        except Unsupported as error:
            self.model.refusals[origin] = str(error)
        except Skipped:
            pass
        except Malformed as error:
            types = ", ".join(described(self.lookup(name)) for name in node.input)
            raise InvalidModel(f"{origin}: {error}. Its inputs are {types or 'none'}.") from None
        except OverflowError:
            detail = f"{origin}: its sizes or attributes give a number beyond 64 bits. Lower them."
            raise LimitExceeded(detail) from None
        self._refuse_unknown_in_subgraphs(node, origin)
        return [Skipped()] * len(node.output)

    def _bounded(self, value: Value, bound: int | None, origin: Origin) -> Value:
        """Enforces the spec's bound on a result. A product of sizes, as in Tile, can exceed it when no factor does."""
        if bound is None or not isinstance(value, Buffer):
            return value
        loose = [size for size in value.shape if largest(size) > bound and variables(size) - self.model.input_dims]
        return with_checked_bound(self.graph, value, loose, bound, origin) if loose else value

    def _refuse_unknown_in_subgraphs(self, node: Node, origin: Origin) -> None:
        """Notes the unknown operators inside a node that was not imported, which needs none of their types."""
        for attribute, body in subgraphs(node):
            for position, inner in enumerate(body.node):
                place = self.model.origins[inner_path(origin.place, attribute), position]
                if reason := self._why_unknown(inner):
                    self.model.refusals.setdefault(place, reason)
                self._refuse_unknown_in_subgraphs(inner, place)

    def _why_unknown(self, node: Node) -> str | None:
        is_local = (qualified(node.domain, node.op_type), node.overload) in self.model.functions
        return None if is_local else schemas.why_unknown(node, self.opsets.get("", 0))

    def _site(self, node: Node, position: int, origins: tuple[Origin, ...], bounds: Sequence[int | None]) -> Site:
        if reason := self._why_unknown(node):
            raise Unsupported(reason)
        named = max(count for count, name in enumerate(node.output, 1) if name)
        names = [self.name(x) if x else f"{self.prefix}~{position}.{n}" for n, x in enumerate(node.output[:named])]
        return Site(node, list(map(self.lookup, node.input)), names, origins, bounds)

    def _checked_results(self, site: Site) -> Sequence[Value]:
        results = self._dispatch(site)
        if len(results) < len(site.names):
            raise Malformed(f"it has {len(site.names)} outputs, but the operator gives {len(results)}")
        return results

    def _dispatch(self, site: Site) -> Sequence[Value]:
        node = site.node
        op, opset = qualified(node.domain, node.op_type), self.opsets.get(qualified(node.domain, "").rstrip("."), 1)
        if op not in OPERATORS and (op, node.overload) in self.model.functions:
            return self._call_function(site, self.model.functions[op, node.overload])
        if schema := schemas.schema_of(op, opset) if op == node.op_type else None:
            schemas.check_form(node, schema)
        schemas.check_attributes(node)
        if op == "Identity" and not isinstance(site.arguments[0], Buffer):
            return site.arguments
        if op in STRUCTURED:
            return STRUCTURED[op](self, site)
        if schema:
            schemas.check_types(schema, site.inputs)
        if op not in OPERATORS:
            if not (schema and (body := schemas.function_body(node, schema, opset, site.inputs))):
                raise Unsupported("ONNX does not spell it out for these types and attributes")
            return self._call_function(site, body)
        operands, options = bind_arguments(
            OPERATORS[op],
            schema,
            site.inputs,
            self.attributes(site),
            {"opset": opset, "outputs": len(site.names), "dtypes": tuple(x and x.dtype for x in site.inputs)},
            known=lambda value, role: self.value_of(site, value, role),
            constant=lambda name, data: self.graph.constant(f"{site.names[0]}~{name}", data),
        )
        if op == "Squeeze" and options.get("axes") in (None, ()):
            operands = [x and self._with_plain_ones(x, site) for x in operands]
        if data := _loaded_by(options):
            return self._with_data_options(site, OPERATORS[op], operands, options, data)
        call = make_call(op, operands, options, site.names, site.origins, bound=site.bound, traced=self.graph.traced)
        return self.add(call, site)

    def _with_plain_ones(self, x: Buffer, site: Site) -> Buffer:
        """Returns `x` with a plain 1 for each size that is 1 in the case that is being imported."""
        shape = tuple(1 if self.decide(same(size, 1), site) else size for size in x.shape)
        if shape == x.shape:
            return x
        return self.define(site, partial(reshaped, shape=shape), [x], [f"{site.names[0]}~ones"])[0]

    def _with_data_options(
        self, site: Site, op: Operator, operands: Sequence[Buffer | None], options: dict[str, Any], data: list[Buffer]
    ) -> Sequence[Value]:
        """Adds a call whose options load floats from the tensors in `data`, which become further operands."""

        def define(*xs: Buffer | None) -> Sequence[Buffer]:
            rename = renaming({x: param for x, param in zip(data, xs[len(operands) :]) if param}).expr
            return op.apply(xs[: len(operands)], {name: _map_exprs(rename, value) for name, value in options.items()})

        given = [*operands, *data]
        definition = trace(define, [x.type if x else None for x in given], label=site.names[0], bound=site.bound)
        return self.add(call_of(op.name, definition, given, {}, site.names, site.origins), site)

    def _call_function(self, site: Site, body: onnx.FunctionProto) -> Sequence[Value]:
        """Imports a function's body as the definition of one call. Results that are constants or formulas stay so."""
        node, label = site.node, site.names[0]
        if len(node.input) > len(body.input):
            raise Malformed(f"it has {len(node.input)} inputs, but the function takes {len(body.input)}")
        opsets = {**self.opsets, **schemas.opset_versions(body.opset_import)}
        inner = replace(self.with_own_builder(), opsets=opsets, values=ChainMap(), prefix=f"{label}~f~", path=None)
        inner = replace(inner, caller=site, depth=self.depth + 1, passes_on_cases=True)
        inner.values.update(dict.fromkeys(body.input) | dict(zip(body.input, site.arguments)))
        attributes = {attribute.name: attribute for attribute in (*body.attribute_proto, *node.attribute)}
        wanted = [output if name else "" for output, name in zip(body.output, node.output)]
        nodes = [schemas.with_attributes(each, attributes) for each in body.node]
        if subgraphs(node):  # The body may use a graph attribute many times, and pass it to other functions.
            self.model.expansion.check_inlined(nodes, inner.depth)
        values = inner._import_nodes(nodes, wanted)
        if not (results := flattened(values)):
            return values
        definition = inner.definition(flattened(site.arguments), results, label)
        op, names = qualified(node.domain, node.op_type), names_for(values, site.names)
        call = call_of(op, definition, definition.params, self.attributes(site), names, site.origins)
        added = self.add(call, site)
        return regrouped((self.graph.adopt(y, inner.graph, source) for y, source in zip(added, results)), values)


def _loaded_by(options: Mapping[str, Any]) -> list[Buffer]:
    values = (each for value in options.values() for each in (value if isinstance(value, tuple) else [value]))
    return list(dict.fromkeys(each.buffer for each in values if isinstance(each, Load)))


def _map_exprs(change: Callable[[Expr], Expr], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_map_exprs(change, each) for each in value)
    return change(value) if isinstance(value, Expr) else value


@structured("Constant")
def _constant(scope: Importer, site: Site) -> Sequence[Value]:
    scope.graph.fates.update(dict.fromkeys(site.origins, Fate("folded", "It is a constant.")))
    return [scope.graph.constant(site.names[0], constant_value(scope.attributes(site)))]
