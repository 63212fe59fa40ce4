"""DequantizePacked: the block formats of GGUF files. Each is a formula for element `j` of a block, over its bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, as_expr, below, cast, equal, guard, select, trusted_index
from compiler.ir.sizes import Shape, Size, product
from compiler.ir.tensor import Unsupported, compute, require, table
from compiler.ops.common import dtype_of, require_shape, show, to_float32
from compiler.ops.registry import operator
from compiler.ops.shaping import reshaped

# Each table gives the value of every code. E2M1 is doubled to make it whole, so its E8M0 and E4M3 scales are halved.
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = [sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]
_HALF_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_HALF_E4M3 = [
    0.0 if code == 127 else ((code & 7) + (8 if code & 120 else 0)) * 2.0 ** (max(code >> 3 & 15, 1) - 11)
    for code in range(256)
]


def _bits(value: Expr, lowest: Size, count: int) -> Expr:
    """Extracts `count` bits of `value`, from bit `lowest` up."""
    return apply("shift_right", value, lowest) & (1 << count) - 1


def _lookup(values: Sequence[float], code: Expr) -> Expr:
    """Returns `values[code]` unchecked, because there is a value for every code that the field can hold."""
    return table(np.array(values, np.float32))[trusted_index(code, len(values))]


@dataclass(frozen=True)
class _Block:
    data: Buffer
    start: Size

    def byte(self, at: Size) -> Expr:
        return cast(self.data[self.start + at], DType.INT64)

    def signed(self, at: Size) -> Expr:
        return to_float32(cast(self.data[self.start + at], DType.INT8))

    def field(self, j: Size, at: int, bits: int, lanes: int = 1) -> Expr:
        """Reads field `j` from byte `at` on. Each run of `lanes` bytes gives its lowest fields first, then its next."""
        depth = 8 // bits
        return _bits(self.byte(at + j // (lanes * depth) * lanes + j % lanes), j // lanes % depth * bits, bits)

    def float_at(self, at: int, dtype: DType = DType.FLOAT16) -> Expr:
        """Decodes the little-endian float that starts at byte `at`."""
        info = np.finfo(dtype.numpy)
        word = sum((self.byte(at + n) * (1 << 8 * n) for n in range(1, dtype.bytes)), self.byte(at))
        fraction, exponent = _bits(word, 0, info.nmant), _bits(word, info.nmant, info.nexp)
        units = [2.0 ** (max(code, 1) - 1 + info.minexp - info.nmant) for code in range(1 << info.nexp)]
        finite = to_float32(select(exponent > 0, fraction + (1 << info.nmant), fraction)) * _lookup(units, exponent)
        special = select(fraction > 0, np.nan, as_expr(np.inf, DType.FLOAT32))
        size = select(equal(exponent, len(units) - 1), special, finite)
        return select(word >= 1 << info.bits - 1, -size, size)


def _five_bits(b: _Block, j: Size, at: int) -> Expr:
    return b.field(j, at + 4, 4, 16) + 16 * b.field(j, at, 1)


def _q2_k(b: _Block, j: Size) -> Expr:
    scale, offset = (to_float32(_bits(b.byte(j // 16), lowest, 4)) for lowest in (0, 4))
    return b.float_at(80) * scale * to_float32(b.field(j, 16, 2, 32)) - b.float_at(82) * offset


def _q3_k(b: _Block, j: Size) -> Expr:
    scale = b.field(j // 16, 96, 4, 8) + 16 * b.field(j // 16, 104, 2, 4) - 32
    return b.float_at(108) * to_float32(scale) * to_float32(b.field(j, 32, 2, 32) + 4 * b.field(j, 0, 1, 32) - 4)


def _k_quant(b: _Block, j: Size, code: Expr) -> Expr:
    """Scales `code` by its eighth's 6-bit scale and offset. The last four eighths use the others' spare bits."""
    eighth = j // 32

    def six_bits(which: int) -> Expr:
        own, shared = b.byte(4 + 4 * which + eighth % 4), b.byte(12 + eighth % 4)
        return to_float32(select(below(eighth, 4), own & 63, _bits(shared, 4 * which, 4) + 16 * _bits(own, 6, 2)))

    return b.float_at(0) * six_bits(0) * to_float32(code) - b.float_at(2) * six_bits(1)


def _q6_k(b: _Block, j: Size) -> Expr:
    code = b.field(j, 0, 4, 64) + 16 * b.field(j, 128, 2, 32) - 32
    return b.float_at(208) * b.signed(192 + j // 16) * to_float32(code)


def _iq4_xs(b: _Block, j: Size) -> Expr:
    scale = b.field(j // 32, 4, 4) + 16 * b.field(j // 32, 2, 2) - 32
    return b.float_at(0) * to_float32(scale) * _lookup(_NON_LINEAR, b.field(j, 8, 4, 16))


def _tq1_0(b: _Block, j: Size) -> Expr:
    """Each byte, read as a fraction of 256, holds up to five codes as the ternary digits of that fraction."""

    def digit(n: Size, at: int, lanes: int) -> Expr:
        moved = b.byte(at + n % lanes) * table(3 ** np.arange(5, dtype=np.int64))[n // lanes % 5]
        return _bits((moved & 255) * 3, 8, 2)

    later = guard(below(j, 240), digit(j - 160, 32, 16), digit(j - 240, 48, 4))
    return b.float_at(52) * to_float32(guard(below(j, 160), digit(j, 0, 32), later) - 1)


def _nvfp4(b: _Block, j: Size) -> Expr:
    return _lookup(_HALF_E4M3, b.byte(j // 16)) * _lookup(_TWICE_E2M1, b.field(j, 4, 4, 8))


_FORMATS: dict[str, tuple[int, int, Callable[[_Block, Size], Expr]]] = {
    "q1_0": (128, 18, lambda b, j: b.float_at(0) * to_float32(2 * b.field(j, 2, 1) - 1)),
    "q2_0": (64, 18, lambda b, j: b.float_at(0) * to_float32(b.field(j, 2, 2) - 1)),
    "q4_0": (32, 18, lambda b, j: b.float_at(0) * to_float32(b.field(j, 2, 4, 16) - 8)),
    "q4_1": (32, 20, lambda b, j: b.float_at(0) * to_float32(b.field(j, 4, 4, 16)) + b.float_at(2)),
    "q5_0": (32, 22, lambda b, j: b.float_at(0) * to_float32(_five_bits(b, j, 2) - 16)),
    "q5_1": (32, 24, lambda b, j: b.float_at(0) * to_float32(_five_bits(b, j, 4)) + b.float_at(2)),
    "q8_0": (32, 34, lambda b, j: b.float_at(0) * b.signed(2 + j)),
    "q8_1": (32, 36, lambda b, j: b.float_at(0) * b.signed(4 + j)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b, j: _k_quant(b, j, b.field(j, 16, 4, 32))),
    "q5_k": (256, 176, lambda b, j: _k_quant(b, j, b.field(j, 48, 4, 32) + 16 * b.field(j, 16, 1, 32))),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b, j: b.float_at(0, DType.FLOAT32) * b.signed(4 + j)),
    "iq4_nl": (32, 18, lambda b, j: b.float_at(0) * _lookup(_NON_LINEAR, b.field(j, 2, 4, 16))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b, j: b.float_at(64) * to_float32(b.field(j, 0, 2, 32) - 1)),
    "mxfp4": (32, 17, lambda b, j: _lookup(_HALF_E8M0, b.byte(0)) * _lookup(_TWICE_E2M1, b.field(j, 1, 4, 16))),
    "nvfp4": (64, 36, _nvfp4),
}
"""Each format has its block's elements and bytes, and its formula. Formats that need a large codebook are left out."""


@operator("DequantizePacked")
def dequantize_packed(
    x: Buffer, *, format: str, shape: Sequence[int], output_dtype: int = DType.FLOAT32.code
) -> Buffer:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in _FORMATS:
        raise Unsupported(f"format is {format!r}; it takes 'gguf:' followed by one of {', '.join(_FORMATS)}")
    elements, size, formula = _FORMATS[name]
    dtype = dtype_of(output_dtype)
    require(dtype.is_float, f"the result must be a float, but would be {dtype}")
    require(bool(shape) and shape[-1] % elements == 0, f"shape {show(shape)} must end in a multiple of {elements}")
    blocks = product(shape) // elements
    require_shape(x, [blocks * size], f"for {blocks} blocks of {format}, the operand")

    def element(i: Shape) -> Expr:
        return cast(formula(_Block(x, i[0] * size), i[1]), dtype)

    return reshaped(compute([blocks, elements], element), shape)
