"""Fourier transforms, and the mel filters that usually follow them.

A signal is a tensor `[..., time, part]`, with one part if it is real and two if it is complex. A short transform is
a product with a matrix of roots of unity. A long one of length `p * q` is split as by Cooley and Tukey:

    time = q * a + b,  bin = c + p * d
    X[c + p * d] = sum over b of  w_q^(b * d) * w_pq^(b * c) * (sum over a of  w_p^(a * c) * x[q * a + b])

A transform whose length is a large prime, or not fixed, takes quadratic time, and reads its matrix from a row of roots.
"""

import math
from collections.abc import Callable, Sequence

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, as_expr, below, cast, guard, index, same, select, trusted_index
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import axis_of, dtype_of, replaced, require_shape, scalar, show, single_size
from compiler.ops.registry import operator
from compiler.ops.shaping import reshaped

_LONGEST_MATRIX = 128  # At this length, the complex float32 matrix takes 256 KiB, which fits in an L2 cache.

Count = Sequence[Size] | Size


@operator("DFT")
def dft(
    x: Buffer, *, opset: int, dft_length: Count = (), axis: Count = (), inverse: int = 0, onesided: int = 0
) -> Buffer:
    """The default axis is 1 before opset 20, and from then on the last axis before the real and imaginary parts."""
    _require_signal(x)
    along = axis_of(_count_or(axis, 1 if opset < 20 else -2), x.rank)
    require(along < x.rank - 1, f"axis {along} holds the real and imaginary parts; it must be an earlier one")
    extent, parts, is_half_spectrum = x.shape[along], x.shape[-1], bool(inverse and onesided)
    length = _positive(_count_or(dft_length, 2 * (extent - 1) if is_half_spectrum else extent), "the length")

    def padded(i: Shape) -> Expr:
        *row, time, part = i
        return guard(below(time, extent), x[(*row[:along], time, *row[along:], part)], 0)

    def mirrored(i: Shape) -> Expr:
        """The upper half of a real signal's spectrum is the conjugate of the lower."""
        *row, time, part = i
        value = padded((*row, sizes.least(time, length - time), part))
        return select(below(length - time, time) & same(part, 1), -value, value)

    signal = compute([*replaced(x.shape[:-1], along), length, parts], mirrored if is_half_spectrum else padded)
    bins = length // 2 + 1 if onesided and not inverse else length
    spectrum = _fft(signal, bins, 1 if inverse else -1)

    def element(i: Shape) -> Expr:
        value = spectrum[(*replaced(i[:-1], along), i[along], i[-1])]
        return value / length if inverse else value

    return compute([*replaced(x.shape[:-1], along, bins), 1 if is_half_spectrum else 2], element)


@operator("STFT")
def stft(
    signal: Buffer, window: Buffer | None = None, *, frame_step: Count, frame_length: Count = (), onesided: int = 1
) -> Buffer:
    if signal.rank == 2:  # PyTorch leaves out the last axis of a real signal.
        signal = reshaped(signal, [*signal.shape, 1])
    require(signal.rank == 3, f"the signal must have shape [batch, time, 1 or 2], but has {show(signal.shape)}")
    _require_signal(signal)
    batch, duration, parts = signal.shape
    length = _count_or(frame_length, duration)
    if window and window.size != 0:
        require_shape(window, [_count_or(frame_length, window.size)], "the window")
        length = window.size
    require(~below(duration, length), f"a frame of {length} samples does not fit a signal of {duration}")
    length, step = _positive(length, "the frame length"), _positive(single_size(frame_step), "the frame step")

    def windowed(i: Shape) -> Expr:
        row, frame, time, part = i
        sample = signal[row, frame * step + time, part]
        return sample * window[time] if window and window.size != 0 else sample

    frames = compute([batch, sizes.greatest(duration - length, 0) // step + 1, length, parts], windowed)
    return _fft(frames, length // 2 + 1 if onesided else length, -1)


def _count_or(count: Count, default: Size) -> Size:
    return default if count == () else single_size(count)


def _positive(size: Size, what: str) -> Size:
    require(below(0, size), f"{what} must be positive, but is {size}")
    return sizes.greatest(size, 1)


def _require_signal(x: Buffer) -> None:
    is_signal = x.rank >= 2 and x.shape[-1] in (1, 2)
    require(is_signal, f"a signal must have shape [..., time, 1 or 2], but this one has {show(x.shape)}")


def _fft(x: Buffer, bins: Size, sign: int) -> Buffer:
    """Returns the first `bins` sums over time of `x[time] * exp(sign * 2 * pi * i * time * bin / length)`."""
    *rows, length, parts = x.shape
    p = _middle_factor(length) if isinstance(length, int) and length > _LONGEST_MATRIX else 1
    if p == 1:
        return _dft_by_matrix(x, bins, sign)
    q, twiddle = length // p, _twiddles(length, sign, x.dtype)
    columns = compute([*rows, q, p, parts], lambda i: x[(*i[:-3], q * i[-2] + i[-3], i[-1])])
    inner = _fft(columns, p, sign)

    def twiddled(i: Shape) -> Expr:
        *row, c, b, part = i
        real, imaginary = (inner[(*row, b, c, source)] * twiddle(b * c, source, part) for source in range(2))
        return real + imaginary

    outer = _fft(compute([*rows, p, q, 2], twiddled), sizes.ceil_divide(bins, p), sign)
    return compute([*rows, bins, 2], lambda i: outer[(*i[:-2], i[-2] % p, i[-2] // p, i[-1])])


def _middle_factor(number: int) -> int:
    """Returns the largest factor of `number` that does not exceed its square root."""
    return next(factor for factor in range(math.isqrt(number), 0, -1) if number % factor == 0)


def _dft_by_matrix(x: Buffer, bins: Size, sign: int) -> Buffer:
    *rows, length, parts = x.shape
    twiddle, flat = _twiddles(length, sign, x.dtype), reshaped(x, [*rows, length * parts])

    def weight(source: Size, target: Size) -> Expr:
        power = apply("rem", index(source // parts) * index(target // 2), length)
        return twiddle(trusted_index(power, length), source % parts, target % 2)

    is_short = isinstance(length, int) and length <= _LONGEST_MATRIX
    matrix = compute([length * parts, bins * 2], lambda i: weight(*i)) if is_short else None

    def term(i: Shape, k: Shape) -> Expr:
        return flat[i[:-1] + k] * (matrix[k[0], i[-1]] if matrix else weight(k[0], i[-1]))

    y = compute([*rows, bins * 2], lambda i: reduce("add", [length * parts], lambda k: term(i, k)))
    return reshaped(y, [*rows, bins, 2])


def _twiddles(length: Size, sign: int, dtype: DType) -> Callable[[Size, Size, Size], Expr]:
    """Returns `twiddle(power, source, target)`: an entry of the real 2x2 matrix of a power of the root of unity."""

    def entry(i: Shape) -> Expr:
        power, kind = i  # Kinds 0, 1 and 2 are minus the sine, the cosine and the sine.
        angle = as_expr(power, DType.FLOAT64) * (sign * math.tau) / length
        return cast(select(same(kind, 1), apply("cos", angle), apply("sin", angle) * (kind - 1)), dtype)

    roots = compute([length, 3], entry)
    return lambda power, source, target: roots[power, 1 + target - source]


@operator("MelWeightMatrix", moves_data=True)
def mel_weight_matrix(
    sample_rate: Buffer,
    lower_edge_hertz: Buffer,
    upper_edge_hertz: Buffer,
    *,
    num_mel_bins: Count,
    dft_length: Count,
    output_datatype: int = 1,
) -> Buffer:
    """Each band is a triangle. The corners are evenly spaced in `log(1 + hertz / 700)`, and rounded down to bins."""
    bands, length = single_size(num_mel_bins), single_size(dft_length)
    rate, *edges = (cast(scalar(x), DType.FLOAT64) for x in (sample_rate, lower_edge_hertz, upper_edge_hertz))
    low, high = (apply("log1p", hertz / 700) for hertz in edges)

    def corner(i: Shape) -> Expr:
        hertz = 700 * apply("expm1", low + (high - low) / (bands + 2) * i[0])
        return apply("floor", hertz * (length + 1) / rate)

    corners = compute([bands + 2], corner)

    def weight(i: Shape) -> Expr:
        at, (left, peak, right) = as_expr(i[0], DType.FLOAT64), (corners[i[1] + n] for n in range(3))
        slope = select(at < peak, (at - left) / (peak - left), select(at > peak, (right - at) / (right - peak), 1))
        return cast(select(slope > 0, slope, 0), dtype_of(output_datatype))

    return compute([length // 2 + 1, bands], weight)
