"""Small codes packed into words.

Along the axis, a tensor is a stream of bits, lowest first. Packing and unpacking only cut it at other places.
"""

from dataclasses import dataclass

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, below, cast, guard, non_negative, select
from compiler.ir.sizes import Shape, Size, ceil_divide, greatest
from compiler.ir.tensor import Malformed, compute, converted, reduce, require, table
from compiler.ops.common import axis_of, dtype_of, one_of, replaced, require_equal, single
from compiler.ops.registry import operator


@dataclass(frozen=True)
class _Grouping:
    """So many codes are the digits of one number."""

    radix: int
    digits: int

    @property
    def width(self) -> int:
        return int(self.radix**self.digits - 1).bit_length()

    def words(self, codes: Size, dtype: DType) -> Size:
        return ceil_divide(ceil_divide(codes, self.digits) * self.width, 8 * dtype.bytes)

    def powers(self) -> Buffer:
        return table(np.array([self.radix**n for n in range(self.digits)], np.uint64))


def _grouping(bits: int | None, radix: int | None, digits: int | None) -> _Grouping:
    if bits is not None and radix is None and digits is None:
        require(1 <= bits <= 8, f"bits is {bits}; it must lie in 1..8")
        return _Grouping(1 << bits, 1)
    if bits is not None or radix is None or digits is None:
        raise Malformed("either bits must be given, or both radix and group_size")
    require(2 <= radix <= 256, f"radix is {radix}; it must lie in 2..256")
    require(0 < digits < 63 and radix**digits < 1 << 63, f"a group of {digits} codes must fit in 1..63 bits")
    return _Grouping(radix, digits)


def _along(x: Buffer, i: Shape, axis: int, at: Size) -> Expr:
    """Beyond its end, the axis holds zeros."""
    return cast(guard(below(at, x.shape[axis]), x[replaced(i, axis, at)], 0), DType.UINT64)


def _recut(x: Buffer, axis: int, old: int, new: int, count: Size) -> Buffer:
    """From fields of `old` bits, `count` fields of `new` bits."""

    def part(i: Shape, n: Size) -> Expr:
        source = i[axis] * new // old + n
        field, shift = _along(x, i, axis, source), source * old - i[axis] * new
        raised, lowered = (
            apply("shift_left", field, greatest(shift, 0)),
            apply("shift_right", field, greatest(-shift, 0)),
        )
        return select(non_negative(shift), raised, lowered) & (1 << new) - 1

    overlap = ceil_divide(new, old) + bool(new % old and old % new)
    return compute(replaced(x.shape, axis, count), lambda i: reduce("add", [overlap], lambda n: part(i, n[0])))


@operator("Pack")
def pack(
    x: Buffer,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = DType.UINT8.code,
    radix: int | None = None,
) -> Buffer:
    along, grouping = axis_of(axis, x.rank), _grouping(bits, radix, group_size)
    dtype = one_of("output_type", dtype_of(output_type), [DType.UINT8, DType.UINT32])
    codes, digits, powers = x.shape[along], grouping.digits, grouping.powers()

    def number(i: Shape) -> Expr:
        return reduce("add", [digits], lambda k: _along(x, i, along, i[along] * digits + k[0]) * powers[k])

    groups = compute(replaced(x.shape, along, ceil_divide(codes, digits)), number)
    return converted(_recut(groups, along, grouping.width, 8 * dtype.bytes, grouping.words(codes, dtype)), dtype)


@operator("Unpack")
def unpack(
    x: Buffer,
    *,
    count: Size,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Buffer:
    along, grouping = axis_of(axis, x.rank), _grouping(bits, radix, group_size)
    codes, digits, powers = single(count), grouping.digits, grouping.powers()
    require_equal(
        x.shape[along], grouping.words(codes, x.dtype), f"the words along the axis and those of {codes} codes"
    )
    groups = _recut(x, along, 8 * x.dtype.bytes, grouping.width, ceil_divide(codes, digits))

    def digit(i: Shape) -> Expr:
        number = groups[replaced(i, along, i[along] // digits)]
        return cast(apply("rem", number / powers[i[along] % digits], grouping.radix), DType.UINT8)

    return compute(replaced(x.shape, along, codes), digit)
