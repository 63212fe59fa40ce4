"""Small models that between them use every schedule. Each comes with its spec and its feeds at several sizes."""

from typing import NamedTuple

import numpy as np
import onnx

from tests.support.graphs import normal, parse
from tests.support.quantised import codes


class Network(NamedTuple):
    model: onnx.ModelProto
    spec: dict
    cases: list


def classifier():
    text = """(float[rows, 50] x) => (float[rows, 70] y) {
        product = MatMul(x, w)
        logits = Add(product, b)
        y = Softmax(logits)
    }"""
    model = parse(text, w=normal(50, 70), b=normal(70))
    return Network(model, {"dims": {"rows": {"min": 1, "max": 128}}}, [{"x": normal(n, 50)} for n in (1, 7, 100)])


def convnet():
    text = """(float[batch, 3, 23, 19] x) => (float[batch, 10] y) {
        stem = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w0, b0)
        active = Relu(stem)
        pooled = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (active)
        wide = Conv(pooled, w1)
        spread = Conv <pads = [1, 1, 1, 1], group = 40> (wide, w2)
        clipped = Clip(spread, low, high)
        narrow = Conv <pads = [1, 1, 1, 1]> (clipped, w3)
        sum = Add(narrow, pooled)
        both = Concat <axis = 1> (sum, active)
        mean = GlobalAveragePool(both)
        flat = Flatten(mean)
        y = Gemm <transB = 1> (flat, w4)
    }"""
    shapes = {"w0": (24, 3, 3, 3), "b0": (24,), "w1": (40, 24, 1, 1), "w2": (40, 1, 3, 3), "w3": (24, 40, 3, 3)}
    weights = {name: normal(*shape) / 4 for name, shape in shapes.items()}
    model = parse(text, **weights, w4=normal(10, 48), low=np.float32(0), high=np.float32(6))
    return Network(model, {"dims": {"batch": {"min": 1, "max": 3}}}, [{"x": normal(n, 3, 23, 19)} for n in (1, 3)])


def transformer():
    text = """(int64[batch, length] tokens, float[batch, 1, 1, length] mask) => (float[batch, length, 48] y) {
        x = Gather(table, tokens)
        q = MatMul(x, wq)    q_split = Reshape(q, heads)    q_heads = Transpose <perm = [0, 2, 1, 3]> (q_split)
        k = MatMul(x, wk)    k_split = Reshape(k, heads)    k_heads = Transpose <perm = [0, 2, 3, 1]> (k_split)
        v = MatMul(x, wv)    v_split = Reshape(v, heads)    v_heads = Transpose <perm = [0, 2, 1, 3]> (v_split)
        scores = MatMul(q_heads, k_heads)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        mixed = MatMul(weights, v_heads)
        rows = Transpose <perm = [0, 2, 1, 3]> (mixed)
        joined = Reshape(rows, whole)
        sum = Add(joined, x)
        normal = LayerNormalization(sum, gain)
        up = MatMul(normal, w1)
        active = Gelu(up)
        down = MatMul(active, w2)
        y = Tanh(down)
    }"""
    weights = {name: normal(48, 48, seed=seed) / 8 for seed, name in enumerate(("wq", "wk", "wv"))}
    weights |= {"table": normal(30, 48), "gain": normal(48), "w1": normal(48, 100) / 8, "w2": normal(100, 48) / 8}
    model = parse(text, **weights, heads=np.array([0, 0, 3, 16]), whole=np.array([0, 0, 48]))

    def feeds(batch, length):
        tokens = np.random.default_rng(length).integers(0, 30, (batch, length))
        return {"tokens": tokens, "mask": normal(batch, 1, 1, length)}

    dims = {"batch": {"min": 1, "max": 2}, "length": {"min": 1, "max": 70, "typical": 32}}
    return Network(model, {"dims": dims}, [feeds(1, 1), feeds(2, 19), feeds(2, 70)])


def switches():
    """A flag, a mode and a length each pick a branch, one inside another."""
    text = """(float[rows, 24] x, bool deep, int64 mode) => (float[rows, 24] y) {
        y = If(deep) <then_branch = a () => (float[] p) {
            is_seven = Equal(mode, seven)
            p = If(is_seven) <then_branch = b () => (float[] q) { m = MatMul(x, w0)  q = Tanh(m) },
                              else_branch = c () => (float[] r) { n = MatMul(x, w1)  r = Softmax(n) }>
        }, else_branch = d () => (float[] s) {
            count = Size(x)
            is_special = Equal(count, special)
            s = If(is_special) <then_branch = e () => (float[] t) { t = LayerNormalization(x, gain) },
                                else_branch = f () => (float[] u) { v = Mul(x, gain)  u = LeakyRelu(v) }>
        }>
    }"""
    weights = {"w0": normal(24, 24) / 5, "w1": normal(24, 24, seed=1) / 5, "gain": normal(24)}
    model = parse(text, **weights, seven=np.int64(7), special=np.int64(24))
    settings = [(5, True, 7), (9, True, 2), (1, False, 0), (30, False, 7)]
    cases = [{"x": normal(n, 24), "deep": np.array(deep), "mode": np.array(mode)} for n, deep, mode in settings]
    return Network(model, {"dims": {"rows": {"min": 1, "max": 40}}}, cases)


def quantised():
    """Two convolutions and a product in the QDQ form, with a quantised output."""
    text = """(float[batch, 8, 14, 14] x) => (uint8[batch, 24] y) {
        q0 = QuantizeLinear(x, step, zero)   d0 = DequantizeLinear(q0, step, zero)   k0 = DequantizeLinear(w0, fine)
        c0 = Conv <pads = [1, 1, 1, 1]> (d0, k0, b0)   r0 = Relu(c0)
        q1 = QuantizeLinear(r0, step, zero)  d1 = DequantizeLinear(q1, step, zero)   k1 = DequantizeLinear(w1, fine)
        c1 = Conv(d1, k1)   r1 = HardSwish(c1)
        q2 = QuantizeLinear(r1, step, zero)  d2 = DequantizeLinear(q2, step, zero)   k2 = DequantizeLinear(w2, fine)
        top = GlobalMaxPool(d2)   flat = Flatten(top)   logits = MatMul(flat, k2)
        y = QuantizeLinear(logits, step, zero)
    }"""
    weights = {"w0": codes(np.int8, 18, 8, 3, 3), "w1": codes(np.int8, 32, 18, 1, 1), "w2": codes(np.int8, 32, 24)}
    model = parse(text, **weights, b0=normal(18), step=np.float32(0.04), fine=np.float32(0.002), zero=np.uint8(128))
    return Network(model, {"dims": {"batch": {"min": 1, "max": 3}}}, [{"x": normal(n, 8, 14, 14)} for n in (1, 3)])


def half_precision():
    """A float16 block with a spelled-out norm, whose logits are masked with the lowest number."""
    text = """(float16[rows, 40] x) => (float16[rows, 40] y) {
        square = Mul(x, x)   mean = ReduceMean(square, last)   root = Sqrt(mean)   normal = Div(x, root)
        up = MatMul(normal, w0)   gate = Sigmoid(up)   active = Mul(up, gate)   down = MatMul(active, w1)
        logits = Add(down, x)
        y = Where(allowed, logits, lowest)
    }"""
    weights = {"w0": normal(40, 64, dtype=np.float16) / 6, "w1": normal(64, 40, dtype=np.float16) / 8}
    model = parse(text, **weights, last=[-1], allowed=np.arange(40) < 9, lowest=np.float16(-65504))
    cases = [{"x": normal(n, 40, dtype=np.float16)} for n in (1, 17)]
    return Network(model, {"dims": {"rows": {"min": 1, "max": 50}}}, cases)


NETWORKS = [classifier, convnet, transformer]
UNRULY = [switches, quantised, half_precision]
"""Those that no fixed tolerance, or no single kind of input, can verify."""
