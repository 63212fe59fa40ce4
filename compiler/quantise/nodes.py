"""Spells out each form of a node in ONNX.

In 8 bits a node stays what it was, and reads dequantised operands. Any runtime computes that exactly, and our lowering
turns it into a product of the integers.

    x -> Mul -> QuantizeLinear -> DequantizeLinear -> MatMul <- DequantizeLinear <- int8 weight

The Mul applies the balance and the reciprocal of the scale at once, which is cheaper than QuantizeLinear's division.
In 4 bits a node becomes onnxruntime's MatMulNBits or GatherBlockQuantized. A node of float16 is put between Casts.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from compiler.frontend.nodes import Node
from compiler.frontend.schemas import opset_versions
from compiler.ir.dtypes import Array
from compiler.ops.quantised_weights import INT8_ACTIVATIONS
from compiler.quantise.forms import BLOCK, Form
from compiler.quantise.int8 import range_of
from compiler.quantise.layers import Layer, Use
from compiler.quantise.operands import Operands

CONTRIB = "com.microsoft"

_PER_AXIS_OPSET = 13  # Before this opset, only onnxruntime's own DequantizeLinear has a scale for each channel.
_AXES_AS_INPUT_OPSET = 18
_ONE, _TINY = np.float32(1), np.float32(1e-30)

_Operand = str | Array | np.generic


class NodeWriter:
    """Gathers the `nodes` of one graph."""

    def __init__(self, operands: Operands) -> None:
        self.nodes: list[Node] = []
        self._operands = operands
        self._opset = opset_versions(operands.folder.model.opset_import).get("", 0)
        self._rounded: dict[Hashable, str] = {}
        self._stem = ""

    def write(self, layer: Layer, use: Use, form: Form, outputs: Sequence[str], shortcut: str = "") -> None:
        """Adds the nodes that compute `outputs` in this form. The tensor `shortcut`, if one is named, is what a
        residual connection is to read in place of the activation."""
        node, operator, self._stem = Node(), use.operator, use.node.name or use.node.op_type
        node.CopyFrom(use.node)
        node.output[:] = outputs
        if form is not Form.FLOAT and use.is_half:
            for n, name in enumerate(node.input):
                if name and n not in (operator.weight, *operator.integer_inputs):
                    node.input[n] = self.add("Cast", name, to=TensorProto.FLOAT)
            for n, name in enumerate(outputs):
                if name and n not in operator.integer_outputs:
                    node.output[n] = self._operands.name(self._stem)
        if form is Form.INT4:
            self._in_int4(layer, use, node)
        elif form is Form.FLOAT:
            self.nodes.append(node)
        else:
            self._in_int8(layer, use, form, node)
        for wide, name in zip(node.output, outputs):
            if wide != name:
                self.add("Cast", wide, result=name, to=TensorProto.FLOAT16)
        if shortcut:
            self._shortcut(layer, use, node.input[0] if form is Form.STATIC else None, shortcut)

    def add(self, op: str, *operands: _Operand, result: str = "", **attributes: Any) -> str:
        """Adds a node, and returns its result. An operand that is not a name becomes a constant."""
        name, (domain, _, op_type) = self._operands.name(f"{self._stem}/{op}"), op.rpartition(".")
        inputs = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in operands]
        self.nodes.append(helper.make_node(op_type, inputs, [result or name], name, domain=domain, **attributes))
        return result or name

    def _constant(self, data: Array) -> str:
        return self._operands.constant((data.dtype, data.shape, data.tobytes()), "constant", lambda: data)

    def _in_int4(self, layer: Layer, use: Use, node: Node) -> None:
        (codes, scales), (outputs, inputs) = self._operands.in_int4(layer), layer.weight.shape
        blocks = {"bits": 4, "block_size": BLOCK}
        if use.operator.kind == "table":
            # GatherBlockQuantized gives zeros for a row that does not exist. A plain Gather still refuses it.
            rows = self.add("Gather", np.arange(outputs, dtype=np.int32), node.input[1])
            table = self.add("Reshape", codes, np.array([outputs, inputs // 2]))
            self.add(f"{CONTRIB}.GatherBlockQuantized", table, rows, scales, result=node.output[0], **blocks)
            return
        bias, sizes = next(filter(None, node.input[2:]), None), {"K": inputs, "N": outputs, **blocks}
        operands, result = (node.input[0], codes, scales), "" if bias else node.output[0]
        product = self.add(f"{CONTRIB}.MatMulNBits", *operands, result=result, accuracy_level=INT8_ACTIVATIONS, **sizes)
        if bias:
            self.add("Add", product, bias, result=node.output[0])

    def _in_int8(self, layer: Layer, use: Use, form: Form, node: Node) -> None:
        levels, scales = self._operands.in_int8(layer)
        if use.is_transposed != layer.uses[0].is_transposed:
            levels = self.add("Transpose", levels)
        node.input[use.operator.weight] = self._convert("Dequantize", levels, scales, axis=int(use.is_transposed))
        if use.operator.kind != "table":
            balance = self._balance(layer)
            key = use.node.input[0], use.operator.kind, form, balance is None
            if key not in self._rounded:
                self._rounded[key] = self._activation(use, form, node.input[0], balance)
            node.input[0] = self._rounded[key]
        self.nodes.append(node)

    def _balance(self, layer: Layer) -> Array | None:
        """Returns the balance in a shape that broadcasts to the activation."""
        balance = self._operands.balance(layer)
        return None if balance is None else balance.reshape(-1, *[1] * (layer.weight.ndim - 2))

    def _activation(self, use: Use, form: Form, x: str, balance: Array | None) -> str:
        """Returns the activation as the node reads it: balanced, and with 256 levels unless it stays a float."""
        if form is Form.STATIC:
            assert use.activation
            scale, zero = range_of(self._operands.seen[use.activation], None if balance is None else balance.ravel())
            steps = self.add("Mul", x, (_ONE if balance is None else balance) / np.float32(scale))
            return self._levels(steps, np.float32(scale), np.uint8(zero))
        x = x if balance is None else self.add("Mul", x, balance)
        if form is Form.WEIGHTS:
            return x
        return self._rounded_by_row(x) if use.operator.kind == "product" else self._rounded_as_a_whole(x)

    def _rounded_by_row(self, x: str) -> str:
        """Each row, such as a token, has a scale of its own, so that a loud one costs the others nothing."""
        magnitudes, axes = self.add("Abs", x), np.array([-1])
        if self._opset >= _AXES_AS_INPUT_OPSET:
            peaks = self.add("ReduceMax", magnitudes, axes)
        else:
            peaks = self.add("ReduceMax", magnitudes, axes=axes.tolist())
        scales = self.add("Add", self.add("Mul", peaks, np.float32(1 / 127)), _TINY)
        steps = self.add("Mul", x, self.add("Reciprocal", scales))
        return self.add("Mul", self._levels(steps, _ONE, np.uint8(128)), scales)

    def _rounded_as_a_whole(self, x: str) -> str:
        """A window sums over neighbouring positions, so they must all have one scale."""
        low = self.add("Min", self.add("ReduceMin", x, keepdims=0), np.float32(0))
        high = self.add("Max", self.add("ReduceMax", x, keepdims=0), np.float32(0))
        scale = self.add("Add", self.add("Mul", self.add("Sub", high, low), np.float32(1 / 255)), _TINY)
        zero = self._convert("Quantize", self.add("Neg", low), scale, np.uint8(0))
        return self._levels(self.add("Mul", x, self.add("Reciprocal", scale)), scale, zero)

    def _levels(self, steps: str, scale: _Operand, zero: _Operand) -> str:
        return self._convert("Dequantize", self._convert("Quantize", steps, _ONE, zero), scale, zero)

    def _convert(self, direction: str, *operands: _Operand, **attributes: Any) -> str:
        domain = "" if self._opset >= _PER_AXIS_OPSET else f"{CONTRIB}."
        return self.add(f"{domain}{direction}Linear", *operands, **attributes)

    def _shortcut(self, layer: Layer, use: Use, rounded: str | None, name: str) -> None:
        """If the residual connection reads the `rounded` activation too, the float one is never stored."""
        if rounded is None:
            self.add("Identity", use.node.input[0], result=name)
            return
        if (balance := self._balance(layer)) is not None:
            rounded = self.add("Mul", rounded, 1 / balance)
        self.add("Cast", rounded, result=name, to=TensorProto.FLOAT16 if use.is_half else TensorProto.FLOAT)
