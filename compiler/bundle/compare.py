"""The rule by which an output matches. `runtime/selftest.c` applies the same one."""

from dataclasses import dataclass

import numpy as np

from compiler.ir.dtypes import Array

_CHUNK = 1 << 18  # Elements are widened to float64 this many at a time.


@dataclass(frozen=True)
class Limits:
    """A finite value passes when `abs(got - want) <= rtol * abs(want) + atol * max(abs(want))`."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest difference between finite values, and `scale` the largest finite `abs(want)`."""

    error: float = 0.0
    scale: float = 0.0
    fault: str | None = None


def compare(got: Array, want: Array, limits: Limits) -> Comparison:
    """NaN and infinities must coincide, and integers be equal."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return Comparison(fault=f"is {got.dtype}{list(got.shape)}, and should be {want.dtype}{list(want.shape)}")
    flat_got, flat_want = got.ravel(), want.ravel()
    chunks = [slice(start, start + _CHUNK) for start in range(0, want.size, _CHUNK)]
    scale = max((_largest_finite(flat_want[chunk].astype(np.float64)) for chunk in chunks), default=0.0)
    error, count, first = 0.0, 0, 0
    for chunk in chunks:
        wrong, difference = _judge(flat_got[chunk], flat_want[chunk], limits.rtol, limits.atol * scale)
        if not count:
            first = chunk.start + int(wrong.argmax())
        error, count = max(error, difference), count + int(wrong.sum())
    if not count:
        return Comparison(error, scale)
    where = [int(index) for index in np.unravel_index(first, want.shape)]
    example = f"at {where} it is {flat_got[first]!s}, and should be {flat_want[first]!s}"
    return Comparison(error, scale, f"has {count} wrong values among {want.size}: {example}")


def _judge(got: Array, want: Array, rtol: float, slack: float) -> tuple[Array, float]:
    """Which elements are wrong, and the largest finite difference."""
    wide_got, wide_want = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.abs(wide_got - wide_want)
        right = got == want
        if want.dtype.kind == "f":
            right |= np.isnan(got) & np.isnan(want)
            right |= np.isfinite(difference) & (difference <= rtol * np.abs(wide_want) + slack)
    return ~right, _largest_finite(difference)


def _largest_finite(values: Array) -> float:
    return float(np.abs(values).max(initial=0.0, where=np.isfinite(values)))
