"""Small models that between them use every schedule. Each comes with its spec and its feeds at several sizes."""

from typing import NamedTuple

import numpy as np
import onnx

from tests.support.graphs import normal, parse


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


NETWORKS = [classifier, convnet, transformer]
