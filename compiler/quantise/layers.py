"""Finds the layers of a model. A layer is one weight, with the nodes that multiply by it or look rows up in it.

Most layers have one node. A tied embedding has two, and they are quantised together so that it is stored once.
"""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from onnx import helper

from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import Node, qualified, reads
from compiler.ir.dtypes import Array
from compiler.ir.graph import Module
from compiler.ir.origins import Place, inner_path
from compiler.quantise.model_files import ModelFolder
from compiler.spec import NodeReport, Placement

Kind = Literal["product", "convolution", "table"]


class Operator(NamedTuple):
    """`weight` is the position of the weight among the inputs. A product's or a convolution's activation is input 0.
    The other two fields have the positions of the inputs and the outputs that are not floats."""

    kind: Kind
    weight: int = 1
    integer_inputs: tuple[int, ...] = ()
    integer_outputs: tuple[int, ...] = ()


OPERATORS = {
    "MatMul": Operator("product"),
    "Gemm": Operator("product"),
    "com.microsoft.FusedMatMul": Operator("product"),
    "com.microsoft.TransposeMatMul": Operator("product"),
    "com.microsoft.FusedGemm": Operator("product"),
    "com.microsoft.Attention": Operator("product", integer_inputs=(3, 6)),
    "Conv": Operator("convolution"),
    "com.microsoft.FusedConv": Operator("convolution"),
    "Gather": Operator("table", 0, integer_inputs=(1,)),
    "com.microsoft.EmbedLayerNormalization": Operator("table", 2, integer_inputs=(0, 1, 7, 8), integer_outputs=(1,)),
}

_FLOATS: Mapping[int, Any] = {onnx.TensorProto.FLOAT: np.float32, onnx.TensorProto.FLOAT16: np.float16}


@dataclass(frozen=True, eq=False)
class Use:
    """A node that uses a layer's weight. The weight `is_transposed` if the node takes it as [inputs, outputs].

    `shortcuts` are the positions of the later Add nodes that read a convolution's activation, as in a residual block.
    There are none unless only those and convolutions read it."""

    node: Node
    report: NodeReport
    operator: Operator
    is_transposed: bool
    is_half: bool
    shortcuts: tuple[int, ...]

    @property
    def place(self) -> Place:
        return self.report.path, self.report.index

    @property
    def activation(self) -> tuple[str, int] | None:
        """The tensor that the weight multiplies and the axis of its channels, if calibration can observe them."""
        if self.operator.kind == "table" or self.report.path is not None:
            return None
        return self.node.input[0], 1 if self.operator.kind == "convolution" else -1

    @property
    def groups(self) -> int:
        return int(self.attribute("group", 1))

    def attribute(self, name: str, default: Any) -> Any:
        return _attribute(self.node, name, default)


@dataclass(eq=False)
class Layer:
    """`weight` has the shape [outputs, inputs, *taps], which for a table is [rows, width]."""

    weight: Array
    uses: list[Use] = field(default_factory=list)

    @property
    def name(self) -> str:
        first = self.uses[0]
        return str(first.node.input[first.operator.weight])

    @property
    def can_balance(self) -> bool:
        """Whether each of the weight's inputs meets just one channel of one activation."""
        return len(self.uses) == 1 and self.uses[0].groups == 1


def find_layers(folder: ModelFolder, module: Module, placement: Placement) -> tuple[list[Layer], dict[Place, str]]:
    """Returns the layers, and the reason for each node of the `OPERATORS` that is in none."""
    finder = _Finder(folder, module, placement)
    finder.visit(folder.model.graph, None, ChainMap())
    layers = [x for x in finder.layers.values() if any(use.report.fate == "placed" for use in x.uses)]
    return layers, finder.obstacles


class _Weight(NamedTuple):
    """`data` is a view of a stored tensor, which a Cast may have given another type, `dtype`."""

    data: Array
    dtype: Any


_Scope = ChainMap[str, onnx.TensorProto | Node | None]
"""What gives each name: an initialiser, a node, or None for an input."""


class _Finder:
    def __init__(self, folder: ModelFolder, module: Module, placement: Placement) -> None:
        self.layers: dict[Hashable, Layer] = {}
        self.obstacles: dict[Place, str] = {}
        self._folder = folder
        self._reports = {(node.path, node.index): node for node in placement.nodes}
        self._fed = module.given_inputs
        self._folded = {x.name: data for x, data in module.main.constants.items()}
        self._read: dict[int, tuple[onnx.TensorProto, Array]] = {}

    def visit(self, graph: onnx.GraphProto, path: str | None, outer: _Scope) -> None:
        scope = outer.new_child(dict.fromkeys(x.name for x in graph.input))
        scope.update({x.name: x for x in graph.initializer if path or x.name not in self._fed})
        scope.update({name: node for node in graph.node for name in node.output})
        shortcuts = _shortcuts(graph)
        for index, node in enumerate(graph.node):
            report = self._reports[path, index]
            if (operator := OPERATORS.get(qualified(node.domain, node.op_type))) and report.fate != "folded":
                self._add(node, report, operator, scope, shortcuts.get(index, ()))
            for name, body in subgraphs(node):
                self.visit(body, inner_path((path, index), name), scope)

    def _add(
        self, node: Node, report: NodeReport, operator: Operator, scope: _Scope, shortcuts: tuple[int, ...]
    ) -> None:
        name = next(iter(node.input[operator.weight :]), "")
        weight = self._weight(name, scope)
        if obstacle := _obstacle(node, operator.kind, weight, scope.get(name)):
            if operator.kind != "table":
                self.obstacles[report.path, report.index] = obstacle
            return
        assert weight
        is_transposed = operator.kind == "product" and not _attribute(node, "transB", 0)
        data = weight.data.T if is_transposed else weight.data
        layer = self.layers.setdefault((data.ctypes.data, data.shape, data.strides), Layer(data))
        layer.uses.append(Use(node, report, operator, is_transposed, weight.dtype == np.float16, shortcuts))

    def _weight(self, name: str, scope: _Scope) -> _Weight | None:
        """Follows a name back to a stored tensor. What the importer has folded in any other way is a weight too."""
        source = scope.get(name)
        if isinstance(source, Node) and source.op_type == "Constant":
            source = next((each.t for each in source.attribute if each.name == "value"), source)
        if isinstance(source, onnx.TensorProto):
            if source.data_type not in _FLOATS:
                return None
            if id(source) not in self._read:  # The message is kept too, or another could get its `id`.
                self._read[id(source)] = source, self._folder.read(source)
            return _Weight(self._read[id(source)][1], _FLOATS[source.data_type])
        if source is None:
            return None
        if source.op_type in ("Cast", "Identity", "Transpose") and (inner := self._weight(source.input[0], scope)):
            if source.op_type == "Transpose":
                return inner._replace(data=inner.data.transpose(_attribute(source, "perm", None)))
            dtype = _FLOATS.get(_attribute(source, "to", 0)) if source.op_type == "Cast" else inner.dtype
            return inner._replace(dtype=dtype) if dtype else None
        data = self._folded.get(name)
        return _Weight(data, data.dtype) if data is not None and data.dtype in _FLOATS.values() else None


def _obstacle(node: Node, kind: Kind, weight: _Weight | None, source: object) -> str | None:
    if isinstance(source, Node) and source.op_type == "DequantizeLinear":
        return "The submitted model has quantised its second factor already, and that is left as it is."
    if weight is None:
        return "Its second factor is not a weight of float32 or float16. Only products with such weights are quantised."
    if kind != "convolution" and weight.data.ndim != 2:
        return "Its weight is not one matrix."
    if any(_attribute(node, name, 0) for name in ("transA", "transBatchA", "axis")):
        return "It takes its first factor transposed."
    if not (weight.data.size and np.isfinite(weight.data).all()):
        return "Its weight is empty, or holds values that are not finite."
    return None


def _attribute(node: Node, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _shortcuts(graph: onnx.GraphProto) -> Mapping[int, tuple[int, ...]]:
    readers: dict[str, list[int]] = {}
    for index, node in enumerate(graph.node):
        for name in reads(node):
            readers.setdefault(name, []).append(index)
    for output in graph.output:
        readers.pop(output.name, None)
    return dict(pair for name, own in readers.items() for pair in _residual(graph.node, name, own))


def _residual(nodes: Sequence[Node], name: str, readers: Sequence[int]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yields the first reader of a tensor with the others, if it convolves the tensor and they all add it."""
    first, *others = readers
    convolves = nodes[first].op_type == "Conv" and nodes[first].input[0] == name
    if convolves and all(nodes[index].op_type == "Add" for index in others):
        yield first, tuple(others)
