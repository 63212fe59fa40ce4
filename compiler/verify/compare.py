"""The rule by which a tensor matches: `abs(got - want) <= rtol * abs(want) + slack`.

The self-tests in C and JavaScript apply the same rule. They are given `rtol` and `slack`, which are worked out here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.ir.dtypes import Array, DType

_CHUNK = 1 << 18  # Elements are widened to float64 this many at a time.
_LOWEST_EXPONENT, _EXPONENTS = -1074, 2100
_WIDEST_SPREAD = 8  # The scale is at most this many powers of two above the median.
_NARROWEST_GAP = 5  # In powers of two.
_MOST_DEAD = 1 / 16  # At most this share of a tensor is taken for features that training has driven to nothing.
_UNLIKELY = 20  # Chance leaves a gap of `g` powers of two above the `n` smallest values about once in `2 ** (g * n)`.


@dataclass(frozen=True)
class Limits:
    """`rtol` is a share of each value, and `atol` a share of the tensor's `scale_of`."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class Expected:
    """A right answer. `slack` is one number, or one for each element. Where it is infinite, any value is right."""

    values: Array
    rtol: float
    slack: float | Array

    @classmethod
    def within(cls, values: Array, limits: Limits, spread: float | Array = 0.0) -> "Expected":
        """Floats get at least two units in the last place, plus `spread`. Integers may differ only by `spread`."""
        if not holds_floats(values):
            return cls(values, 0.0, spread)
        kind = resolution_of(values)
        slack = max(limits.atol * scale_of(values), float(kind.smallest_subnormal))
        return cls(values, max(limits.rtol, 2 * float(kind.eps)), slack + spread)


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest difference between finite values, and `peak` the largest finite `abs(want)`.
    `finite` counts the values that were compared, leaving aside NaN and infinities."""

    error: float = 0.0
    peak: float = 0.0
    finite: int = 0
    fault: str | None = None


def holds_floats(values: Array) -> bool:
    """numpy's `dtype.kind` cannot tell, since it does not know bfloat16 and the 8-bit floats."""
    return "float" in values.dtype.name


def resolution_of(values: Array) -> "np.finfo[Any]":
    """Describes the last place of these floats, in which right answers may differ.

    The last place of an 8-bit float is an eighth of its value or more. So such a float is judged like a quantised
    integer, which may be a step off only at a near tie, and gets the resolution of float32."""
    dtype = DType(values.dtype.name)
    return (DType.FLOAT32 if dtype.is_float8 else dtype).finfo


def compare(got: Array, want: Array, limits: Limits) -> Comparison:
    return match(got, Expected.within(want, limits))


def match(got: Array, expected: Expected) -> Comparison:
    """Compares `got` with the expected values by the module's rule. NaN and infinities must coincide."""
    want = expected.values
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return Comparison(fault=f"is {got.dtype}{list(got.shape)}, and should be {want.dtype}{list(want.shape)}")
    flat_got, flat_want, flat_slack = got.ravel(), want.ravel(), np.ravel(expected.slack)
    error, peak, finite, count, first = 0.0, 0.0, 0, 0, 0
    for chunk in _chunks(want.size):
        slack = flat_slack[chunk] if flat_slack.size > 1 else flat_slack
        wide = flat_want[chunk].astype(np.float64)
        apart = distance(flat_got[chunk], flat_want[chunk])
        with np.errstate(invalid="ignore"):
            wrong = apart > np.where(np.isfinite(wide), expected.rtol * np.abs(wide), 0) + slack
        if not count:
            first = chunk.start + int(wrong.argmax())
        error, peak = max(error, largest_finite(apart)), max(peak, largest_finite(wide))
        finite, count = finite + int(np.isfinite(wide).sum()), count + int(wrong.sum())
    if not count:
        return Comparison(error, peak, finite)
    where = [int(index) for index in np.unravel_index(first, want.shape)]
    example = f"at {where} it is {flat_got[first]!s}, and should be {flat_want[first]!s}"
    return Comparison(error, peak, finite, f"has {count} wrong values among {want.size}: {example}")


def distance(a: Array, b: Array) -> Array:
    """Returns `abs(a - b)` in float64. NaN and infinities are 0 from themselves, and infinitely far from all else."""
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.abs(a.astype(np.float64) - b)
    if not holds_floats(a):
        return np.asarray(np.maximum(apart, a != b))  # Two large integers may round to one float.
    if not np.isnan(apart).any():
        return np.asarray(apart)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(apart), np.inf, apart))


def largest_finite(values: Array) -> float:
    magnitudes = np.abs(values if np.issubdtype(values.dtype, np.floating) else values.astype(np.float64))
    largest = float(np.max(magnitudes, initial=0.0))
    return largest if np.isfinite(largest) else float(np.max(magnitudes, initial=0.0, where=np.isfinite(magnitudes)))


def scale_of(values: Array) -> float:
    """Returns the largest magnitude among a tensor's ordinary values.

    A mask or a marker for "no data" must not count, however many elements it fills, or it would excuse any error in
    the others. Such values are recognised by an improbable gap below them, or by lying far above the median.
    A marker has one magnitude. So a gap with varied values above it and few below only sets dead features apart.
    """
    flat = values.ravel()
    counts = np.zeros(_EXPONENTS, np.int64)
    for chunk in _chunks(flat.size):
        part = flat[chunk].astype(np.float32) if flat.itemsize < 4 else flat[chunk]
        ordinary = part[np.isfinite(part) & (part != 0)]
        counts += np.bincount(np.frexp(ordinary)[1] - _LOWEST_EXPONENT, minlength=_EXPONENTS)
    (exponents,) = np.nonzero(counts)
    if not exponents.size:
        return 0.0
    below, gaps = np.cumsum(counts[exponents]), np.diff(exponents) - 1
    middle = exponents[np.searchsorted(below, below[-1] / 2)]
    is_varied = np.count_nonzero(abs(exponents - middle) < _NARROWEST_GAP) > _NARROWEST_GAP
    is_above_dead = is_varied & (below[:-1] < _MOST_DEAD * below[-1])
    (ends,) = np.nonzero((gaps >= _NARROWEST_GAP) & (gaps * below[:-1] >= _UNLIKELY) & ~is_above_dead)
    last = ends[0] if ends.size else -1
    median = exponents[np.searchsorted(below, below[last] / 2)]
    top = int(min(exponents[last], median + _WIDEST_SPREAD)) + _LOWEST_EXPONENT
    return min(2.0 ** min(top, 1023), max(largest_finite(flat[chunk]) for chunk in _chunks(flat.size)))


def _chunks(size: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, size, _CHUNK))
