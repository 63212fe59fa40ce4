"""Rounds a matrix to 4 bits, in blocks that each have a scale.

What matters is the error of the product, and not that of each weight. So the input channels are rounded one after
another, and each one's error is made up for by the channels that are still to come, as far as their activations are
correlated with its own. That is GPTQ. With `U` as the upper Cholesky factor of the inverse of the activations' Gram
matrix:

    error = (w[k] - rounded(w[k])) / U[k, k];    w[k + 1:] -= U[k, k + 1:] * error
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from compiler.ir.dtypes import Array
from compiler.quantise.calibration import Statistics, spans
from compiler.quantise.forms import BLOCK

_ZERO = 8
_PEAK_LEVELS = (-7, -7.5, -8, -8.5, -9, -9.75)  # A block's largest weight is tried at each. Beyond -8 it is clipped.
_DAMPING = 0.01
_TABLE_DAMPING = 1.0
_OUTPUTS_AT_ONCE = 2048  # A block of so many outputs stays in the cache.


class Blocks(NamedTuple):
    """The operands of MatMulNBits: `codes[output, block, byte]` holds two weights, and `scales[output, block]`."""

    codes: Array
    scales: Array


def round_in_blocks(weight: Array, seen: Statistics | None, *, is_table: bool) -> Blocks:
    """`weight` is [outputs, inputs]. In one that `is_table` too, rows are also used as they are."""
    outputs, inputs = weight.shape
    blocks = -(-inputs // BLOCK)
    levels, scales = np.zeros((blocks * BLOCK, outputs), np.int8), np.zeros((blocks, outputs), np.float32)
    for number, span in enumerate(spans(inputs)):
        damping = _TABLE_DAMPING if is_table else _DAMPING
        factor = _inverse_factor(seen.grams[number], seen.rows, damping) if seen and seen.grams else None
        for start in range(0, outputs, _OUTPUTS_AT_ONCE):
            own = slice(start, start + _OUTPUTS_AT_ONCE)
            values = np.array(weight[own, span].T, np.float32, order="C")
            _round_span(values, factor, levels[span, own], scales[span.start // BLOCK :, own])
    codes = (levels + _ZERO).view(np.uint8)
    packed = (codes[::2] | codes[1::2] << 4).T
    return Blocks(packed.reshape(outputs, blocks, BLOCK // 2), scales.T)


def _inverse_factor(gram: Array, rows: int, damping: float) -> Array | None:
    """Correlations that few rows show are mostly chance, so they are shrunk. Returns None if nothing was seen."""
    power = np.diag(gram).astype(float)
    if not (np.isfinite(gram).all() and power.any()):
        return None
    matrix = gram.astype(float) * (rows / (rows + len(gram) / 4))
    np.fill_diagonal(matrix, power + damping * power.mean())
    return np.asarray(np.linalg.cholesky(np.linalg.inv(matrix / power.mean())).T, np.float32)


def _round_span(values: Array, factor: Array | None, levels: Array, scales: Array) -> None:
    """Fills `levels` and the first `scales` from `values`, which is [inputs, outputs] and is overwritten."""
    for number, start in enumerate(range(0, len(values), BLOCK)):
        block, end = values[start : start + BLOCK], min(start + BLOCK, len(values))
        importance = np.ones(len(block), np.float32) if factor is None else np.diag(factor)[start:end] ** -2
        scales[number] = scale = _best_scales(block, importance)
        if factor is None:
            levels[start:end] = _levels(block, scale)
            continue
        errors = np.empty_like(block)
        for done, k in enumerate(range(start, end)):
            row = block[done] - factor[start:k, k] @ errors[:done]
            levels[k] = level = _levels(row, scale)
            errors[done] = (row - level * scale) / factor[k, k]
        values[end:] -= factor[start:end, end:].T @ errors


def _levels(values: Array, scales: Array) -> Array:
    levels: Array = values / scales
    return np.rint(np.minimum(np.maximum(levels, -_ZERO, out=levels), _ZERO - 1, out=levels), out=levels)


def _best_scales(block: Array, importance: Array) -> Array:
    """There is one more level below zero than above it, so a scale has the sign that puts the largest weight there.
    Scales are exact in bfloat16, and so can be stored in 16 bits."""
    low, high = block.min(0), block.max(0)
    peaks = np.where(high > -low, high, low)
    tried = (peaks / np.array(_PEAK_LEVELS, np.float32)[:, None]).astype(ml_dtypes.bfloat16).astype(np.float32)
    tried[np.abs(tried) < 1e-30] = 1e-30
    errors = [importance @ np.square(_levels(block, scales) - block / scales) * np.square(scales) for scales in tried]
    return np.asarray(np.choose(np.argmin(errors, 0), tried))
