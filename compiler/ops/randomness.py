"""Operators that draw random numbers.

A number is a hash of the node's seed, of how often the node has run in this context, and of the element's offset. So
there is no state to share among threads, and a model draws the same numbers however its work is divided. A node without
a seed takes one from the name of its result, which makes it independent of the others, and the same in every process.
"""

import hashlib
import math
from collections.abc import Callable, Sequence

from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Expr, apply, as_expr, below, cast, const, same, select
from compiler.ir.offsets import flatten
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, copy, count_draw, reduce, require
from compiler.ops.common import broadcast, dtype_of, scalar_or, show, single_size, working_type
from compiler.ops.cumulative import accumulated
from compiler.ops.reductions import reduced
from compiler.ops.registry import operator

Uniform = Callable[[Size], Expr]
"""Maps a position in a stream to an independent number that is uniform over `0 <= u < 1`."""


def _split_mix(state: Expr, position: Size) -> Expr:
    """Returns the output of SplitMix64 at `position`, which can be computed without the outputs before it."""
    bits = state + (as_expr(position, DType.UINT64) + 1) * 0x9E3779B97F4A7C15
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        bits = (bits ^ apply("shift_right", bits, shift)) * factor
    return bits


def _uniform(seed: float | None, dtype: DType) -> Uniform:
    """Returns a stream that is new each time the call runs. Its numbers have the type `working_type(dtype)`."""
    draw, wide = count_draw(), working_type(dtype)
    digest = hashlib.sha256((draw.name if seed is None else float(seed).hex()).encode()).digest()
    state = _split_mix(const(int.from_bytes(digest[:8]), DType.UINT64), draw)
    digits = 53 if wide == DType.FLOAT64 else 24
    return lambda position: cast(apply("shift_right", _split_mix(state, position), 64 - digits), wide) * 2.0**-digits


def _result_type(code: int | None, like: Buffer) -> DType:
    return like.dtype if code is None else dtype_of(code)


def _drawn(shape: Sequence[Size], dtype: DType, seed: float | None, draw: Callable[[Uniform, Size], Expr]) -> Buffer:
    require(dtype.is_float, f"the result must be of a float type, but is {dtype}")
    uniform = _uniform(seed, dtype)
    return compute(shape, lambda i: cast(draw(uniform, flatten(i, shape)), dtype))


@operator("RandomUniform", moves_data=True)
def random_uniform(
    *, shape: Sequence[Size], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Buffer:
    return _drawn(shape, dtype_of(dtype), seed, lambda uniform, n: low + (high - low) * uniform(n))


@operator("RandomNormal", moves_data=True)
def random_normal(
    *, shape: Sequence[Size], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Buffer:
    def box_muller(uniform: Uniform, n: Size) -> Expr:
        radius = apply("sqrt", -2 * apply("log", 1 - uniform(2 * n)))
        return mean + scale * radius * apply("cos", math.tau * uniform(2 * n + 1))

    return _drawn(shape, dtype_of(dtype), seed, box_muller)


@operator("RandomUniformLike", moves_data=True)
def random_uniform_like(
    x: Buffer, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Buffer:
    return random_uniform(shape=x.shape, dtype=_result_type(dtype, x).code, low=low, high=high, seed=seed)


@operator("RandomNormalLike", moves_data=True)
def random_normal_like(
    x: Buffer, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Buffer:
    return random_normal(shape=x.shape, dtype=_result_type(dtype, x).code, mean=mean, scale=scale, seed=seed)


@operator("Bernoulli", moves_data=True)
def bernoulli(x: Buffer, *, dtype: int | None = None, seed: float | None = None) -> Buffer:
    """This is defined here because ONNX's function body gives 1 with probability `1 - x`, against its description."""
    uniform, wide = _uniform(seed, x.dtype), working_type(x.dtype)
    return compute(x.shape, lambda i: cast(uniform(flatten(i, x.shape)) < cast(x[i], wide), _result_type(dtype, x)))


@operator("Multinomial")
def multinomial(logits: Buffer, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Buffer:
    """Samples by inverting the cumulative distribution: a sample is the class in which a uniform point falls."""
    require(logits.rank == 2, f"the operand must have shape [batch, classes], but has {show(logits.shape)}")
    require(dtype_of(dtype) in (DType.INT32, DType.INT64), f"dtype must be int32 or int64, but is {dtype_of(dtype)}")
    batch, classes = logits.shape
    require(below(0, classes), "there must be at least one class, but there are none")
    top = reduced("max", logits.shape, [1], lambda i: logits[i])
    weights = compute(logits.shape, lambda i: apply("exp", cast(logits[i] - broadcast(top, i), DType.FLOAT64)))
    ends, uniform = accumulated(weights, 1, Expr.__add__, 0), _uniform(seed, DType.FLOAT64)
    shape = (batch, sample_size)
    points = compute(shape, lambda i: uniform(flatten(i, shape)) * ends[i[0], classes - 1])

    def classes_passed(i: Shape) -> Expr:
        return reduce("add", [classes - 1], lambda k: cast(ends[i[0], k[0]] <= points[i], dtype_of(dtype)))

    return compute(shape, classes_passed)


@operator("Dropout", moves_data=True)
def dropout(
    data: Buffer,
    ratio: Buffer | None = None,
    *,
    opset: int,
    outputs: int,
    training_mode: Sequence[Size] | Size = 0,
    seed: int | None = None,
) -> list[Buffer]:
    """Outside training, Dropout copies its data and draws nothing. Before opset 10, the mask had the data's type."""
    mode, wide = single_size(training_mode or 0), working_type(data.dtype)
    if mode == 0:
        mask_type = data.dtype if opset < 10 else DType.BOOL
        return [copy(data), *(compute(data.shape, lambda _: cast(TRUE, mask_type)) for _ in range(1, outputs))]
    dropped = select(same(mode, 0), 0, cast(scalar_or(ratio, const(0.5, wide)), wide))
    uniform = _uniform(seed, data.dtype)
    mask = compute(data.shape, lambda i: uniform(flatten(i, data.shape)) >= dropped)

    def scaled(i: Shape) -> Expr:
        return cast(cast(data[i], wide) * cast(mask[i], wide) / (1 - dropped), data.dtype)

    return [compute(data.shape, scaled), mask]
