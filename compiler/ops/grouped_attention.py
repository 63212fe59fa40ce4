"""onnxruntime's GroupQueryAttention: attention over a cache, in which a group of query heads shares each key.

Queries have the shape [batch, key head, token, member of the group, feature]. All the queries of a key head are then
rows of one product, which reads each key once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import (
    Buffer,
    Expr,
    apply,
    as_expr,
    below,
    const,
    equal,
    maximum,
    minimum,
    non_negative,
    select,
)
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import Malformed, Unsupported, compute, converted, reduce, require
from compiler.ops import common
from compiler.ops.common import broadcast, elementwise, fixed, one_of, require_dtype, require_shape, show, single_size
from compiler.ops.fused_layers import require_floats
from compiler.ops.kv_cache import Lengths, SlidingWindow, appended
from compiler.ops.reductions import reduced
from compiler.ops.registry import operator
from compiler.ops.rotary import Rotation
from compiler.ops.shaping import reshaped, transpose

_KEY_AXIS = 4  # The scores are [batch, key head, token, member, key].


@dataclass(frozen=True, kw_only=True)
class _Options:
    """A `scale` of 0 means `1 / sqrt(head size)`. A query sees `local_window_size` keys, its own included."""

    num_heads: int
    kv_num_heads: int
    causal: int = 1
    local_window_size: int = -1
    qk_output: int = 0
    scale: float = 0.0
    smooth_softmax: int = -1
    softcap: float = 0.0


@operator("com.microsoft.GroupQueryAttention", moves_data=True, inputs=("",) * 6 + ("total_sequence_length",))
def group_query_attention(
    query: Buffer,
    key: Buffer | None,
    value: Buffer | None,
    past_key: Buffer | None,
    past_value: Buffer | None,
    seqlens_k: Buffer,
    cos: Buffer | None = None,
    sin: Buffer | None = None,
    position_ids: Buffer | None = None,
    attention_bias: Buffer | None = None,
    head_sink: Buffer | None = None,
    *later_inputs: Buffer | None,
    total_sequence_length: Any,
    options: _Options,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> list[Buffer]:
    """Without `key` and `value`, `query` holds all three side by side. Returns the result and the new caches."""
    if any(later_inputs) or {k_quant_type, v_quant_type} != {"NONE"}:
        what = "quantises its cache, normalises its heads, or has query_seqlens"
        raise Unsupported(f"it {what}; export the model without that option")
    require_floats(query, key, value, past_key, past_value, cos, sin, attention_bias, head_sink)
    require(bool(past_key) == bool(past_value), "past keys and values must be given together")
    require_dtype("seqlens_k", [DType.INT32], seqlens_k)
    wide = common.working_type(query.dtype)
    q, k, v = _in_heads(converted(query, wide), key and converted(key, wide), value and converted(value, wide), options)
    batch, _, tokens, _ = k.shape
    common.require_equal(seqlens_k.size, batch, "the elements of seqlens_k and the rows of the batch")
    past = past_key.shape[2] if past_key and past_key.rank == 4 else 0
    lengths = Lengths(tokens, past, single_size(total_sequence_length), reshaped(seqlens_k, [batch]))
    for cache in filter(None, (past_key, past_value)):
        require_shape(cache, [*k.shape[:2], past, k.shape[3]], "each of the past keys and values")
    kept = lengths.kept(is_lenient=bool(options.causal) and not sliding_window_cache)
    is_known = lengths.is_first | below(batch, 2) | below(tokens, 2)  # Otherwise a row's padding could lie anywhere.
    require(is_known, "several rows can bring several tokens only at the start of their sequences")

    def turned(x: Buffer) -> Buffer:
        if not do_rotary:
            return x
        if not (cos and sin):
            raise Malformed("do_rotary is set, but there are no tables of cosines and sines")
        rotation = Rotation(converted(cos, wide), converted(sin, wide), bool(rotary_interleaved))
        require(non_negative(cos.shape[0] - lengths.total), f"the context is full: it has {cos.shape[0]} positions")
        return rotation.applied(x, lambda i: _position(i[0], i[2], kept, position_ids, lengths))

    q, k, (bias, sinks) = turned(q), turned(k), (x and converted(x, wide) for x in (attention_bias, head_sink))
    if window := SlidingWindow(options.local_window_size, lengths, kept) if sliding_window_cache else None:
        if options.qk_output:
            raise Unsupported("it gives the scores of a sliding cache")
        (lengths, kept), bias = window.from_first_held(), bias and window.columns(bias)
    length = lengths.total if window else lengths.present()
    caches = appended(past_key, k, kept, length, query.dtype), appended(past_value, v, kept, length, query.dtype)
    keys, values = (converted(x, wide) for x in caches)
    y, *scores = _attend(q, keys, values, kept, lengths, bias, sinks, options)
    presents = map(window.present, caches) if window else caches
    return [converted(y, query.dtype), *presents, *(converted(x, query.dtype) for x in scores)]


def _in_heads(query: Buffer, key: Buffer | None, value: Buffer | None, options: _Options) -> list[Buffer]:
    """Returns the queries, and the keys and values as [batch, head, token, feature]."""
    heads, kv_heads = options.num_heads, options.kv_num_heads
    require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads} heads do not divide into {kv_heads} groups")
    require(bool(key) == bool(value), "keys and values must be given together")
    require(query.rank == 3, f"the query must be [batch, token, feature], but has shape {show(query.shape)}")
    (batch, tokens, width), count = query.shape, heads if key else heads + 2 * kv_heads
    size = fixed(width, "the number of features") // count
    require(size > 0 and size * count == width, f"{width} features do not divide into {count} heads")
    for x in filter(None, (key, value)):
        require_shape(x, [batch, tokens, kv_heads * size], "each of the keys and the values")

    def split(own: Buffer | None, first_head: int) -> Buffer:
        x, first = (own, 0) if own else (query, first_head)
        return compute([batch, kv_heads, tokens, size], lambda i: x[i[0], i[2], (first + i[1]) * size + i[3]])

    group = heads // kv_heads
    q = compute(
        [batch, kv_heads, tokens, group, size], lambda i: query[i[0], i[2], (i[1] * group + i[3]) * size + i[4]]
    )
    return [q, split(key, heads), split(value, heads + kv_heads)]


def _position(row: Size, token: Size, kept: Buffer, given: Buffer | None, lengths: Lengths) -> Expr:
    """In a sequence's first run, onnxruntime counts on from the very first of the positions that are `given`."""
    if not given:
        return kept[row] + token
    require_dtype("the positions", [DType.INT64], given)
    require_shape(given, [*kept.shape, lengths.tokens], "the positions")
    return select(lengths.is_first, given[0, 0] + token, given[row, token])


def _attend(
    q: Buffer,
    keys: Buffer,
    values: Buffer,
    kept: Buffer,
    lengths: Lengths,
    bias: Buffer | None,
    sinks: Buffer | None,
    options: _Options,
) -> list[Buffer]:
    """Returns the result, and the scores if `qk_output` asks for them: 1 before the softmax, and 2 after it."""
    (batch, kv_heads, tokens, group, size), total = q.shape, lengths.total
    shape, by_head = (batch, kv_heads, tokens, group, total), (batch, options.num_heads, tokens, total)
    require(options.causal == 1 or options.local_window_size < 0, "a local window needs causal attention")
    if bias:
        common.require_broadcast(bias, by_head, "the attention bias")
    if sinks:
        require_shape(sinks, [options.num_heads], "head_sink")

    def score(i: Shape) -> Expr:
        value = reduce("add", [size], lambda k: q[i[:4] + k] * keys[i[:2] + i[4:] + k])
        value *= options.scale or 1 / math.sqrt(fixed(size, "the size of a head"))
        value = apply("tanh", value / options.softcap) * options.softcap if options.softcap > 0 else value
        return value + broadcast(bias, (i[0], i[1] * group + i[3], i[2], i[4])) if bias else value

    def is_visible(i: Shape) -> Expr:
        key, own, window = as_expr(i[4], DType.INT32), kept[i[0]] + i[2], options.local_window_size
        visible = key <= (minimum(own, lengths.last[i[0]]) if options.causal else lengths.last[i[0]])
        return visible & (key > own - min(window, DType.INT32.highest)) if window >= 0 else visible

    def sink(i: Shape) -> Expr:
        return sinks[i[1] * group + i[3]] if sinks else const(0 if options.smooth_softmax == 1 else -np.inf, q.dtype)

    scores = compute(shape, score)
    shares = _softmax(compute(shape, lambda i: select(is_visible(i), scores[i], -np.inf)), sink)
    mixed = compute(q.shape, lambda i: reduce("add", [total], lambda k: shares[i[:4] + k] * values[i[:2] + k + i[4:]]))
    y = reshaped(transpose(mixed, perm=[0, 2, 1, 3, 4]), [batch, tokens, options.num_heads * size])
    if not one_of("qk_output", options.qk_output, [0, 1, 2]):
        return [y]
    shown = shares if options.qk_output == 2 else compute(shape, lambda i: select(is_visible(i), scores[i], 0))
    return [y, reshaped(transpose(shown, perm=[0, 1, 3, 2, 4]), by_head)]


def _softmax(scores: Buffer, sink: Callable[[Shape], Expr]) -> Buffer:
    """The `sink` is one more score, whose share goes nowhere. A query that sees no key gives no shares."""
    highest, lowest = reduced("max", scores.shape, [_KEY_AXIS], lambda i: scores[i]), float(scores.dtype.finfo.min)
    top = compute(highest.shape, lambda i: maximum(maximum(highest[i], sink(i)), lowest))
    powers = elementwise(lambda value, shift: apply("exp_flushed", value - shift), scores, top)
    sums = reduced("add", scores.shape, [_KEY_AXIS], lambda i: powers[i])

    def inverse(i: Shape) -> Expr:
        total = sums[i] if sink(i) is const(-np.inf, top.dtype) else sums[i] + apply("exp_flushed", sink(i) - top[i])
        return select(equal(total, 0), 0, 1 / total)

    return elementwise(Expr.__mul__, powers, compute(sums.shape, inverse))
