"""Small float models to quantise, and the cosine by which tests judge the result for themselves."""

import numpy as np

from tests.support.graphs import normal, parse

WIDTH = 64


def weight(*shape, seed=0, dtype=np.float32):
    """It keeps the size of a standard normal activation. Its first axis is a matrix's inputs, or else the filters."""
    depth = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return (normal(*shape, seed=seed) / np.sqrt(depth)).astype(dtype)


def rows(count, seed=0, **options):
    return [{"x": normal(16, WIDTH, seed=seed + n, **options)} for n in range(count)]


def perceptron(opset=21, dtype=np.float32):
    kind = "float" if dtype == np.float32 else "float16"
    return parse(
        f"""({kind}[rows, {WIDTH}] x) => ({kind}[rows, {WIDTH}] y) {{
            a = MatMul(x, wa)
            b = Relu(a)
            y = Gemm<transB=1>(b, wy, bias)
        }}""",
        opset,
        wa=weight(WIDTH, 256, dtype=dtype),
        wy=weight(256, WIDTH, dtype=dtype).T,
        bias=normal(WIDTH, dtype=dtype),
    )


def with_sensitive_layer():
    """The layer `b` gives each result twice, on top of a large common part, and the model then takes the difference.
    No 8-bit form can keep that. The layers `a`, `d` and `y` are ordinary."""
    common = 300 * weight(WIDTH, WIDTH, seed=1)
    return parse(
        f"""(float[rows, {WIDTH}] x) => (float[rows, {WIDTH}] y) {{
            a = MatMul(x, wa)
            b = MatMul(a, wb)
            left, right = Split<axis=1, num_outputs=2>(b)
            c = Sub(left, right)
            d = MatMul(c, wd)
            y = MatMul(d, wy)
        }}""",
        wa=weight(WIDTH, WIDTH, seed=2),
        wb=np.concatenate([common + weight(WIDTH, WIDTH, seed=3), common], 1),
        wd=weight(WIDTH, WIDTH, seed=4),
        wy=weight(WIDTH, WIDTH, seed=5),
    )


def cosine(got, want):
    got, want = (np.concatenate([np.ravel(x) for x in side]).astype(float) for side in (got, want))
    return got @ want / np.sqrt((got @ got) * (want @ want))
