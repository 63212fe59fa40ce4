"""Runs the oracle one node at a time. onnxruntime gets each node as a model, and control flow is followed here.

That is slower than one session, but lets verification do what a session cannot: start from any inner values, compute
in float64, disturb each rounding, draw the library's random numbers, and see which branches are taken.

As in the library, a float16 or bfloat16 value is held in float32 between nodes, and is rounded only by a Cast.
"""

from collections import ChainMap
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat, starmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import attributes_of
from compiler.frontend.ports.labels import ZIP_MAP, number_labels
from compiler.ir.dtypes import Array, DType
from compiler.ir.evaluate import evaluate
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ops import make_call
from compiler.verify.model_analysis import Arm, ModelFacts
from compiler.verify.oracle import classical
from compiler.verify.oracle.answers import Refused, Session, Tensors, Unrunnable, open_node, raising
from compiler.verify.oracle.graphs import Graph, Node, Opsets, main_graph
from compiler.verify.oracle.noise import Noise
from compiler.verify.oracle.precise import Apply, precisely
from compiler.verify.oracle.unspecified import with_other_choices, with_unwritten_zeroed

Value = Any
"""An array, or a list of them for a sequence."""

_InputType = tuple[str, bool, np.dtype[Any]]  # An input's name, whether it is a sequence, and its element type.

_HEAVY = ("Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits", "QLinearConv")


class _Half(np.ndarray[Any, Any]):
    """A float32 array that stands for a float16 tensor of the model."""

    stands_for = DType.FLOAT16


class _Bfloat(_Half):
    stands_for = DType.BFLOAT16


_HALVES: Mapping[str | None, type[_Half]] = {kind.stands_for: kind for kind in (_Half, _Bfloat)}


class _Sequence(list[Array]):
    """An ONNX sequence, which knows the type of its items even when it has none."""

    def __init__(self, items: Iterable[Array], dtype: Any) -> None:
        super().__init__(items)
        self.dtype: np.dtype[Any] = np.dtype(dtype)


@dataclass
class Run:
    """The settings of one run. If it `is_precise`, it uses float64 where onnxruntime's float32 is known to be poor.
    `arms` collects the branches that the run takes."""

    is_precise: bool = True
    noise: Noise | None = None
    arms: set[Arm] = field(default_factory=set)


class Nodewise:
    """`nodes` are those of the main graph, and `weights` the names of its tensors that are the same in every run."""

    def __init__(self, model: Path, facts: ModelFacts) -> None:
        self._folder, self.facts = model.absolute().parent, facts
        self._proto = onnx.load(model, format="protobuf", load_external_data=False)
        number_labels(self._proto)  # Strings then pass between the nodes as numbers, as in the library.
        self._graph = main_graph(self._proto)
        self._sessions: dict[Hashable, Session | Refused] = {}
        self.nodes, self.weights = self._graph.nodes, {*self._graph.weights, *facts.constants}
        self._positions = {name: n for n, node in enumerate(self.nodes) for name in node.origin.outputs if name}

    def position(self, name: str) -> int:
        """Returns the index in `nodes` of the node that gives the tensor, or -1 for an input or a weight."""
        return self._positions.get(name, -1)

    def needed(self, names: Iterable[str], known: Collection[str] = ()) -> list[Node]:
        """Returns the nodes that compute the tensors `names` from the `known` tensors, in order."""
        found: set[int] = set()
        pending = list(names)
        while pending:
            if (position := self.position(pending.pop())) >= 0 and position not in found:
                found.add(position)
                pending += (name for name in self.nodes[position].reads if name not in known)
        return [self.nodes[position] for position in sorted(found)]

    def outputs(self, feeds: Tensors, names: Sequence[str], run: Run) -> dict[str, Array]:
        """Runs the model, and returns the tensors `names` in their declared types. Raises `Refused`."""
        values = self.compute(self.needed(names), {name: widened(x) for name, x in feeds.items()}, names, run)
        return {name: declared(value) for name, value in values.items()}

    def compute(self, nodes: Sequence[Node], given: Mapping[str, Value], names: Sequence[str], run: Run) -> Tensors:
        """Runs `nodes` on the `given` values, and returns the tensors `names`, still `widened`. Raises `Refused`."""
        fixed = {name: widened(x) for name, x in self.facts.constants.items()}
        with np.errstate(all="ignore"):
            values = self._run_nodes(nodes, ChainMap[str, Any]({}, dict(given), fixed, self._graph.weights), names, run)
        return dict(zip(names, values))

    def _run_nodes(
        self, nodes: Sequence[Node], scope: ChainMap[str, Any], names: Sequence[str], run: Run
    ) -> list[Value]:
        """Runs the nodes in `scope`, and returns the values `names`. Other values are freed after their last reader."""
        last_readers = {name: node for node in nodes for name in (*node.origin.outputs, *node.reads)}
        own, wanted = scope.maps[0], set(names)
        for node in nodes:
            own.update((name, y) for name, y in zip(node.origin.outputs, self._results(node, scope, run)) if name)
            for name in (*node.origin.outputs, *node.reads):
                if last_readers[name] is node and name not in wanted:
                    own.pop(name, None)
        return [self._read(scope, name) for name in names]

    def _read(self, scope: Mapping[str, Any], name: str) -> Value:
        value = scope[name] if name else None
        if isinstance(value, onnx.SparseTensorProto):
            return widened(
                self._run_alone(helper.make_node("Constant", [], ["y"], sparse_value=value), (("", 13),), {})[0]
            )
        return (
            widened(numpy_helper.to_array(value, str(self._folder))) if isinstance(value, onnx.TensorProto) else value
        )

    def _results(self, node: Node, scope: ChainMap[str, Any], run: Run) -> Sequence[Value]:
        """Runs one node. Functions, control flow and optional values are handled here, and the rest by `_computed`."""
        op, operands = node.origin.op, [self._read(scope, name) for name in node.origin.inputs]
        if node.function:
            return self._body(node.function, [*operands, *[None] * len(node.function.inputs)], ChainMap(), run)
        if op == "If":
            branch = "then_branch" if operands[0].item() else "else_branch"
            run.arms.add(Arm(node.place, branch, node.inside))
            return self._body(node.bodies[branch], [], scope, run)
        if op == "Loop" and (results := self._loop(node, operands, scope, run)):
            return results
        if op == "Scan" and (results := self._scan(node, operands, scope, run)):
            return results
        if node.bodies:
            feeds = {name: declared(self._read(scope, name)) for name in node.reads}
            return [widened(y) for y in self._run_alone(node.proto, node.opsets, feeds)]
        if op.startswith("Optional") or (op == "Identity" and operands[0] is None):
            (value, *_) = *operands, None  # An optional value is its content, or None.
            return [np.array(value is not None) if op == "OptionalHasElement" else value]
        if op == ZIP_MAP:
            return [np.atleast_2d(operands[0])]
        return self._computed(node, operands, run)

    def _computed(self, node: Node, operands: list[Value], run: Run) -> Sequence[Value]:
        """Computes a node without subgraphs, with the precision and the noise that `run` asks for."""
        op, noise = node.origin.op, run.noise
        if op == "CastLike" and isinstance(operands[1], _Half):
            operands[1] = declared(operands[1])
        half = None if op in ("Cast", "CastLike") else next(filter(None, map(_half_type, operands)), None)
        apply: Apply = partial(self._apply, node)
        if node.origin.path is None and node.origin.index in self.facts.draws:
            apply = partial(_library_draws, self.facts.draws[node.origin.index])
        elif run.is_precise:
            apply = partial(precisely, node.proto, apply=apply)
        if not noise:
            return [widened(y, half) for y in apply(operands)]
        if classical.is_classical(node):
            return [widened(y, half) for y in classical.with_noise(node, operands, apply, noise)]
        results = with_other_choices(op, noise.on_operands(op, node.place, operands), apply, is_upward=noise.is_upward)
        return noise.on_results(op, node.place, [widened(y, half) for y in results])

    def _body(self, graph: Graph, arguments: Sequence[Value], scope: ChainMap[str, Any], run: Run) -> list[Value]:
        inner = scope.new_child(graph.weights | dict(zip(graph.inputs, arguments))).new_child()
        return self._run_nodes(graph.nodes, inner, graph.outputs, run)

    def _loop(self, node: Node, operands: Sequence[Value], scope: ChainMap[str, Any], run: Run) -> Sequence[Value]:
        """Runs a Loop. It returns nothing for zero trips, since only onnxruntime knows the stacked outputs' types."""
        most, going, *state = [*operands, None, None][: max(len(operands), 2)]
        going, trips = np.array(True) if going is None else going, list[Sequence[Value]]()
        while going.item() and (most is None or len(trips) < most.item()):
            going, *results = self._body(node.bodies["body"], [np.array(len(trips)), going, *state], scope, run)
            state = results[: len(state)]
            trips.append(results[len(state) :])
        return [*state, *map(_stacked, zip(*trips))] if trips else []

    def _scan(self, node: Node, operands: Sequence[Value], scope: ChainMap[str, Any], run: Run) -> Sequence[Value]:
        """Runs a Scan. It returns nothing for zero trips or opset 8's batched form, which are left to onnxruntime."""
        if dict(node.opsets).get("", 0) < 9:
            return []
        options = attributes_of(node.proto)

        def settings(side: str) -> Iterator[tuple[int, int]]:
            """Yields each scanned tensor's axis, and the step along that axis."""
            axes, turns = (options.get(f"scan_{side}_{name}") or repeat(0) for name in ("axes", "directions"))
            return ((axis, -1 if turn else 1) for axis, turn in zip(axes, turns))

        count = len(operands) - options["num_scan_inputs"]
        state, trips = list(operands[:count]), list[Sequence[Value]]()
        scanned = [np.moveaxis(x, axis, 0)[::step] for x, (axis, step) in zip(operands[count:], settings("input"))]
        for trip in range(len(scanned[0])):
            results = self._body(node.bodies["body"], [*state, *(x[trip, ...] for x in scanned)], scope, run)
            state = results[:count]
            trips.append(results[count:])
        stacks = [_stacked(each[::step], axis) for each, (axis, step) in zip(zip(*trips), settings("output"))]
        return [*state, *stacks] if trips else []

    def _apply(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        """Runs the node with its tensors named by position, so that nodes which are alike share a session."""
        inputs = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
        outputs = [name and f"y{n}" for n, name in enumerate(node.proto.output)]
        plain = helper.make_node(node.proto.op_type, inputs, outputs, domain=node.proto.domain)
        # An unsorted TopK may give any order, and the library's is the sorted one.
        plain.attribute.extend(x for x in node.proto.attribute if (node.origin.op, x.name) != ("TopK", "sorted"))
        results = self._run_alone(plain, node.opsets, {name: x for name, x in zip(inputs, operands) if name})
        return with_unwritten_zeroed(plain, operands, results)

    def _run_alone(self, node: onnx.NodeProto, opsets: Opsets, feeds: Mapping[str, Value]) -> Sequence[Value]:
        """Runs the node as a model of its own, in a session that is kept for nodes like it."""
        types = tuple((name, isinstance(x, list), x.dtype) for name, x in feeds.items())
        key = node.SerializeToString(), opsets, types
        if (session := self._sessions.get(key)) is None:
            session = self._open(node, opsets, types)
            if node.op_type != "Constant" or node.ByteSize() < 1 << 12:  # A weight would be held a second time.
                self._sessions[key] = session
        if isinstance(session, Refused):
            raise Unrunnable(*session.args)
        with raising(Refused):
            plain: dict[str, Any] = {
                name: list(map(np.asarray, x)) if isinstance(x, list) else np.asarray(x) for name, x in feeds.items()
            }
            results = iter(session(list(filter(None, node.output)), plain))
        return [_typed(next(results), node, types) if name else None for name in node.output]

    def _open(self, node: onnx.NodeProto, opsets: Opsets, types: Sequence[_InputType]) -> Session | Refused:
        def declaration(name: str, is_sequence: bool, dtype: np.dtype[Any]) -> onnx.ValueInfoProto:
            make = helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
            return make(name, helper.np_dtype_to_tensor_dtype(dtype), None)

        inputs, outputs = [declaration(*each) for each in types], filter(None, node.output)
        graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
        imports = list(starmap(helper.make_opsetid, opsets))
        model = helper.make_model(graph, ir_version=max(self._proto.ir_version, 4), opset_imports=imports)
        if subgraphs(node):
            model.functions.extend(self._proto.functions)
        try:
            with raising(Refused):
                return open_node(model, self._folder, is_heavy=node.op_type in _HEAVY)
        except Refused as refusal:
            return Refused(f"{node.op_type} cannot be run alone. {refusal}")


def widened(value: Value, half: DType | None = None) -> Value:
    """Returns the value as it passes between nodes, with 16-bit floats widened. Float32 is marked as a `half` too."""
    if isinstance(value, _Sequence):
        dtype = np.float32 if value.dtype.name in _HALVES else value.dtype
        return _Sequence([widened(item, half) for item in value], dtype)
    if value is not None and (kind := _HALVES.get(half if value.dtype == np.float32 else value.dtype.name)):
        return np.asarray(value, np.float32).view(kind)
    return value


def declared(value: Value) -> Value:
    """Returns the value in the type that the model declares for it, which undoes `widened`."""
    if isinstance(value, _Sequence):
        return _Sequence(list(map(declared, value)), _half_type(value) or value.dtype)
    with np.errstate(over="ignore"):
        return np.asarray(value, _half_type(value))


def _half_type(value: Value) -> DType | None:
    """Returns the type of 16 bits that a widened value stands for, or None for any other value."""
    return next((x.stands_for for x in (value if isinstance(value, list) else [value]) if isinstance(x, _Half)), None)


def _stacked(items: Sequence[Array], axis: int = 0) -> Array:
    stack: Array = widened(np.stack(items, axis), _half_type(items[0]))
    return stack


def _typed(result: Any, node: onnx.NodeProto, operands: Sequence[_InputType]) -> Value:
    """Wraps a session's result. An empty sequence gets the first operand's type, or else that of the node's `dtype`."""
    if not isinstance(result, list):
        return np.asarray(result)
    code = next((each.i for each in node.attribute if each.name == "dtype"), onnx.TensorProto.FLOAT)
    dtype = result[0].dtype if result else operands[0][2] if operands else helper.tensor_dtype_to_np_dtype(code)
    return _Sequence(result, dtype)


def _library_draws(call: Call, operands: Sequence[Value]) -> list[Array]:
    """Returns the random numbers that the library draws in a context's first run. The result's name seeds them."""
    arrays = [None if x is None else np.asarray(x) for x in operands[: len(call.operands)]]
    given = [None if x is None else Buffer("x", DType(x.dtype.name), x.shape) for x in arrays]
    definition = make_call(call.op, given, call.options, [y.name for y in call.results]).definition
    return evaluate(definition, dict(zip(definition.params, (x for x in arrays if x is not None))))
