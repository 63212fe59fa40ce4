"""Applies the spec's `generate`, by adding ordinary nodes to a decoder's graph. The oracle is given the same graph.

    input_ids, attention_mask, position_ids, cache    ->    logits of every position, cache
    input_ids, cache                                  ->    logits of the last position, cache

The new nodes go after the model's own, which so keep their numbers. Lowering moves the final Slice up the graph.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compiler.errors import InvalidSpec, did_you_mean
from compiler.frontend.ports.context_length import context_length
from compiler.frontend.ports.state import fed_inputs, matches, pair_state
from compiler.frontend.schemas import opset_versions
from compiler.ir.expr import Expr, non_negative
from compiler.ir.sizes import Shape, bounds, is_unbounded, largest
from compiler.ir.types import Signature
from compiler.spec import Range, Spec
from compiler.spec.request import Generate

_CACHES = {"past_key_values*": "present*", "past*": "present*", "*past*": "*present*"}
_HAS_CACHE = "use_cache_branch"  # Optimum's merged decoders have this input.
_LEAST_OPSET = 11


class Generator(NamedTuple):
    """`spec` has gained the state and the sizes. The input `ids` has the new tokens, and `axis` of the input `cache`
    the earlier ones. Together they may be at most `context`."""

    spec: Spec
    ids: str
    cache: str
    axis: int
    context: int | None

    def checks(self, shapes: Mapping[str, Shape]) -> dict[Expr, str]:
        """What each run requires of the inputs' shapes, with the message for a run that fails it."""
        past = shapes[self.cache][self.axis]
        if (least := bounds(past)[0]) > 0:
            advice = "Export the model with a cache that grows, and give its length no `min`."
            raise InvalidSpec(f"generate: the cache must begin empty, but has at least {least} positions. {advice}")
        if self.context is None:
            return {}
        room = self.context - shapes[self.ids][1] - past
        return {non_negative(room): f"the context is full: it has {self.context} positions"}

    def most_tokens(self, signature: Signature) -> int | None:
        """The length that a sequence can always reach. A maximum on the cache may leave less than the `context`."""
        past = next(port.type.shape[self.axis] for port in signature.inputs if port.name == self.cache)
        limits = self.context, None if is_unbounded(past) else largest(past) + 1
        return min((limit for limit in limits if limit is not None), default=None)


def make_generator(model: onnx.ModelProto, spec: Spec) -> Generator:
    """Changes the model in place."""
    graph, names = model.graph, spec.generate
    assert names
    if (opset := opset_versions(model.opset_import).get("", 0)) < _LEAST_OPSET:
        raise InvalidSpec(f"generate: the model has opset {opset}. Export it for opset {_LEAST_OPSET} or later.")
    fed = fed_inputs(graph, spec.constants)
    inputs, outputs = {x.name: x for x in graph.input if x.name in fed}, {y.name: y for y in graph.output}
    ids, logits = _port(inputs, names, "input_ids", rank=2), _port(outputs, names, "logits", rank=3)
    state = pair_state(graph, spec.state, spec.constants) or _find_cache(fed, outputs)
    made = [inputs[name] for name in (names.attention_mask, names.position_ids, _HAS_CACHE) if name in inputs]
    if others := [name for name in fed if name not in (ids.name, *state, *(x.name for x in made))]:
        advice = "Name it in `generate` or `state`, or fix it through `constants`."
        raise InvalidSpec(f"generate: nothing would feed the input {others[0]!r}. {advice}")
    if not state:
        raise InvalidSpec("generate: the model has no cache. Export it with its past, or name the cache in `state`.")
    context = context_length(graph, names) if names.context is None else names.context

    _let_caches_grow(graph)
    nodes = _Nodes(graph)
    cache, axis = _growing_axis({x: outputs[y] for x, y in state.items()}, inputs)
    _make_inputs(nodes, names, made, cache, axis)
    _keep_last_position(nodes, logits)
    for port in made:
        graph.input.remove(port)
    for name in outputs.keys() - {logits.name, *state.values()}:
        graph.output.remove(outputs[name])
    dims = {**_default_dims(ids, spec), **spec.dims}
    return Generator(spec.model_copy(update={"state": state, "dims": dims}), ids.name, cache, axis, context)


def _port(ports: Mapping[str, onnx.ValueInfoProto], names: Generate, role: str, rank: int) -> onnx.ValueInfoProto:
    if (name := getattr(names, role)) not in ports:
        advice = f'Name it as "generate": {{"{role}": NAME}}. {did_you_mean(name, ports)}'
        raise InvalidSpec(f"generate: the model has no {name!r}. {advice}")
    if len(_axes(ports[name])) not in (0, rank):
        raise InvalidSpec(f"generate: {name!r} must have rank {rank}, and begin with a batch and a sequence.")
    return ports[name]


def _axes(port: onnx.ValueInfoProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    return list(port.type.tensor_type.shape.dim)


def _find_cache(inputs: Sequence[str], outputs: Mapping[str, object]) -> dict[str, str]:
    found = {
        past: present for names in _CACHES.items() for past, present in matches(*names, inputs) if present in outputs
    }
    return {name: found[name] for name in inputs if name in found}


def _let_caches_grow(graph: onnx.GraphProto) -> None:
    """A sliding cache is copied in every step. One that grows in place is not, and gives the same logits."""
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        for attribute in (each for each in node.attribute if each.name == "sliding_window_cache"):
            attribute.i = 0


def _growing_axis(
    state: Mapping[str, onnx.ValueInfoProto], inputs: Mapping[str, onnx.ValueInfoProto]
) -> tuple[str, int]:
    """Returns a state that grows, and its axis: the one whose label changes, or else by convention the last but one."""
    for name, output in state.items():
        changed = [n for n, (old, new) in enumerate(zip(_axes(inputs[name]), _axes(output))) if old != new]
        if len(changed) == 1:
            return name, changed[0]
    return next(iter(state)), -2


def _default_dims(ids: onnx.ValueInfoProto, spec: Spec) -> dict[str, int | Range]:
    """A batch is one sequence, and a run has at least one token, unless the spec says otherwise."""
    extents: tuple[int | Range, ...] = () if ids.name in spec.shapes else (1, Range(min=1))
    axes = ((n, axis, x) for n, (axis, x) in enumerate(zip(_axes(ids), extents)) if axis.dim_value <= 0)
    return {axis.dim_param if axis.dim_param.isidentifier() else f"{ids.name}[{n}]": x for n, axis, x in axes}


class _Nodes:
    """Appends nodes to a graph. An operand that is not a name becomes a constant of int64."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph

    def add(self, op: str, *operands: str | int | list[int], result: str = "", **attributes: Any) -> str:
        name, inputs = f"generate/{op}_{len(self.graph.node)}", list[str]()
        for operand in operands:
            inputs.append(operand if isinstance(operand, str) else f"{name}/{len(inputs)}")
            if not isinstance(operand, str):
                self.graph.initializer.append(numpy_helper.from_array(np.array(operand, np.int64), inputs[-1]))
        self.graph.node.append(helper.make_node(op, inputs, [result or name], name, **attributes))
        return result or name


def _make_inputs(nodes: _Nodes, names: Generate, made: Sequence[onnx.ValueInfoProto], cache: str, axis: int) -> None:
    add = nodes.add
    shape, past = add("Shape", names.input_ids), add("Gather", add("Shape", cache), axis)
    total = add("Add", past, add("Gather", shape, 1))
    for port in made:
        if port.name == names.attention_mask:
            whole = add("Concat", add("Gather", shape, [0]), add("Reshape", total, [1]), axis=0)
            value = add("Expand", 1, whole)
        elif port.name == names.position_ids:
            value = add("Expand", add("Range", past, total, 1), shape)
        else:
            value = add("Greater", add("Reshape", past, [1] * len(_axes(port))), 0)
        add("Cast", value, result=port.name, to=port.type.tensor_type.elem_type)


def _keep_last_position(nodes: _Nodes, logits: onnx.ValueInfoProto) -> None:
    whole = f"generate/{logits.name}"
    for side in (side for node in nodes.graph.node for side in (node.input, node.output) if logits.name in side):
        side[:] = [whole if name == logits.name else name for name in side]
    nodes.add("Slice", whole, [-1], [np.iinfo(np.int64).max], [1], result=logits.name)
    for axis in _axes(logits)[1:2]:
        axis.dim_value = 1
