"""onnxruntime's operators on weights of a few bits, which are quantised in blocks that each have a scale.

Each defines its weights as a stage of floats. Lowering computes that stage inside its reader, and never stores it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, below, cast, const, guard, select, trusted_index
from compiler.ir.fields import Field
from compiler.ir.guards import checked_index
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Shape, Size, ceil_divide, product
from compiler.ir.tensor import Unsupported, compute, reduce, require, table
from compiler.ops.common import (
    axis_of,
    broadcast,
    one_of,
    replaced,
    require_dtype,
    require_equal,
    require_integers,
    require_shape,
    to_float32,
)
from compiler.ops.fused_layers import biased
from compiler.ops.products import matrix_product
from compiler.ops.quantization import NIBBLES, SIGNED_FLOAT8, centred, saturated
from compiler.ops.registry import operator

INT8_ACTIVATIONS = 4
"""This `accuracy_level` lets MatMulNBits round its other operand to int8."""

_FLOATS = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16

# These are the values of bitsandbytes' 16 codes. FP4 has a sign bit, and NF4 has quantiles of the normal distribution.
_FP4 = [sign * level / 12 for sign in (1, -1) for level in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


def _require_block_size(block_size: int) -> None:
    is_valid = block_size >= 16 and block_size.bit_count() == 1
    require(is_valid, f"block_size is {block_size}; it must be a power of 2, and at least 16")


def _require_product(a: Buffer, b: Buffer, K: int, N: int, block_size: int, *, depth: int) -> None:
    require(K > 0 and N > 0, f"K and N must be positive, but are {K} and {N}")
    _require_block_size(block_size)
    require_dtype("the operand", _FLOATS, a)
    require(a.rank > 0, "the operand cannot be a scalar")
    require_equal(a.shape[-1], depth, "the inner sizes of a matrix product")
    require_dtype("the weights", [DType.UINT8], b)


def _viewed(x: Buffer, shape: Sequence[Size], what: str) -> Callable[[Shape], Expr]:
    """Reads `x` as if it had this shape. Older quantisers store these operands flat."""
    require_equal(x.size, product(shape), f"the elements of {what} and those that the attributes imply")
    return lambda i: x[unflatten(flatten(i, shape), x.shape)]


def _field(byte_at: Callable[[Shape], Expr], i: Shape, bits: int) -> Expr:
    """Reads the integer at `i`, where each byte holds several neighbours along the last axis."""
    slots = 8 // bits
    return Field(byte_at((*i[:-1], i[-1] // slots)), i[-1] % slots, bits).value


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Buffer,
    b: Buffer,
    scales: Buffer,
    zero_points: Buffer | None = None,
    g_idx: Buffer | None = None,
    bias: Buffer | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Buffer:
    """The sum runs over blocks, the bytes of a block, and the slots of a byte. `g_idx` gives each term the number of
    the block whose scale it has. As in onnxruntime, that or zero points of floats keep `a` from being rounded."""
    if weight_prepacked:
        raise Unsupported("its weights are laid out for one kind of GPU; export the model without weight_prepacked")
    _require_product(a, b, K, N, block_size, depth=K)
    require_dtype("the scales", [a.dtype], scales)
    require_dtype("the zero points", [DType.UINT8, a.dtype], zero_points)
    if b.size == 0:  # This stands for a projection that has been left out.
        return biased(compute([*a.shape[:-1], N], lambda _: const(0, a.dtype)), bias)

    slots, blocks = 8 // one_of("bits", bits, [2, 4, 8]), ceil_divide(K, block_size)
    terms = blocks, block_size // slots, slots
    byte_at, scale_at = _viewed(b, [N, *terms[:2]], "the weights"), _viewed(scales, [N, blocks], "the scales")
    if g_idx:
        require_integers("g_idx", g_idx.dtype)
        require_shape(g_idx, [K if g_idx.size == K else product(terms)], "g_idx")

    def weight(i: Shape) -> Expr:
        column, block, byte, slot = i
        code = Field(byte_at((column, block, byte)), slot, bits).value
        if g_idx:
            term = flatten(i[1:], terms)
            block = checked_index(guard(below(term, g_idx.size), g_idx[term], 0), blocks)
        return _centred_code(code, zero_points, (column, block), (N, blocks), bits) * scale_at((column, block))

    weights = compute([N, *terms], weight)
    rounds = one_of("accuracy_level", accuracy_level, range(5)) == INT8_ACTIVATIONS
    left = _in_blocks(a, terms, rounds and not (g_idx or (zero_points and zero_points.dtype.is_float)))
    y = compute([*a.shape[:-1], N], lambda i: reduce("add", terms, lambda k: left(i[:-1], k) * weights[i[-1:] + k]))
    return biased(y, bias)


def _centred_code(code: Expr, zeros: Buffer | None, at: Shape, shape: Shape, bits: int) -> Expr:
    """Subtracts the zero point of the block `at`, and returns a float. `shape` counts the blocks along each axis."""
    if not zeros:
        return to_float32(centred(code, const(1 << bits - 1, DType.INT32)))
    if zeros.dtype.is_float:
        return to_float32(code) - _viewed(zeros, shape, "the zero points")(at)
    byte_at = _viewed(zeros, [*shape[:-1], ceil_divide(shape[-1] * bits, 8)], "the zero points")
    return to_float32(centred(code, _field(byte_at, at, bits)))


def _in_blocks(x: Buffer, terms: Shape, is_rounded: bool) -> Callable[[Shape, Shape], Expr]:
    """Returns a function that reads one term of a row. The last block is filled up with zeros.

    If `x` `is_rounded`, each block is quantised to int8, with a scale that takes its largest magnitude to 127."""
    (*rows, depth), blocks, length = x.shape, terms[0], product(terms[1:])

    def padded(i: Shape) -> Expr:
        term = i[-2] * length + i[-1]
        return guard(below(term, depth), x[(*i[:-2], term)], 0)

    values = compute([*rows, blocks, length], padded)
    if not is_rounded:
        return lambda row, k: values[(*row, k[0], flatten(k[1:], terms[1:]))]
    scales = compute([*rows, blocks], lambda i: reduce("max", [length], lambda j: abs(values[i + j])) / 127)
    codes = compute(values.shape, lambda i: saturated(values[i] * (1 / scales[i[:-1]]), const(0, DType.INT8)))
    return lambda row, k: to_float32(codes[(*row, k[0], flatten(k[1:], terms[1:]))]) * scales[(*row, k[0])]


@operator("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    a: Buffer,
    b: Buffer,
    absmax: Buffer,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Buffer:
    """The blocks run through the flat [N, K] matrix, across the ends of its rows. A byte's high half comes first."""
    _require_product(a, b, K, N, block_size, depth=K if transB else N)
    require_dtype("absmax", [a.dtype], absmax)
    byte_at = _viewed(b, [ceil_divide(N * K, 2)], "the weights")
    scale_at = _viewed(absmax, [ceil_divide(N * K, block_size)], "absmax")
    levels = table(np.array([_FP4, _NF4][one_of("quant_type", quant_type, [0, 1])], np.float32))

    def weight(i: Shape) -> Expr:
        at = flatten(i, (N, K))
        code = Field(byte_at((at // 2,)), 1 - at % 2, 4).value
        return levels[trusted_index(code, 16)] * scale_at((at // block_size,))

    weights, step = compute([N, K], weight), -1 if transB else 1
    return matrix_product(a.shape, weights.shape[::step], lambda i: a[i], lambda i: weights[i[::step]])


@operator("com.microsoft.GatherBlockQuantized", moves_data=True)
def gather_block_quantized(
    data: Buffer,
    indices: Buffer,
    scales: Buffer,
    zero_points: Buffer | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Buffer:
    """uint8 data holds fields of so many `bits` along its last axis. An index out of bounds gives zeros."""
    require_dtype("the data", [DType.UINT8, *NIBBLES, *SIGNED_FLOAT8], data)
    require_dtype("the scales", _FLOATS, scales)
    require_dtype("the data and its zero points", [data.dtype], zero_points)
    require_integers("the indices", indices.dtype)
    gathered, blocked = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    has_fields, shape = data.dtype == DType.UINT8, data.shape
    if has_fields:
        message = "uint8 data must be gathered along its first axis, and quantised along its last, which must differ"
        require(gathered == 0 < blocked == data.rank - 1, message)
        shape = (*shape[:-1], shape[-1] * (8 // one_of("bits", bits, [2, 4, 8])))
    if not (data.dtype.is_float and block_size == 0):
        _require_block_size(block_size)
    length = block_size or shape[blocked]
    blocks = replaced(shape, blocked, ceil_divide(shape[blocked], length))
    shared = [1 if data.dtype.is_float and own == 1 else size for own, size in zip(scales.shape, blocks)]
    require_shape(scales, replaced(shared, blocked, blocks[blocked]) if len(shared) == data.rank else blocks, "scales")
    if zero_points and not has_fields:
        require(not data.dtype.is_float, "8-bit floats have no zero points")
        require_shape(zero_points, blocks, "the zero points")

    def element(i: Shape) -> Expr:
        after, extent = gathered + indices.rank, shape[gathered]
        given = cast(indices[i[gathered:after]], DType.INT64)
        row = select(given < 0, given + extent, given)
        at = (*i[:gathered], trusted_index(row, extent), *i[after:])
        block = replaced(at, blocked, at[blocked] // length)
        if has_fields:
            steps = _centred_code(_field(data.__getitem__, at, bits), zero_points, block, blocks, bits)
        else:
            steps = to_float32(centred(data[at], zero_points[block] if zero_points else None))
        return cast(guard((row >= 0) & (row < extent), steps * to_float32(broadcast(scales, block)), 0), scales.dtype)

    return compute(replaced(shape, gathered, *indices.shape), element)
