"""The layers that onnxruntime's optimisers fuse, taken apart again into operators that the backends know."""

from collections.abc import Mapping, Sequence
from functools import partial
from inspect import signature

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, cast, const, equal, non_negative
from compiler.ir.guards import checked_index
from compiler.ir.sizes import Shape
from compiler.ir.tensor import Malformed, compute, converted, reduce, require
from compiler.ops import common
from compiler.ops.activations import FUSED_ACTIVATIONS, gelu, sigmoid
from compiler.ops.common import FLOATS, broadcast, elementwise, require_broadcast, require_dtype, require_shape, show
from compiler.ops.convolution import ConvOptions, conv
from compiler.ops.normalization import layer_normalization, rms_normalized
from compiler.ops.products import GemmOptions, gemm, matmul
from compiler.ops.quantization import dequantised
from compiler.ops.registry import operator
from compiler.ops.shaping import transpose


def require_floats(first: Buffer, *others: Buffer | None) -> None:
    require_dtype("the operands", FLOATS, first)
    require_dtype("like the first, the operands", [first.dtype], *others)


def biased(x: Buffer, bias: Buffer | None) -> Buffer:
    require_floats(x, bias)
    if not bias:
        return x
    require_shape(bias, x.shape[-1:], "the bias")
    return elementwise(Expr.__add__, x, bias)


@operator("com.microsoft.Gelu")
@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Buffer, bias: Buffer | None = None) -> Buffer:
    return gelu(biased(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Buffer, bias: Buffer | None = None) -> Buffer:
    return gelu(biased(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Buffer, *, alpha: float = 1.702) -> Buffer:
    require_floats(x)
    return elementwise(lambda value: value * sigmoid(value * alpha), x)


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Buffer,
    w: Buffer,
    b: Buffer | None = None,
    residual: Buffer | None = None,
    *,
    options: ConvOptions,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Buffer:
    """The residual is added before the activation. `activation_params` are the activation's parameters, in order."""
    require_floats(x, w, b, residual)
    y = conv(x, w, b, options=options)
    if residual:
        require_shape(residual, y.shape, "the tensor to add")
        y = elementwise(Expr.__add__, y, residual)
    return _activated(y, activation, dict(zip(_parameters_of(activation), activation_params))) if activation else y


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Buffer,
    b: Buffer,
    c: Buffer | None = None,
    *,
    options: GemmOptions,
    beta: float = 1.0,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Buffer:
    require_floats(a, b, c)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(gemm(a, b, c, options=options, beta=beta), activation, given)


def _parameters_of(activation: str) -> list[str]:
    function = FUSED_ACTIVATIONS[common.one_of("activation", activation.lower(), FUSED_ACTIVATIONS)]
    return list(signature(function).parameters)[1:]


def _activated(y: Buffer, activation: str, given: Mapping[str, float | None]) -> Buffer:
    """As in onnxruntime, every parameter that the activation has must be given, and any other is ignored."""
    values = {name: given.get(name) for name in _parameters_of(activation)}
    require(None not in values.values(), f"the activation {activation} needs values for {' and '.join(values)}")
    return elementwise(partial(FUSED_ACTIVATIONS[activation.lower()], **values), y)


@operator("com.microsoft.TransposeMatMul")
@operator("com.microsoft.FusedMatMul")
def fused_matmul(a: Buffer, b: Buffer, *, options: GemmOptions, transBatchA: int = 0, transBatchB: int = 0) -> Buffer:
    """`transBatch` moves the first axis to just before the last, and `trans` then swaps those two."""
    require_floats(a, b)

    def arranged(x: Buffer, batch: int, swap: int) -> Buffer:
        if x.rank < 2 or not (batch or swap):
            return x
        *outer, rows, columns = [*range(1, x.rank - 1), 0, x.rank - 1] if batch else range(x.rank)
        return transpose(x, perm=[*outer, columns, rows] if swap else [*outer, rows, columns])

    y = matmul(arranged(a, transBatchA, options.transA), arranged(b, transBatchB, options.transB))
    return y if options.alpha == 1 else elementwise(lambda value: value * options.alpha, y)


@operator("SimplifiedLayerNormalization", moves_data=True, is_unofficial=True)
def simplified_layer_normalization(
    x: Buffer, scale: Buffer, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Buffer]:
    """This is RMSNormalization, with the inverse of the root mean square as a second result."""
    require_dtype("the operands", FLOATS, x, scale)
    y, inverse = rms_normalized(x, scale, axis, epsilon)
    return [y, converted(inverse, common.dtype_of(stash_type))]


def _residual(x: Buffer, skip: Buffer, bias: Buffer | None) -> Buffer:
    require_floats(x, skip, bias)
    require_broadcast(skip, x.shape, "the skipped tensor")
    wide = common.working_type(x.dtype)
    total = elementwise(lambda a, b: cast(a, wide) + cast(b, wide), x, skip)
    return biased(total, bias and converted(bias, wide))


@operator("com.microsoft.SkipLayerNormalization", moves_data=True)
def skip_layer_normalization(
    x: Buffer,
    skip: Buffer,
    gamma: Buffer,
    beta: Buffer | None = None,
    bias: Buffer | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Buffer]:
    """Returns the result, the mean, the inverse standard deviation, and the sum that was normalised."""
    total = _residual(x, skip, bias)
    y, mean, inverse = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return [converted(y, x.dtype), mean, inverse, converted(total, x.dtype)]


@operator("com.microsoft.SkipSimplifiedLayerNormalization", moves_data=True)
def skip_rms_normalization(
    x: Buffer, skip: Buffer, gamma: Buffer, bias: Buffer | None = None, *, epsilon: float = 1e-12
) -> list[Buffer]:
    """Returns the same four results as SkipLayerNormalization. The mean is 0, because none is subtracted."""
    total = _residual(x, skip, bias)
    y, inverse = rms_normalized(total, gamma, -1, epsilon)
    mean = compute(inverse.shape, lambda _: const(0, inverse.dtype))
    return [converted(y, x.dtype), mean, inverse, converted(total, x.dtype)]


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    words: Buffer,
    segments: Buffer | None,
    word_table: Buffer,
    position_table: Buffer,
    segment_table: Buffer | None,
    gamma: Buffer,
    beta: Buffer,
    mask: Buffer | None = None,
    positions: Buffer | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Buffer]:
    """Returns the result, the number of ones in each row of the mask, and the sum that was normalised."""
    require_floats(word_table, position_table, segment_table, gamma, beta)
    require_dtype("the ids and the mask", [DType.INT32], words, segments, mask, positions)
    require(words.rank == 2, f"the ids must have rank 2, but have shape {show(words.shape)}")
    require(bool(segments) == bool(segment_table), "segment ids and their table must be given together")
    for table in filter(None, [word_table, position_table, segment_table]):
        require_shape(table, [*(table.shape[:1] or [1]), gamma.size], "each table")
    for ids in filter(None, [segments, mask]):
        require_shape(ids, words.shape, "each of the segment ids and the mask")
    if positions:
        require_broadcast(positions, words.shape, "the position ids")
    else:
        known = position_table.shape[0]
        require(non_negative(known - words.shape[1]), f"{words.shape[1]} tokens are more than the {known} positions")

    def embedded(i: Shape) -> Expr:
        def row(table: Buffer, ids: Buffer) -> Expr:
            return table[checked_index(broadcast(ids, i[:2]), table.shape[0]), i[2]]

        total = row(word_table, words) + (row(position_table, positions) if positions else position_table[i[1:]])
        return total + row(segment_table, segments) if segments and segment_table else total

    def length(i: Shape) -> Expr:
        if not mask:
            return const(0, DType.INT32)
        return reduce("add", words.shape[1:], lambda k: cast(equal(mask[i + k], 1), DType.INT32))

    total = compute([*words.shape, gamma.size], embedded)
    return [layer_normalization(total, gamma, beta, epsilon=epsilon)[0], compute(words.shape[:1], length), total]


@operator("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_normalization(
    words: Buffer, segments: Buffer | None, *others: Buffer | None, epsilon: float = 1e-12
) -> list[Buffer]:
    """`others` holds the three tables, gamma and beta; the mask; then those five tensors' scales and zero points."""
    require(len(others) == 16, f"it must have 18 inputs, but has {len(others) + 2}")

    def floats(x: Buffer | None, scale: Buffer | None, zero: Buffer | None) -> Buffer:
        if not (x and scale):
            raise Malformed("only the segments' table can be left out, and each table needs its scale")
        return dequantised(x, scale, zero)

    word, position, segment, gamma, beta = zip(others[:5], others[6:11], others[11:])
    tables = floats(*word), floats(*position), segments and floats(*segment)
    affine = floats(*gamma), floats(*beta)
    return embed_layer_normalization(words, segments, *tables, *affine, others[5], epsilon=epsilon)[:2]
