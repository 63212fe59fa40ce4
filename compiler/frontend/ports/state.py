"""Reads the spec's `state`: the inputs that a library keeps, each fed by an output of the run before."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx

from compiler.errors import InvalidSpec, did_you_mean
from compiler.frontend.files import subgraphs
from compiler.ir.graph import Module
from compiler.ir.sizes import Broadcast, Dim, Size, substitute, variables
from compiler.ir.types import Port, Signature


def matches(pattern: str, template: str, inputs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each input that fits the pattern, with the template filled in by what each `*` stood for."""
    first, *literals = pattern.split("*")
    if len(literals) != template.count("*"):
        raise InvalidSpec(f"state: {pattern!r} and {template!r} must have the same number of `*`.")
    # Each `*` but the last takes the shortest text and never gives it up, so that matching takes linear time.
    inner = "".join(f"(?>(.*?){re.escape(text)})" for text in literals[:-1])
    expression = re.compile(re.escape(first) + inner + "".join(f"(.*){re.escape(x)}" for x in literals[-1:]), re.S)
    for name in inputs:
        if found := expression.fullmatch(name):
            yield name, "".join(text + filled for text, filled in zip(template.split("*"), (*found.groups(), "")))


def fed_inputs(graph: onnx.GraphProto, constants: Collection[str]) -> list[str]:
    fixed = {tensor.name for tensor in graph.initializer}.union(constants)
    return [value.name for value in graph.input if value.name not in fixed]


def pair_state(graph: onnx.GraphProto, patterns: Mapping[str, str], constants: Collection[str]) -> dict[str, str]:
    """Returns the name of the output that feeds each kept input, in the order of the inputs."""
    inputs, outputs = fed_inputs(graph, constants), [value.name for value in graph.output]
    pairs: dict[str, str] = {}
    for pattern, template in patterns.items():
        if not (found := dict(matches(pattern, template, inputs))):
            raise InvalidSpec(f"state: {pattern!r} matches no input. {did_you_mean(pattern, inputs)}")
        for name, output in found.items():
            if output not in outputs:
                raise InvalidSpec(f"state: there is no output {output!r} for {name!r}. {did_you_mean(output, outputs)}")
            if pairs.setdefault(name, output) != output:
                raise InvalidSpec(f"state: {name!r} is fed by both {pairs[name]!r} and {output!r}.")
    if twice := [output for output, count in Counter(pairs.values()).items() if count > 1]:
        raise InvalidSpec(f"state: the output {twice[0]!r} feeds two inputs.")
    return {name: pairs[name] for name in inputs if name in pairs}


def move_state_last(graph: onnx.GraphProto, pairs: Mapping[str, str]) -> None:
    """A run then reads a size from one of the caller's inputs, wherever a state has the same size."""
    inputs, outputs = ({name: n for n, name in enumerate(names)} for names in (pairs, pairs.values()))
    graph.input.sort(key=lambda value: inputs.get(value.name, -1))
    graph.output.sort(key=lambda value: outputs.get(value.name, -1))


def _placeholders(graph: onnx.GraphProto) -> Iterator[str]:
    """Yields the results that one branch of an If leaves out, by giving a constant without elements. Optimum's merged
    decoders do so for what only their first step computes."""
    for node in graph.node:
        for _, body in subgraphs(node) if node.op_type == "If" else ():
            constants = (each for each in body.node if each.op_type == "Constant")
            empty = {name for each in constants if any(0 in x.t.dims for x in each.attribute) for name in each.output}
            empty |= {tensor.name for tensor in body.initializer if 0 in tensor.dims}
            yield from (name for name, inner in zip(node.output, body.output) if inner.name in empty)


def with_state(module: Module, graph: onnx.GraphProto, pairs: Mapping[str, str]) -> Module:
    """Marks the last inputs and outputs as state."""
    count, optional = len(pairs), frozenset(_placeholders(graph)).intersection(pairs.values())
    signature, main = replace(module.signature, state_count=count, optional_state=optional), module.main
    for past, present in signature.state:
        _require_alike(past, present)
    visible = {size for port in signature.visible[0] for size in port.type.shape}
    hidden = [dim for dim in signature.dims if dim not in visible]
    signature = replace(signature, initial=tuple((dim, _initial_size(dim, signature, hidden)) for dim in hidden))
    buffers = zip(main.inputs[::-1][:count], main.outputs[::-1])
    foreseen = tuple((past, present) for past, present in buffers if variables(present.size) <= set(signature.dims))
    return replace(module, signature=signature, main=replace(main, state=foreseen))


def _require_alike(past: Port, present: Port) -> None:
    fixed = ((a, b) for a, b in zip(past.type.shape, present.type.shape) if isinstance(a, int) and isinstance(b, int))
    is_alike = (past.type.dtype, past.type.rank) == (present.type.dtype, present.type.rank) and not present.labels
    if not is_alike or any(a != b for a, b in fixed):
        raise InvalidSpec(f"state: {present.name!r} is {present.type}, and cannot feed {past.name!r}, {past.type}.")


def _initial_size(dim: Dim, signature: Signature, hidden: Collection[Dim]) -> Size:
    """A size that the caller's inputs decide, such as the batch, is the same in the first run as in later ones. Any
    other begins at its least, so a cache begins empty.

    The inputs decide a size if the output that feeds it has one of theirs, or broadcasts it against one of theirs, or
    if the model gives both the same label."""
    axes = (pair for past, present in signature.state for pair in zip(past.type.shape, present.type.shape))
    following = [new for old, new in axes if old is dim]
    broadcast = [substitute(new, dict.fromkeys(hidden, 1)) for new in following if isinstance(new, Broadcast)]
    guesses = [*following, *broadcast, *(size for own, size in signature.presumed if own is dim)]
    known = set(signature.dims).difference(hidden)
    if (decided := next((size for size in guesses if variables(size) <= known), None)) is not None:
        return decided
    if dim.low == 0 and any(substitute(new, {dim: 0}) == 0 for new in following):
        raise InvalidSpec(f"state: nothing decides the size {dim.name!r}, so it would stay 0. Give it in `dims`.")
    return dim.low
