"""Pack and Unpack. Along the axis a tensor is a stream of bits, lowest first, which they only cut at other places."""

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
    """Each group of `digits` codes is stored as one number in base `radix`, which takes `width` bits."""

    radix: int
    digits: int

    @property
    def width(self) -> int:
        return int(self.radix**self.digits - 1).bit_length()

    def words(self, codes: Size, dtype: DType) -> Size:
        return ceil_divide(ceil_divide(codes, self.digits) * self.width, 8 * dtype.bytes)

    def powers(self) -> Buffer:
        return table(np.array([self.radix**n for n in range(self.digits)], np.uint64))


@dataclass(frozen=True, kw_only=True)
class _Options:
    axis: int = -1
    bits: int | None = None
    group_size: int | None = None
    radix: int | None = None

    def grouping(self) -> _Grouping:
        bits, radix, digits = self.bits, self.radix, self.group_size
        if bits is not None and radix is None and digits is None:
            require(1 <= bits <= 8, f"bits is {bits}; it must lie in 1..8")
            return _Grouping(1 << bits, 1)
        if bits is not None or radix is None or digits is None:
            raise Malformed("either bits must be given, or both radix and group_size")
        require(2 <= radix <= 256, f"radix is {radix}; it must lie in 2..256")
        require(0 < digits < 63 and radix**digits < 1 << 63, f"a group of {digits} codes must fit in 1..63 bits")
        return _Grouping(radix, digits)


def _word_at(x: Buffer, i: Shape, axis: int, at: Size) -> Expr:
    """Reads element `i` of `x` with its index on `axis` set to `at`. Beyond its end, the axis holds zeros."""
    return cast(guard(below(at, x.shape[axis]), x[replaced(i, axis, at)], 0), DType.UINT64)


def _resplit(x: Buffer, axis: int, old: int, new: int, count: Size) -> Buffer:
    """Cuts the stream of `old`-bit fields along `axis` into `count` fields of `new` bits."""

    def part(i: Shape, n: Size) -> Expr:
        source = i[axis] * new // old + n
        field, shift = _word_at(x, i, axis, source), source * old - i[axis] * new
        raised = apply("shift_left", field, greatest(shift, 0))
        lowered = apply("shift_right", field, greatest(-shift, 0))
        return select(non_negative(shift), raised, lowered) & (1 << new) - 1

    overlap = ceil_divide(new, old) + (1 if new % old and old % new else 0)
    return compute(replaced(x.shape, axis, count), lambda i: reduce("add", [overlap], lambda n: part(i, n[0])))


@operator("Pack")
def pack(x: Buffer, *, options: _Options, output_type: int = DType.UINT8.code) -> Buffer:
    along, grouping = axis_of(options.axis, x.rank), options.grouping()
    dtype = one_of("output_type", dtype_of(output_type), [DType.UINT8, DType.UINT32])
    codes, digits, powers = x.shape[along], grouping.digits, grouping.powers()

    def number(i: Shape) -> Expr:
        return reduce("add", [digits], lambda k: _word_at(x, i, along, i[along] * digits + k[0]) * powers[k])

    groups = compute(replaced(x.shape, along, ceil_divide(codes, digits)), number)
    return converted(_resplit(groups, along, grouping.width, 8 * dtype.bytes, grouping.words(codes, dtype)), dtype)


@operator("Unpack")
def unpack(x: Buffer, *, count: Size, options: _Options) -> Buffer:
    along, grouping = axis_of(options.axis, x.rank), options.grouping()
    codes, digits, powers = single(count), grouping.digits, grouping.powers()
    words = grouping.words(codes, x.dtype)
    require_equal(x.shape[along], words, f"the words along the axis and those of {codes} codes")
    groups = _resplit(x, along, 8 * x.dtype.bytes, grouping.width, ceil_divide(codes, digits))

    def digit(i: Shape) -> Expr:
        number = groups[replaced(i, along, i[along] // digits)]
        return cast(apply("rem", number / powers[i[along] % digits], grouping.radix), DType.UINT8)

    return compute(replaced(x.shape, along, codes), digit)
