"""Chooses the scales of 8-bit weights and activations.

A weight has a scale for each output, but an activation can have only one for all its channels, since the product sums
over those. A few large channels would then leave the others a handful of levels. So each channel is first multiplied
by a **balance**, and its weights are divided by it, as in SmoothQuant:

    sum(x[k] * w[j, k])  =  sum((x[k] * balance[k]) * (w[j, k] / balance[k]))
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.ir.dtypes import Array
from compiler.quantise.calibration import Statistics

_STRENGTHS = (0.25, 0.5, 0.75)
_LEAST_SHARE = 0.25  # A channel that calibration found quiet is taken to reach this share of a typical one.
_HEADROOM = 2
_MOST_NOISE = 5e-4  # This is a share of the activation's power. A normal distribution gets about a quarter of it.
_TINY = 1e-30


class Range(NamedTuple):
    """An activation is `(level - zero) * scale`, for levels from 0 to 255."""

    scale: float
    zero: int


def round_weight(weight: Array, balance: Array | None) -> tuple[Array, Array]:
    """Returns the int8 weight, and the scale of each output."""
    values = weight.astype(np.float32)
    if balance is not None:
        values /= balance.reshape(-1, *[1] * (weight.ndim - 2))
    peaks = np.abs(values).max(tuple(range(1, weight.ndim)), keepdims=True)
    scales = np.maximum(peaks / 127, np.float32(_TINY))
    values /= scales
    return np.rint(values, out=values).astype(np.int8), scales.ravel()


def range_of(seen: Statistics, balance: Array | None) -> Range:
    """The fewer rows calibration has seen, the further others may go beyond them, so the more room is left."""
    factor = (1 + _HEADROOM / seen.rows**0.5) * (1 if balance is None else balance)
    low, high = float((seen.low * factor).min()), float((seen.high * factor).max())
    scale = max((high - low) / 255, _TINY)
    return Range(scale, round(-low / scale))


def is_coarse(seen: Statistics, balance: Array | None) -> bool:
    """Whether rare large values leave the usual ones few levels. Unseen inputs tend to exceed such a range, too."""
    power = seen.power if balance is None else seen.power * np.square(balance, dtype=float)
    return bool(range_of(seen, balance).scale ** 2 / 12 > _MOST_NOISE * power.mean())


def best_balance(seen: Statistics, weights: Sequence[Array], *, by_row: bool) -> Array | None:
    """Returns the balance that leaves the least noise in the results of the weights, which all multiply one
    activation. That has one calibrated range, unless it is scaled `by_row`. None leaves the channels as they are."""
    by_tap = [x.reshape(*x.shape[:2], -1) for x in weights]
    magnitudes = [np.abs(x, dtype=np.float32).max(2) for x in by_tap]
    energies = [np.einsum("jkt,jkt->k", x, x, dtype=np.float64) for x in by_tap]
    x_peaks, w_peaks = _floored(np.maximum(seen.high, -seen.low)), _floored(np.max([x.max(0) for x in magnitudes], 0))

    def noise(balance: Array) -> float:
        """Rounding adds noise in proportion to the square of its step. Each result's is relative to its power.

        Noise that falls on one output does more harm than the same amount spread over all, since that output may be
        one that the model leans on. So the outputs' steps are joined by a higher power."""
        steps = np.abs(seen.examples * balance).max(1) / 127 if by_row else range_of(seen, balance).scale
        total, x_noise = 0.0, np.square(steps, dtype=float).mean()
        for weight, magnitude, energy in zip(by_tap, magnitudes, energies):
            w_noise = np.sqrt(np.mean(((magnitude / balance).max(1).astype(float) / 127) ** 4))
            of_activation = x_noise * (energy / balance / balance).sum()
            of_weight = w_noise * weight[:, 0].size * (seen.power * balance * balance).sum()
            total += (of_activation + of_weight) / max((energy * seen.power).sum(), _TINY)
        return total

    plain = np.ones(len(x_peaks), np.float32)
    candidates = [(w_peaks ** (1 - strength) / x_peaks**strength).astype(np.float32) for strength in _STRENGTHS]
    best = min([plain, *candidates], key=noise)
    return None if best is plain else best


def _floored(peaks: Array) -> Array:
    """Returns the peaks relative to a typical one. Without a floor, a channel that happened to be silent would be
    amplified so much that any later signal in it is clipped."""
    typical = np.median(peaks[peaks > 0]) if peaks.any() else 1
    return np.asarray(np.clip(peaks / typical, _LEAST_SHARE, 1e12))
