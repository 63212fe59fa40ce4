"""Finds how many positions a decoder has, from the tables that it looks positions up in.

A model may shift its positions first, or count them from its mask. OPT does both, and so has two rows to spare:

    table[position_ids + 2]      or      table[(cumsum(attention_mask) * attention_mask - 1)[:, past:] + 2]
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import onnx
from onnx import numpy_helper

from compiler.frontend.files import subgraphs
from compiler.spec.request import Generate

_VIEWS = ("Cast", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_ROTARY_TABLES = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}  # Each has its cosines as this input.
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def context_length(graph: onnx.GraphProto, names: Generate) -> int | None:
    """It is None if the model has no such table. The mask that `generate` makes is all ones."""
    known = _Known(shifts={names.position_ids: 0}, uniform={names.attention_mask: 1})
    return min(_lengths(graph, known), default=None)


@dataclass
class _Known:
    """What is known of some tensors, by their names."""

    shifts: dict[str, int]
    """These hold each token's position plus so much."""
    uniform: dict[str, int]
    """These hold the same integer everywhere."""
    rows: dict[str, int] = field(default_factory=dict)
    """These are weights with so many rows."""

    def note_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        if tensor.dims:
            self.rows[name] = tensor.dims[0]
        if tensor.data_type in _INTEGERS and set(tensor.dims) <= {1} and tensor.data_location != tensor.EXTERNAL:
            with suppress(ValueError):  # The importer reports a malformed tensor.
                self.uniform[name] = numpy_helper.to_array(tensor).item()

    def follow(self, node: onnx.NodeProto) -> None:
        shifts, uniform = self.shifts, self.uniform
        match node.op_type, list(node.input), list(node.output):
            case "Constant", [], [y] if node.attribute and node.attribute[0].HasField("t"):
                self.note_constant(y, node.attribute[0].t)
            case "Cast" | "DequantizeLinear", [x, *_], [y] if x in self.rows and x not in uniform:
                self.rows[y] = self.rows[x]
            case op, [x, *_], [y] if op in _VIEWS:
                for values in (each for each in (shifts, uniform) if x in each):
                    values[y] = values[x]
            case "CumSum", [x, axis], [y] if uniform.get(x) == 1 and uniform.get(axis) in (1, -1):
                if not any(attribute.i for attribute in node.attribute):  # It is neither exclusive nor reversed.
                    shifts[y] = 1
            case "Sub", [x, number], [y] if x in shifts and number in uniform:
                shifts[y] = shifts[x] - uniform[number]
            case "Add" | "Mul" as op, [_, _] as operands, [y]:
                x, number = sorted(operands, key=lambda name: name not in shifts)
                if x in shifts and number in uniform and (op == "Add" or uniform[number] == 1):
                    shifts[y] = shifts[x] + (uniform[number] if op == "Add" else 0)


def _lengths(graph: onnx.GraphProto, known: _Known) -> Iterator[int]:
    """Yields the number of positions that each table has a row for."""
    for tensor in graph.initializer:
        known.note_constant(tensor.name, tensor)
    for node in graph.node:
        known.follow(node)
        match node.op_type, list(node.input):
            case "Gather", [table, at] if table in known.rows and at in known.shifts:
                if not any(attribute.i for attribute in node.attribute):  # It picks along the first axis.
                    yield max(known.rows[table] - known.shifts[at], 0)
            case op, inputs if op in _ROTARY_TABLES:
                yield from (known.rows[name] for name in inputs[_ROTARY_TABLES[op] :][:1] if name in known.rows)
        for _, body in subgraphs(node):
            yield from _lengths(body, _Known({**known.shifts}, {**known.uniform}, {**known.rows}))
