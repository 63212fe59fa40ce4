"""Takes the strings and maps out of a classifier's graph, since a library holds only tensors of numbers.

A classifier's labels may be strings. They come from its attributes or from a constant, and nodes only move them on
their way to an output. So each distinct string gets a number, which is its position in one list for the whole model,
and the graph is rewritten to move those numbers. ZipMap's maps stay the matrix that it was given. The outputs' `Labels`
let a caller turn both back.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compiler.errors import UnsupportedOps
from compiler.frontend.nodes import Node, all_origins, needed_in_order, qualified, reads
from compiler.frontend.refusals import refusal_error
from compiler.ir.tensor import Unsupported
from compiler.ir.types import Labels

ML_DOMAIN = "ai.onnx.ml"
ZIP_MAP = f"{ML_DOMAIN}.ZipMap"

# For each operator that can give strings, this maps the attributes that hold them to their twins for integers.
_SOURCES = {
    f"{ML_DOMAIN}.LinearClassifier": {"classlabels_strings": "classlabels_ints"},
    f"{ML_DOMAIN}.SVMClassifier": {"classlabels_strings": "classlabels_ints"},
    f"{ML_DOMAIN}.TreeEnsembleClassifier": {"classlabels_strings": "classlabels_int64s"},
    f"{ML_DOMAIN}.LabelEncoder": {"values_strings": "values_int64s", "default_string": "default_int64"},
    "Constant": {"value_strings": "value_ints", "value_string": "value_int"},
}
# For each operator that only moves elements, this says which of its inputs they come from.
_MOVERS = {
    **dict.fromkeys(["Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"], slice(1)),
    **dict.fromkeys(["Expand", "Slice", "Gather", "GatherElements", f"{ML_DOMAIN}.ArrayFeatureExtractor"], slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_UNKNOWN_KEY = "_Unused"  # This is LabelEncoder's `default_string` if it has none.


def number_labels(model: onnx.ModelProto) -> dict[str, Labels]:
    """Rewrites the model in place, and returns the labels of each output that stands for strings or maps.

    Raises `UnsupportedOps` for the nodes that do more with strings or maps than to move them."""
    numbering = _Numbering()
    if any(entry.domain == ML_DOMAIN for entry in model.opset_import):
        _rewrite(model.graph, numbering)
    found = {y.name: labels for y in model.graph.output if (labels := numbering.labels_of(y.name))}
    for y in model.graph.output:
        if y.type.sequence_type.elem_type.HasField("map_type") and y.name not in found:
            detail = f"The output {y.name!r} is maps, which only a ZipMap of the main graph can give. Move it there."
            raise UnsupportedOps(detail, nodes=[])
    return found


def _rewrite(graph: onnx.GraphProto, numbering: "_Numbering") -> None:
    refusals = {}
    read = {name for node in graph.node for name in reads(node)}.union(y.name for y in graph.output)
    constants = {x.name: x for x in graph.initializer if x.data_type == x.STRING}
    for position in needed_in_order(graph.node, [y.name for y in graph.output], read):
        node = graph.node[position]
        for name in (name for name in reads(node) if name in constants):
            numbering.rewrite_tensor(name, constants.pop(name))
        try:
            numbering.rewrite_node(node)
        except Unsupported as error:
            refusals[position] = str(error)
    if refusals:
        origins = [origin for origin in all_origins(graph) if origin.path is None]
        raise refusal_error({origins[position]: reason for position, reason in refusals.items()})


class _Numbering:
    """Follows strings and maps through a graph's nodes, which must be given in order."""

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}
        self._strings: set[str] = set()
        self._maps: dict[str, Labels] = {}

    def labels_of(self, tensor: str) -> Labels | None:
        return Labels("strings", tuple(self._positions)) if tensor in self._strings else self._maps.get(tensor)

    def rewrite_tensor(self, name: str, tensor: onnx.TensorProto) -> None:
        """Turns a constant of strings into one of their numbers. One that is malformed is left for the importer."""
        if len(tensor.string_data) == np.prod(tensor.dims) and min(tensor.dims, default=0) >= 0:
            numbers = np.array(self._numbers(tensor.string_data), np.int64).reshape(tensor.dims)
            tensor.CopyFrom(numpy_helper.from_array(numbers, tensor.name))
            self._strings.add(name)

    def rewrite_node(self, node: Node) -> None:
        op, attributes = qualified(node.domain, node.op_type), {each.name: each for each in node.attribute}
        if any(name in self._maps for name in reads(node)):
            raise Unsupported("it reads the maps of a ZipMap, which are taken only as outputs")
        if strings := [name for name in reads(node) if name in self._strings]:
            self._move(node, op, strings)
        elif op == ZIP_MAP:
            self._maps[node.output[0]] = Labels("maps", _keys(node))
        elif op == "Constant" and "value" in attributes and attributes["value"].t.data_type == onnx.TensorProto.STRING:
            self.rewrite_tensor(node.output[0], attributes["value"].t)
        elif op in _SOURCES and any(
            _strings_in(attributes.get(name)) for name in _SOURCES[op] if "default" not in name
        ):
            if "values_strings" in attributes and "default_string" not in attributes:
                node.attribute.append(helper.make_attribute("default_string", _UNKNOWN_KEY))
            for old, new in _SOURCES[op].items():
                self._rewrite_attribute(node, old, new)
            self._strings.add(node.output[0])

    def _move(self, node: Node, op: str, strings: Sequence[str]) -> None:
        """Handles a node that reads the tensors `strings`."""
        if op in ("Shape", "Size"):
            return
        types = [each for each in node.attribute if each.name == "to"]
        is_moved = op in _MOVERS and strings == node.input[_MOVERS[op]]
        if not is_moved or any(each.i != onnx.TensorProto.STRING for each in types):
            raise Unsupported(f"it computes with the strings in {strings[0]!r}, and class labels can only be moved")
        for each in types:
            each.i = onnx.TensorProto.INT64
        self._strings.add(node.output[0])

    def _rewrite_attribute(self, node: Node, old: str, new: str) -> None:
        """Replaces the attribute `old`, of strings, by `new`, of their numbers. Any earlier `new` is dropped."""
        for attribute in [each for each in node.attribute if each.name == old and _strings_in(each)]:
            numbers = self._numbers(_strings_in(attribute))
            for position in reversed(range(len(node.attribute))):
                if node.attribute[position].name in (old, new):
                    del node.attribute[position]
            node.attribute.append(helper.make_attribute(new, numbers if attribute.strings else numbers[0]))

    def _numbers(self, strings: Iterable[bytes]) -> list[int]:
        return [self._positions.setdefault(each.decode(errors="replace"), len(self._positions)) for each in strings]


def _strings_in(attribute: onnx.AttributeProto | None) -> Sequence[bytes]:
    if attribute is None:
        return ()
    return [attribute.s] if attribute.type == attribute.STRING else attribute.strings


def _keys(zip_map: Node) -> tuple[int | str, ...]:
    strings = [text.decode(errors="replace") for each in zip_map.attribute for text in each.strings]
    keys: list[int | str] = [*strings] or [number for each in zip_map.attribute for number in each.ints]
    if len(set(keys)) < len(keys):
        raise Unsupported("two of its class labels are the same")
    return tuple(keys)
