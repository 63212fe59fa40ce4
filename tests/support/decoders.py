"""Tiny decoders with seeded weights, in the two forms that exporters write."""

import numpy as np
import onnxruntime

from tests.support.graphs import normal, parse

VOCABULARY, WIDTH, CONTEXT = 96, 64, 160
HEADS, KEY_HEADS, HEAD = 4, 2, 16
STATE = {"past_key_values.*": "present.*"}
WINDOW = ", local_window_size=5"
SLIDING = f"{WINDOW}, sliding_window_cache=1"


def quantised(columns, depth, block=32, bits=4, seed=0):
    """MatMulNBits' weights and scales."""
    blocks, random = -(-depth // block), np.random.default_rng([seed, columns, depth])
    codes = random.integers(256, size=(columns, blocks, block * bits // 8), dtype=np.uint8)
    return codes, (normal(columns, blocks, seed=seed) * 2 ** (2 - bits) / np.sqrt(depth)).astype(np.float32)


def _signature(kind="float", more=""):
    def cache(prefix, length):
        return ", ".join(f'{kind}[batch, {KEY_HEADS}, {length}, {HEAD}] "{prefix}.0.{x}"' for x in ("key", "value"))

    inputs = f"int64[batch, length] input_ids, {cache('past_key_values', 'past')}, int64[batch, total] attention_mask"
    return f"({inputs}{more}) => ({cache('present', 'total')}, {kind}[batch, length, {VOCABULARY}] logits)"


def fused(accuracy_level=0, attention=""):
    """As onnxruntime-genai writes it, with 4-bit weights and a tied embedding. `attention` has more attributes."""
    angles = np.arange(CONTEXT, dtype=np.float32)[:, None] * 0.3 ** np.arange(HEAD // 2, dtype=np.float32)
    packed = (HEADS + 2 * KEY_HEADS) * HEAD
    (table, scales), (w, w_scales) = quantised(VOCABULARY, WIDTH), quantised(packed, WIDTH, seed=1)
    options = f"K={WIDTH}, block_size=32, accuracy_level={accuracy_level}"
    return parse(
        f"""{_signature()} <int64[1] one = {{1}}, int64[2] flat = {{{VOCABULARY}, -1}}> {{
            lengths = ReduceSum<keepdims=0>(attention_mask, one)
            ends = Sub(lengths, one)
            last = Cast<to=6>(ends)
            shape = Shape<start=1>(attention_mask)
            total = Cast<to=6>(shape)
            rows = Reshape(table, flat)
            x = com.microsoft.GatherBlockQuantized<block_size=32>(rows, input_ids, scales)
            normal = SimplifiedLayerNormalization(x, gain)
            qkv = com.microsoft.MatMulNBits<N={packed}, {options}>(normal, w, w_scales)
            mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
                <num_heads={HEADS}, kv_num_heads={KEY_HEADS}, do_rotary=1{attention}>
                (qkv, "", "", "past_key_values.0.key", "past_key_values.0.value", last, total, cos, sin)
            logits = com.microsoft.MatMulNBits<N={VOCABULARY}, {options}>(mixed, table, scales)
        }}""",
        table=table,
        scales=scales,
        w=w,
        w_scales=w_scales,
        gain=normal(WIDTH),
        cos=np.cos(angles),
        sin=np.sin(angles),
    )


def spelled_out(dtype=np.float32):
    """As Optimum writes it: the cache is a Concat, whose heads are repeated, and whose keys are scaled."""

    def heads(name, count):
        return f"""{name}1 = MatMul(x, w{name})
            {name}2 = Reshape({name}1, by{count})
            {name} = Transpose<perm=[0, 2, 1, 3]>({name}2)"""

    def repeated(name, cache):
        return f""""present.0.{cache}" = Concat<axis=-2>("past_key_values.0.{cache}", {name})
            {name}3 = Unsqueeze("present.0.{cache}", two)
            {name}4 = Expand({name}3, twice)
            {name}5 = Reshape({name}4, merged)"""

    sizes = {
        "by4": [0, 0, HEADS, HEAD],
        "by2": [0, 0, KEY_HEADS, HEAD],
        "whole": [0, 0, WIDTH],
        "two": [2],
        "at": [1, 3],
    }
    sizes |= {"twice": [1, 1, 2, 1, 1], "merged": [0, HEADS, -1, HEAD], "zero": 0, "one": 1}
    shapes = {"wq": (WIDTH, WIDTH), "wk": (WIDTH, WIDTH // 2), "wv": (WIDTH, WIDTH // 2)}
    weights = {name: normal(*shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items())}
    weights |= {"table": normal(VOCABULARY, WIDTH), "places": normal(CONTEXT, WIDTH), "scale": 0.1, "low": -1e4}
    return parse(
        f"""{_signature("float" if dtype == np.float32 else "float16", ", int64[batch, length] position_ids")} {{
            words = Gather(table, input_ids)
            place = Gather(places, position_ids)
            x = Add(words, place)
            {heads("q", 4)} {heads("k", 2)} {heads("v", 2)} {repeated("k", "key")} {repeated("v", "value")}
            turned = Transpose<perm=[0, 1, 3, 2]>(k5)
            scaled = Mul(turned, scale)
            scores = MatMul(q, scaled)
            shape = Shape(attention_mask)
            total = Gather(shape, one)
            keys = Range(zero, total, one)
            queries = Unsqueeze(position_ids, at)
            seen = LessOrEqual(keys, queries)
            masked = Where(seen, scores, low)
            shares = Softmax(masked)
            mixed = MatMul(shares, v5)
            rows = Transpose<perm=[0, 2, 1, 3]>(mixed)
            y = Reshape(rows, whole)
            head = Transpose(table)
            logits = MatMul(y, head)
        }}""",
        **{name: np.array(value, np.int64) for name, value in sizes.items()},
        **{name: np.asarray(value, dtype) for name, value in weights.items()},
    )


class Reference:
    """Runs a decoder in onnxruntime, and hands its cache on."""

    def __init__(self, model, batch=1):
        self._session = onnxruntime.InferenceSession(model.SerializeToString())
        self._inputs = {x.name: x.type for x in self._session.get_inputs()}
        dtype = np.float16 if "16" in self._inputs["past_key_values.0.key"] else np.float32
        self.cache = {f"past_key_values.0.{x}": np.zeros((batch, KEY_HEADS, 0, HEAD), dtype) for x in ("key", "value")}

    def feeds(self, ids, mask=None):
        """All the inputs but the cache."""
        (batch, length), past = np.shape(ids), self.cache["past_key_values.0.key"].shape[2]
        mask = np.ones((batch, past + length)) if mask is None else mask
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": [range(past, past + length)] * batch}
        return {name: np.array(value, np.int64) for name, value in given.items() if name in self._inputs}

    def step(self, feeds):
        *cache, logits = self._session.run(None, feeds | self.cache)
        self.cache = dict(zip(self.cache, cache))
        return logits

    def greedy(self, ids, count):
        tokens = []
        for _ in range(count):
            tokens.append(int(self.step(self.feeds([tokens[-1:] or ids]))[0, -1].argmax()))
        return tokens
