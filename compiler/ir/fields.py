"""Integers of a few bits, several of which share a byte. The first of them has the lowest bits."""

from typing import NamedTuple

from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Cast, Const, Expr, Index, Load, apply
from compiler.ir.sizes import Size


class Field(NamedTuple):
    """The unsigned integer of so many `bits` that has the place `slot` in a byte."""

    byte: Expr
    slot: Size
    bits: int

    @classmethod
    def of(cls, value: Expr) -> "Field | None":
        """Recognises the `value` of a field whose byte is loaded. A whole uint8 counts as a field of 8 bits."""
        match value:
            case Load() if value.dtype == DType.UINT8:
                return cls(value, 0, 8)
            case Apply("and", (Apply("shift_right", (Load() as byte, Cast(Index(shift)))), Const(3 | 15 as mask))):
                bits = int(mask).bit_length()
                return cls(byte, shift // bits, bits) if byte.dtype == DType.UINT8 and shift % bits == 0 else None
        return None

    @property
    def value(self) -> Expr:
        """The field as a uint8."""
        if self.bits == 8:
            return self.byte
        return apply("shift_right", self.byte, self.slot * self.bits) & (1 << self.bits) - 1
