"""Makes one node of the oracle more accurate than onnxruntime's usual kernel, so that a right library is not blamed.

- onnxruntime's long float32 sums drift, and some of its functions have an absolute error of 1e-7. They get float64.
- Without VNNI, onnxruntime's products of uint8 and int8 saturate. They get both factors as uint8, which is exact.
- Where MatMulNBits may round its operand to int8, the library does and this oracle's kernel does not. It gets the
  operand rounded.

The result is rounded to the node's own type, so only the error within the node is gone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from compiler.frontend.nodes import attributes_of, qualified
from compiler.ir.dtypes import Array
from compiler.ops.quantised_weights import INT8_ACTIVATIONS
from compiler.verify.oracle.answers import Refused
from compiler.verify.oracle.families import IN_FLOAT64, is_float

Apply = Callable[[Sequence[Any]], Sequence[Any]]

_LONGEST_FLOAT32_PRODUCT = 4096

# Each product of bytes has its second factor and that factor's zero point at these positions.
_BYTE_PRODUCTS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
    "com.microsoft.QLinearConv": (3, 5),
    "com.microsoft.QGemm": (3, 5),
    "com.microsoft.MatMulIntegerToFloat": (1, 5),
    "com.microsoft.DynamicQuantizeMatMul": (1, 3),
    "com.microsoft.QAttention": (1, 7),
    "com.microsoft.DynamicQuantizeLSTM": (1, 9, 2, 11),
}


def precisely(node: onnx.NodeProto, operands: Sequence[Any], apply: Apply) -> Sequence[Any]:
    """Computes the node by `apply`, in a more accurate way if there is one for its operator."""
    op = qualified(node.domain, node.op_type)
    if op in _BYTE_PRODUCTS and operands[0].dtype != np.int8:
        return apply(_unsigned(operands, _BYTE_PRODUCTS[op]))
    if not (operands and isinstance(x := operands[0], np.ndarray) and x.dtype == np.float32 and x.size):
        return apply(operands)
    if op == "com.microsoft.MatMulNBits":
        return apply([_as_multiplied(node, *operands), *operands[1:]])
    if op in ("AveragePool", "GlobalAveragePool"):
        return _pooled(x, apply)
    if op in ("InstanceNormalization", "GroupNormalization"):
        return [_normalised(node, *operands)]
    if op in IN_FLOAT64 or (op in ("MatMul", "Gemm") and x.shape[-1] > _LONGEST_FLOAT32_PRODUCT):
        wide = [each.astype(np.float64) if each is not None and each.dtype == x.dtype else each for each in operands]
        try:
            return [y if y is None else y.astype(np.float32) for y in apply(wide)]
        except Refused:
            pass  # In some opsets there is no such kernel. Operands that are at fault are refused again below.
    return apply(operands)


def _unsigned(operands: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """Turns int8 factors into uint8, by adding 128 to each and to its zero point. `positions` lists both, in pairs."""
    changed: list[Any] = [*operands, *[None] * (max(positions) + 1 - len(operands))]
    for factor, zero in zip(positions[::2], positions[1::2]):
        if changed[factor].dtype == np.int8:
            changed[zero] = np.array(0, np.int8) if changed[zero] is None else changed[zero]
            for position in factor, zero:
                changed[position] = np.asarray(changed[position].view(np.uint8) ^ 128)
    return changed


def _as_multiplied(
    node: onnx.NodeProto, x: Array, _weights: Array, _scales: Array, zeros: Any = None, groups: Any = None, *_: Any
) -> Array:
    """Rounds each block of MatMulNBits' first operand to 127 steps of its largest magnitude, if the node lets it."""
    options = {each.name: each.i for each in node.attribute}
    if options.get("accuracy_level") != INT8_ACTIVATIONS or groups is not None or is_float(zeros):
        return x
    depth, length = x.shape[-1], options["block_size"]
    blocks = np.pad(np.asarray(x).reshape(-1, depth), [(0, 0), (0, -depth % length)]).reshape(-1, length)
    scales = np.abs(blocks).max(1, keepdims=True) / 127
    rounded: Array = np.clip(np.nan_to_num(np.rint(blocks * (1 / scales))), -128, 127) * scales
    return rounded.reshape(*x.shape[:-1], -1)[..., :depth]


def _pooled(x: Array, apply: Apply) -> Sequence[Any]:
    """Averages around the mean, since pools have no float64 kernel and a sum drifts only if its terms share a sign."""
    centre = x.mean(tuple(range(2, x.ndim)), np.float64, keepdims=True).astype(np.float32)
    (plain,), (ones,), (rest,) = apply([x]), apply([np.ones_like(x)]), apply([x - centre])
    is_like_centre = np.abs(rest) < np.abs(plain)  # Elsewhere the centre is far off, and would only add an error.
    return [np.where(is_like_centre, rest + centre * ones, plain)]


def _normalised(node: onnx.NodeProto, x: Array, scale: Array, bias: Array) -> Array:
    """Computes a group or instance normalisation in float64. Before opset 21, the scale and the bias are by group."""
    options: dict[str, Any] = attributes_of(node)
    groups = x.reshape(len(x), int(options.get("num_groups") or x.shape[1]), -1).astype(np.float64)
    groups -= groups.mean(-1, keepdims=True)
    groups /= np.sqrt(np.square(groups).mean(-1, keepdims=True) + options.get("epsilon", 1e-5))
    y: Array = groups.reshape(len(x), scale.size, -1) * scale[:, None] + bias[:, None]
    return y.astype(np.float32).reshape(x.shape)
