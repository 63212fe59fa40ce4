"""The experimental operators that ONNX withdrew in opset 10. Old model zoos have them, and onnxruntime runs them."""

from collections.abc import Sequence

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, non_negative
from compiler.ir.sizes import Shape
from compiler.ir.tensor import compute, require, table
from compiler.ops.activations import FUSED_ACTIVATIONS
from compiler.ops.common import FLOATS, elementwise, require_dtype, require_equal, require_integers, show
from compiler.ops.indexing import slice_out
from compiler.ops.registry import operator


def _activation(name: str, x: Buffer, alpha: float, beta: float) -> Buffer:
    require_dtype("the operand", FLOATS, x)
    return elementwise(lambda value: FUSED_ACTIVATIONS[name](value, alpha, beta), x)


@operator("Affine", is_unofficial=True)
def affine(x: Buffer, *, alpha: float = 1.0, beta: float = 0.0) -> Buffer:
    return _activation("affine", x, alpha, beta)


@operator("ParametricSoftplus", is_unofficial=True)
def parametric_softplus(x: Buffer, *, alpha: float, beta: float) -> Buffer:
    return _activation("parametricsoftplus", x, alpha, beta)


@operator("ScaledTanh", is_unofficial=True)
def scaled_tanh(x: Buffer, *, alpha: float, beta: float) -> Buffer:
    return _activation("scaledtanh", x, alpha, beta)


@operator("Scale", is_unofficial=True)
def scaled(x: Buffer, *, scale: float = 1.0) -> Buffer:
    require_dtype("the operand", FLOATS, x)
    return elementwise(lambda value: value * scale, x)


def _require_image(x: Buffer) -> None:
    require(x.rank == 4, f"the operand must be a batch of images, of rank 4, but has shape {show(x.shape)}")


@operator("ImageScaler", is_unofficial=True)
def image_scaler(x: Buffer, *, bias: Sequence[float], scale: float = 1.0) -> Buffer:
    _require_image(x)
    require_dtype("the operand", FLOATS, x)
    require_equal(x.shape[1], len(bias), "the numbers of channels and of biases")
    biases = table(np.array(bias, x.dtype.numpy))
    return compute(x.shape, lambda i: x[i] * scale + biases[i[1]])


@operator("Crop", moves_data=True, is_unofficial=True)
def crop(x: Buffer, *, border: Sequence[int], scale: Sequence[int] = ()) -> Buffer:
    """`border` is what to cut from the left, top, right and bottom. `scale`, if given, is the result's size."""
    _require_image(x)
    require(len(border) == 4 and min(border) >= 0, f"border {show(border)} must have four entries, none negative")
    require(len(scale) in (0, 2), f"scale {show(scale)} must have two entries")
    (left, top, right, bottom), (*outer, height, width) = border, x.shape
    rows, columns = scale or (height - top - bottom, width - left - right)
    fits = non_negative(height - top - rows) & non_negative(width - left - columns)
    require(fits, f"a crop of {show([rows, columns])} at {show([top, left])} does not fit in {show([height, width])}")
    return compute([*outer, rows, columns], lambda i: x[i[0], i[1], i[2] + top, i[3] + left])


@operator("DynamicSlice", moves_data=True, inputs=("data", "starts", "ends", "axes"), is_unofficial=True)
def dynamic_slice(
    data: Buffer, *, starts: Shape, ends: Shape, axes: Shape | None = None, dtypes: Sequence[DType | None]
) -> Buffer:
    require_integers("starts, ends and axes", *dtypes[1:])
    return slice_out(data, starts=starts, ends=ends, axes=axes)
