"""Matrix products and convolutions of quantised tensors.

Each is one exact contraction in int32, whose factors are an element less its zero point. The scales come after it, in
an elementwise stage that fuses as its epilogue. They are multiplied in onnxruntime's order, to round the same way.
"""

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, cast
from compiler.ir.tensor import require
from compiler.ops.common import FLOATS, broadcast, elementwise, require_broadcast, require_dtype, require_shape, scalar
from compiler.ops.convolution import ConvOptions, convolved
from compiler.ops.products import Factor, GemmOptions, matrix_product
from compiler.ops.quantization import BYTES, centred, dynamic_quantize_linear, quant_params, saturated
from compiler.ops.registry import operator
from compiler.ops.shaping import reshaped, transpose
from compiler.ops.window import channels_first


def _factor(x: Buffer, zero: Buffer | None) -> Factor:
    """Returns a function that reads an element of `x` less its zero point, which broadcasts to `x`."""
    require_dtype("the factors", BYTES, x)
    require_dtype("a factor and its zero point", [x.dtype], zero)
    return lambda i: centred(x[i], broadcast(zero, i) if zero else None)


def _per_row(values: Buffer, a: Buffer) -> Buffer:
    """Reshapes scales or zero points so that they broadcast both to the left factor `a` and to the product."""
    if values.size == 1:
        return reshaped(values, [])
    values = reshaped(values, [*values.shape, 1]) if values.rank == 1 else values
    require_broadcast(values, [*a.shape[:-1], 1], "the scale or zero point for the rows")
    return values


def _per_column(values: Buffer, b: Buffer) -> Buffer:
    if values.size == 1:
        return reshaped(values, [])
    columns = (*b.shape[:-2], 1, b.shape[-1]) if b.rank > 1 else ()
    require_broadcast(values, columns, "the scale or zero point for the columns")
    return values


def _per_filter(values: Buffer, w: Buffer, trailing: int) -> Buffer:
    if values.size == 1:
        return reshaped(values, [])
    require_shape(values, w.shape[:1], "the filters' scale or zero point")
    return reshaped(values, [w.shape[0], *[1] * trailing])


def _scale_product(a: Buffer, b: Buffer) -> Buffer:
    require_dtype("the scales", FLOATS, a, b)
    return elementwise(lambda x, y: cast(x, DType.FLOAT32) * cast(y, DType.FLOAT32), a, b)


def _rescaled(sums: Buffer, scales: Buffer) -> Buffer:
    return elementwise(lambda total, scale: cast(total, DType.FLOAT32) * scale, sums, scales)


def _requantised(sums: Buffer, scales: Buffer, result_scale: Buffer, result_zero: Buffer) -> Buffer:
    out = quant_params(result_scale, result_zero, result_zero.dtype)
    ratios = elementwise(lambda scale: scale / out.scale, scales)
    return elementwise(lambda steps: saturated(steps, out.zero), _rescaled(sums, ratios))


@operator("MatMulInteger")
def matmul_integer(a: Buffer, b: Buffer, a_zero: Buffer | None = None, b_zero: Buffer | None = None) -> Buffer:
    left, right = _factor(a, a_zero and _per_row(a_zero, a)), _factor(b, b_zero and _per_column(b_zero, b))
    return matrix_product(a.shape, b.shape, left, right)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Buffer, a_scale: Buffer, a_zero: Buffer, b: Buffer, b_scale: Buffer, b_zero: Buffer, scale: Buffer, zero: Buffer
) -> Buffer:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return _requantised(sums, _matrix_scales(a, b, a_scale, b_scale), scale, zero)


def _matrix_scales(a: Buffer, b: Buffer, a_scale: Buffer, b_scale: Buffer) -> Buffer:
    scales = _scale_product(_per_row(a_scale, a), _per_column(b_scale, b))
    require(min(a.rank, b.rank) > 1 or scales.rank < 2, "a product with a vector takes no scales by row or by batch")
    return scales


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Buffer,
    b: Buffer,
    a_scale: Buffer,
    b_scale: Buffer,
    a_zero: Buffer | None = None,
    b_zero: Buffer | None = None,
    bias: Buffer | None = None,
) -> Buffer:
    y = _rescaled(matmul_integer(a, b, a_zero, b_zero), _matrix_scales(a, b, a_scale, b_scale))
    if not bias:
        return y
    require_dtype("the bias", [DType.FLOAT32], bias)
    require_shape(bias, y.shape[-1:], "the bias")
    return elementwise(Expr.__add__, y, bias)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Buffer, b: Buffer, b_scale: Buffer, b_zero: Buffer | None = None, bias: Buffer | None = None
) -> Buffer:
    require_dtype("the left factor", [DType.FLOAT32], a)
    steps, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Buffer,
    a_scale: Buffer,
    a_zero: Buffer | None,
    b: Buffer,
    b_scale: Buffer,
    b_zero: Buffer | None = None,
    c: Buffer | None = None,
    scale: Buffer | None = None,
    zero: Buffer | None = None,
    *,
    options: GemmOptions,
) -> Buffer:
    """`c` has the scale of the sums. Without a scale and zero point of its own, the result is float32."""
    require(a.rank == b.rank == 2, f"both factors must be matrices, but have ranks {a.rank} and {b.rank}")
    require(bool(scale) == bool(zero), "the result needs both a scale and a zero point, or neither")
    a, b = transpose(a) if options.transA else a, transpose(b) if options.transB else b
    sums = matmul_integer(a, b, a_zero, b_zero)
    if c:
        require_dtype("C", [DType.INT32], c)
        require_broadcast(c, sums.shape, "C")
        sums = elementwise(Expr.__add__, sums, c)
    require_dtype("the scales", FLOATS, a_scale)
    scales = _matrix_scales(a, b, elementwise(lambda s: options.alpha * s, a_scale), b_scale)
    return _requantised(sums, scales, scale, zero) if scale and zero else _rescaled(sums, scales)


def _integer_conv(
    x: Buffer, w: Buffer, x_zero: Buffer | None, w_zero: Buffer | None, b: Buffer | None, options: ConvOptions
) -> Buffer:
    """The padding holds the zero point, which stands for 0."""
    window = options.window(x, w)
    require_dtype("the operand and its zero point", [x.dtype], x_zero)
    require_dtype("the bias", [DType.INT32], b)
    padded = _factor(window.padded(x, scalar(x_zero) if x_zero else 0), x_zero and reshaped(x_zero, []))
    weight = _factor(w, w_zero and _per_filter(w_zero, w, w.rank - 1))
    return convolved(x.shape, w.shape, window, options.group, padded, weight, b)


@operator("ConvInteger")
def conv_integer(
    x: Buffer, w: Buffer, x_zero: Buffer | None = None, w_zero: Buffer | None = None, *, options: ConvOptions
) -> Buffer:
    return _integer_conv(x, w, x_zero, w_zero, None, options)


@operator("QLinearConv")
@operator("com.microsoft.QLinearConv")
def qlinear_conv(
    x: Buffer,
    x_scale: Buffer,
    x_zero: Buffer,
    w: Buffer,
    w_scale: Buffer,
    w_zero: Buffer,
    scale: Buffer,
    zero: Buffer,
    b: Buffer | None = None,
    *,
    options: ConvOptions,
    channels_last: int = 0,
) -> Buffer:
    def run(image: Buffer) -> Buffer:
        sums = _integer_conv(image, w, x_zero, w_zero, b, options)
        scales = _scale_product(reshaped(x_scale, []), _per_filter(w_scale, w, w.rank - 2))
        return _requantised(sums, scales, scale, zero)

    return channels_first(run, x) if channels_last else run(x)
