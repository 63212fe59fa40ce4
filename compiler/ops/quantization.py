"""Converts between real numbers and the integers or 8-bit floats that stand for them: `real = (q - zero) * scale`."""

from collections.abc import Callable
from dataclasses import dataclass

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, cast, const, equal, select
from compiler.ir.sizes import Shape, ceil_divide
from compiler.ir.tensor import compute, require
from compiler.ops import common
from compiler.ops.common import FLOATS, axis_of, clamped, dtype_of, replaced, require_dtype, require_shape, scalar
from compiler.ops.float8 import to_float8
from compiler.ops.reductions import reduced
from compiler.ops.registry import operator

BYTES = DType.UINT8, DType.INT8
NIBBLES = DType.UINT4, DType.INT4
SIGNED_FLOAT8 = DType.FLOAT8_E4M3FN, DType.FLOAT8_E4M3FNUZ, DType.FLOAT8_E5M2, DType.FLOAT8_E5M2FNUZ
_QUANTISED_TYPES = (*NIBBLES, *BYTES, DType.UINT16, DType.INT16, *SIGNED_FLOAT8)


def saturated(steps: Expr, zero: Expr) -> Expr:
    """Rounds `steps` half to even, adds the zero point, and clamps to its type. NaN becomes the lowest value."""
    dtype = zero.dtype
    return cast(clamped(apply("rint", steps) + cast(zero, steps.dtype), dtype.lowest, dtype.highest), dtype)


def centred(value: Expr, zero: Expr | None) -> Expr:
    """Subtracts the zero point exactly, in int32. An 8-bit float takes float32 instead."""
    wide = DType.FLOAT32 if value.dtype.is_float else DType.INT32
    return cast(value, wide) if zero is None else cast(value, wide) - cast(zero, wide)


@dataclass(frozen=True)
class QuantParams:
    """One scale and zero point for a whole tensor."""

    scale: Expr
    zero: Expr

    def dequantise(self, value: Expr) -> Expr:
        return cast(centred(value, self.zero), DType.FLOAT32) * self.scale

    def quantise(self, real: Expr) -> Expr:
        return saturated(real / self.scale, self.zero)


def quant_params(scale: Buffer, zero: Buffer | None, dtype: DType) -> QuantParams:
    """Checks the per-tensor scale and zero point of a quantised tensor of type `dtype`."""
    require(dtype in BYTES, f"a quantised tensor must be uint8 or int8, but one is {dtype}")
    require_dtype("the scales", FLOATS, scale)
    require_dtype("a tensor and its zero point", [dtype], zero)
    return QuantParams(cast(scalar(scale), DType.FLOAT32), scalar(zero) if zero else const(0, dtype))


def dequantised(x: Buffer, scale: Buffer, zero: Buffer | None) -> Buffer:
    return common.elementwise(quant_params(scale, zero, x.dtype).dequantise, x)


def _parameter(values: Buffer, x: Buffer, axis: int, block_size: int, what: str) -> Callable[[Shape], Expr]:
    """Returns a function that reads an element's scale or zero point, which is per tensor, per axis or per block."""
    if values.size == 1 and (values.rank <= 1 or block_size == 0):
        return lambda _: scalar(values)
    along = axis_of(axis, x.rank)
    require(block_size >= 0, f"block_size is {block_size}; it cannot be negative")
    if block_size == 0:
        require_shape(values, [x.shape[along]], f"along axis {axis}, {what}")
        return lambda i: values[i[along]]
    blocks = replaced(x.shape, along, ceil_divide(x.shape[along], block_size))
    require_shape(values, blocks, f"for blocks of {block_size}, {what}")
    return lambda i: values[replaced(i, along, i[along] // block_size)]


# These two operators set `moves_data` only so that float16 operands reach them unchanged.
@operator("QuantizeLinear", moves_data=True)
@operator("com.microsoft.QuantizeLinear", moves_data=True)
def quantize_linear(
    x: Buffer,
    scale: Buffer,
    zero: Buffer | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Buffer:
    """The division is in float32, as in onnxruntime, unless `precision` is set. `saturate` is for 8-bit floats."""
    dtype = dtype_of(output_dtype) if output_dtype else zero.dtype if zero else DType.UINT8
    allowed = "an integer of 4, 8 or 16 bits, or a signed 8-bit float"
    require(dtype in _QUANTISED_TYPES, f"the result must be {allowed}, but would be {dtype}")
    require_dtype("the result and its zero point", [dtype], zero)
    division_type = dtype_of(precision) if precision else DType.FLOAT32
    require(division_type.is_float, f"precision must be a type of floats, but is {division_type}")
    scale_at = _parameter(scale, x, axis, block_size, "the scale")
    zero_at = _parameter(zero, x, axis, block_size, "the zero point") if zero else lambda _: const(0, dtype)

    def at_precision(value: Expr) -> Expr:
        return cast(cast(value, division_type), common.working_type(division_type))

    def element(i: Shape) -> Expr:
        steps = at_precision(at_precision(x[i]) / at_precision(scale_at(i)))
        if dtype.is_integer:
            return saturated(steps, zero_at(i))
        return to_float8(steps + cast(zero_at(i), steps.dtype) if zero else steps, dtype, saturate)

    return compute(x.shape, element)


@operator("DequantizeLinear", moves_data=True)
@operator("com.microsoft.DequantizeLinear", moves_data=True)
def dequantize_linear(
    x: Buffer, scale: Buffer, zero: Buffer | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Buffer:
    require_dtype("the operand", [*_QUANTISED_TYPES, DType.INT32], x)
    require_dtype("the operand and its zero point", [x.dtype], zero)
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    require(dtype.is_float, f"the result must be a float, but would be {dtype}")
    scale_at = _parameter(scale, x, axis, block_size, "the scale")
    zero_at = zero and _parameter(zero, x, axis, block_size, "the zero point")

    def element(i: Shape) -> Expr:
        steps = cast(centred(x[i], zero_at(i) if zero_at else None), DType.FLOAT32)
        return cast(steps * cast(scale_at(i), DType.FLOAT32), dtype)

    return compute(x.shape, element)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """The 256 levels span the operand's values and 0. If all the values are 0, the scale is 1."""

    def extreme(op: str) -> Expr:
        rows = reduced(op, x.shape, range(x.rank)[-1:], lambda i: x[i])  # Threads can reduce rows in parallel.
        return apply(op, scalar(reduced(op, rows.shape, range(x.rank), lambda i: rows[i])), 0)

    low, high = extreme("min"), extreme("max")
    scale = compute([], lambda _: select(equal(low, high), 1, (high - low) / 255))
    zero = compute([], lambda _: saturated(-low / scalar(scale), const(0, DType.UINT8)))
    return quantize_linear(x, scale, zero), scale, zero
