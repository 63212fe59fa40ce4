"""onnxruntime's attention operators. Inside, queries, keys and values have the shape [batch, head, token, feature]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, below, const, guard, same, select
from compiler.ir.sizes import Shape, Size, total
from compiler.ir.tensor import Unsupported, compute, require
from compiler.ops.common import broadcast, fixed, require_broadcast, require_dtype, require_equal, require_shape, show
from compiler.ops.fused_layers import biased, require_floats
from compiler.ops.integer_products import matmul_integer_to_float
from compiler.ops.normalization import softmax_over
from compiler.ops.products import matmul
from compiler.ops.registry import operator
from compiler.ops.shaping import concat, reshaped, transpose


@dataclass(frozen=True, kw_only=True)
class _Options:
    """A masked score is not dropped, but has `mask_filter_value` added. A `scale` of 0 means `1 / sqrt(head size)`."""

    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: int = 0


def _attend(
    q: Buffer, k: Buffer, v: Buffer, past: Size, mask: Buffer | None, bias: Buffer | None, options: _Options
) -> Buffer:
    """Computes attention, and concatenates the heads' results. The first `past` keys come before the first query."""
    batch, heads, tokens, features = q.shape
    require_floats(q, k, v, bias)
    require_shape(k, [batch, heads, k.shape[2], features], "split into heads, the keys")
    require_shape(v, [*k.shape[:3], v.shape[3]], "split into heads, the values")
    products = matmul(q, transpose(k, perm=[0, 1, 3, 2]))
    scale = options.scale or 1 / math.sqrt(max(fixed(features, "the size of a head"), 1))
    visible = mask and _mask_test(mask, batch, tokens, k.shape[2])
    if bias:
        require_broadcast(bias, products.shape, "the attention bias")

    def score(i: Shape) -> Expr:
        n, _, query, key = i
        value = products[i] * scale
        value = value + broadcast(bias, i) if bias else value
        if visible:
            value = value + select(visible(n, query, key), 0, const(options.mask_filter_value, q.dtype))
        if options.unidirectional:  # The last query sees every key, however many there are.
            hidden = below(past + query, key) & below(query, tokens - 1)
            value = select(hidden, float(np.finfo(q.dtype.numpy).min), value)
        return value

    mixed = matmul(softmax_over(compute(products.shape, score), [3]), v)
    return reshaped(transpose(mixed, perm=[0, 2, 1, 3]), [batch, tokens, heads * v.shape[3]])


def _mask_test(mask: Buffer, batch: Size, queries: Size, keys: Size) -> Callable[[Size, Size, Size], Expr]:
    """Returns a function that tells whether, in one row of the batch, a query may see a key.

    A mask holds a flag for each key, or for each query and key, or else where each row's keys end and then start.
    """
    require_dtype("the mask", [DType.INT32], mask)
    if mask.rank == 1 and mask.size != 3 * batch + 2:  # That length marks a packed form, refused below.
        require(same(mask.size, batch) | same(mask.size, 2 * batch), f"{mask.size} lengths do not fit {batch} rows")
        return lambda n, _, key: (mask[n] > key) & (guard(below(batch, mask.size), mask[batch + n], 0) <= key)
    if mask.rank == 2:  # A single flag for a whole row shifts all its scores equally, so it is ignored.
        require_broadcast(mask, [batch, keys], "a mask of keys")
        return lambda n, _, key: (broadcast(mask, (n, key)) > 0) | below(mask.shape[1], keys)
    if mask.rank == 3:
        require_shape(mask, [batch, queries, keys], "a mask of queries and keys")
        return lambda n, query, key: mask[n, query, key] > 0
    raise Unsupported(
        f"its mask has shape {show(mask.shape)}; it takes [batch], [2 * batch], [batch, keys] or [batch, queries, keys]"
    )


def _split_heads(x: Buffer, heads: int, start: Size, width: Size) -> Buffer:
    """Takes `width` columns of a [batch, token, column] tensor, from `start` on, and splits them into heads."""
    require(heads > 0, f"num_heads is {heads}; it must be positive")
    require(same(width % heads, 0), f"{width} features do not divide into {heads} heads")
    size = width // heads
    return compute([x.shape[0], heads, x.shape[1], size], lambda i: x[i[0], i[2], start + i[1] * size + i[3]])


def _append_to_past(past: Buffer | None, new: Buffer) -> Buffer:
    require_floats(new, past)
    return concat(past, new, axis=2) if past else new


def _self_attention(
    projected: Buffer,
    widths: Sequence[Size] | None,
    past: Buffer | None,
    mask: Buffer | None,
    bias: Buffer | None,
    options: _Options,
) -> list[Buffer]:
    """`projected` holds queries, keys and values side by side. `past` and the second result stack keys on values."""
    require(projected.rank == 3, "the input must have the shape [batch, token, feature], and the weights rank 2")
    widths = widths or [projected.shape[2] // 3] * 3
    require(len(widths) == 3, f"qkv_hidden_sizes {show(widths)} must have 3 entries")
    require_equal(total(widths), projected.shape[2], "the weights' columns and the sizes of query, key and value")
    q, k, v = map(partial(_split_heads, projected, options.num_heads), accumulate(widths, initial=0), widths)
    if past:
        require_shape(past, [2, *k.shape[:2], *(past.shape[3:4] or [1]), k.shape[3]], "the past")
        k = _append_to_past(compute(past.shape[1:], lambda i: past[(0, *i)]), k)
        v = _append_to_past(compute(past.shape[1:], lambda i: past[(1, *i)]), v)
    y = _attend(q, k, v, past.shape[3] if past else 0, mask, bias, options)
    if k.shape != v.shape:  # Keys and values of different widths cannot be stacked into a second result.
        return [y]
    return [y, compute([2, *k.shape], lambda i: select(below(i[0], 1), k[i[1:]], v[i[1:]]))]


def _refuse_unsupported(do_rotary: int, shares_buffer: object) -> None:
    if do_rotary:
        raise Unsupported("do_rotary is set; export the model with RotaryEmbedding as a node of its own")
    if shares_buffer:
        raise Unsupported("its past and present share one buffer; export the model with separate ones")


@operator("com.microsoft.Attention")
def attention(
    x: Buffer,
    weights: Buffer,
    bias: Buffer | None = None,
    mask: Buffer | None = None,
    past: Buffer | None = None,
    attention_bias: Buffer | None = None,
    past_length: Buffer | None = None,
    *,
    options: _Options,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
) -> list[Buffer]:
    _refuse_unsupported(do_rotary, past_present_share_buffer or past_length)
    require_floats(x, weights)
    return _self_attention(biased(matmul(x, weights), bias), qkv_hidden_sizes, past, mask, attention_bias, options)


@operator("com.microsoft.QAttention")
def quantised_attention(
    x: Buffer,
    weights: Buffer,
    bias: Buffer,
    x_scale: Buffer,
    weight_scale: Buffer,
    mask: Buffer | None = None,
    x_zero: Buffer | None = None,
    weight_zero: Buffer | None = None,
    past: Buffer | None = None,
    *,
    options: _Options,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Buffer]:
    """Only the projection into queries, keys and values is quantised."""
    _refuse_unsupported(do_rotary, past_present_share_buffer)
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, None, past, mask, None, options)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Buffer,
    key: Buffer | None = None,
    value: Buffer | None = None,
    bias: Buffer | None = None,
    mask: Buffer | None = None,
    attention_bias: Buffer | None = None,
    past_key: Buffer | None = None,
    past_value: Buffer | None = None,
    past_length: Buffer | None = None,
    cache_indirection: Buffer | None = None,
    *,
    options: _Options,
    outputs: int = 1,
) -> list[Buffer]:
    """Keys and values of rank 4 are already split and biased. The last two results append them to the past ones."""
    _refuse_unsupported(0, past_length or cache_indirection)
    if outputs > 3:
        raise Unsupported("it gives its scores as a fourth output; export the model without that")
    if not (key and value):
        raise Unsupported("its keys and values are packed in one tensor; export the model for a CPU, with three inputs")
    require_floats(query, key, value, bias)
    require(query.rank == 3 and key.rank == value.rank in (3, 4), "the query must have rank 3, key and value 3 or 4")
    require(bool(past_key) == bool(past_value), "past keys and values must be given together")
    widths = [x.shape[2] if x.rank == 3 else options.num_heads * x.shape[3] for x in (query, key, value)]
    if bias:
        require_shape(bias, [total(widths)], "the bias")

    def in_heads(x: Buffer, start: Size) -> Buffer:
        if x.rank == 4:
            return x
        shifted = biased(x, bias and compute(x.shape[2:], lambda i: bias[start + i[0]]))
        return _split_heads(shifted, options.num_heads, 0, x.shape[2])

    q, k, v = map(in_heads, (query, key, value), accumulate(widths, initial=0))
    k, v = _append_to_past(past_key, k), _append_to_past(past_value, v)
    return [_attend(q, k, v, past_key.shape[2] if past_key else 0, mask, attention_bias, options), k, v]
