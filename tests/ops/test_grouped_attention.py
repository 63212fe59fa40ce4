"""GroupQueryAttention and onnxruntime's RotaryEmbedding, against onnxruntime."""

import numpy as np

from compiler.errors import InvalidModel, UnsupportedOps
from compiler.verify.compare import Limits
from tests.support.expecting import assert_faults, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right, oracle

GQA, ROTARY = "com.microsoft.GroupQueryAttention", "com.microsoft.RotaryEmbedding"
HEADS = {"num_heads": 4, "kv_num_heads": 2}


def tables(pairs=8, dtype=np.float32):
    return np.cos(normal(12, pairs)).astype(dtype), np.sin(normal(12, pairs)).astype(dtype)


def attention(graph, lengths, tokens, past, *more, total=None, packed=True, dtype=np.float32, outputs=3, **options):
    """The rows of the batch have these `lengths`, the new tokens included. A head has 32 features."""
    batch, widths = len(lengths), [256] if packed else [128, 64, 64]
    new = [graph.input(normal(batch, tokens, width, dtype=dtype, seed=n)) for n, width in enumerate(widths)]
    cache = [None if past is None else graph.input(normal(batch, 2, past, 32, dtype=dtype, seed=n)) for n in range(2)]
    last, total = graph.input(np.int32(lengths) - 1), np.int32(total or (past or 0) + tokens)
    graph.node(GQA, *[*new, None, None][:3], *cache, last, total, *more, outputs=outputs, **HEADS, **options)
    return last


def test_prompts_steps_and_padded_batches():
    graph = Graph()
    attention(graph, [5, 2], 5, None, *tables(16), do_rotary=1)
    attention(graph, [5, 1], 5, 0, local_window_size=2, packed=False)  # A padding token may see no key at all.
    attention(graph, [7, 3, 1], 1, 6, *tables(), do_rotary=1, rotary_interleaved=1)
    attention(graph, [6], 2, 9, *tables(), total=6, do_rotary=1, scale=0.3)  # The cache has room already.
    attention(graph, [3], 2, 9, total=2)  # A first run may state a length beyond the total.
    attention(graph, [4, 2], 4, 0, causal=0)
    assert_right(graph.model(), graph.feeds)


def test_options_of_the_scores():
    graph = Graph()
    attention(graph, [7], 3, 4, None, None, None, normal(1, 4, 3, 7), softcap=1.5, qk_output=1, outputs=4)
    attention(graph, [7], 3, 4, None, None, None, None, normal(4), local_window_size=3, qk_output=2, outputs=4)
    attention(graph, [6], 3, 4, *tables(), graph.input(ints(9, 2, 5)[None]), do_rotary=1, smooth_softmax=1)
    attention(graph, [2, 2], 2, 0, *tables(), graph.input(ints(3, 9, 1, 1).reshape(2, 2)), do_rotary=1)
    assert_right(graph.model(), graph.feeds)


def test_a_sliding_cache_before_and_after_it_is_full():
    graph, sliding = Graph(), {"sliding_window_cache": 1, "local_window_size": 3}
    attention(graph, [2, 2], 2, 6, total=2, **sliding)
    attention(graph, [9], 9, 6, *tables(), total=9, do_rotary=1, **sliding)  # The tokens alone overflow it.
    attention(graph, [3, 6, 7, 8, 10, 11], 1, 6, *tables(), total=11, do_rotary=1, **sliding)
    attention(graph, [13], 10, 6, None, None, None, normal(1, 4, 10, 13), total=13, **sliding)
    attention(graph, [9, 2], 1, 3, None, None, None, normal(2, 1, 1, 9), total=9, **sliding)
    want = oracle(graph.model(), graph.feeds)
    held = [[2, 2], [5], [3, 6, 3, 4, 6, 3], [5], [3, 2]]  # Beyond these, onnxruntime's caches are not initialised.
    caches = [y for n, y in enumerate(want.values()) if n % 3]
    for cache, counts in zip(caches, (each for each in held for _ in range(2)), strict=True):
        for row, count in zip(cache, counts, strict=True):
            row[:, count:] = 0
    assert_right(graph.model(), graph.feeds, want=list(want.values()))


def test_float16():
    graph = Graph()
    attention(graph, [6], 2, 4, *tables(dtype=np.float16), dtype=np.float16, do_rotary=1)
    assert_right(graph.model(), graph.feeds, limits=Limits(5e-3, 3e-3))


def test_a_length_that_does_not_fit_ends_the_run():
    graph = Graph()
    last = attention(graph, [6], 2, 4)
    assert_faults(graph, *(("a row's length must cover", {last: np.int32([bad])}) for bad in (0, 6, -1, 2**31 - 1)))


def test_rotary_embedding():
    graph, positions = Graph(), ints(3, 0, 11, 5, 5, 1).reshape(2, 3)
    flat, in_heads = graph.input(normal(2, 3, 64)), graph.input(normal(2, 4, 3, 16))
    graph.node(ROTARY, flat, graph.input(positions), *tables())
    graph.node(ROTARY, flat, graph.input(ints(4)), *tables(4), num_heads=2, rotary_embedding_dim=8, interleaved=1)
    graph.node(ROTARY, in_heads, given := graph.input(positions), *tables(2), num_heads=4, rotary_embedding_dim=4)
    assert_right(graph.model(), graph.feeds)
    assert_faults(graph, ("outside the rotary tables", {given: positions + 1}))


def test_what_is_refused():
    cache = [normal(1, 2, 12, 32)]
    operands = [normal(1, 1, 256)], None, None, cache, cache, [np.int32([12])]
    assert_refused(InvalidModel, "the context is full", GQA, *operands, np.int32(13), *tables(), do_rotary=1, **HEADS)
    assert_refused(InvalidModel, "the cache has 12 positions", GQA, *operands, np.int32(15), **HEADS)
    assert_refused(InvalidModel, "do not divide", GQA, *operands, np.int32(13), num_heads=3, kv_num_heads=2)
    assert_refused(
        UnsupportedOps, "quantises its cache", GQA, *operands, np.int32(13), k_quant_type="PER_TENSOR", **HEADS
    )
    sliding = {"sliding_window_cache": 1, "local_window_size": 13}
    assert_refused(InvalidModel, "the window needs 13", GQA, *operands, np.int32(13), **sliding, **HEADS)
