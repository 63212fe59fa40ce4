"""Quantises several registers of floats into one of bytes, with x86's instructions that narrow and saturate at once."""

from compiler.ir.dtypes import DType
from compiler.ir.expr import Expr, cast
from compiler.ir.sizes import Axis, largest
from compiler.ir.traverse import substitute
from compiler.ir.vector import Quantised
from compiler.lower.algorithms.roundings import Quantisation
from compiler.schedule.common.vectorize import vectorize
from compiler.target import Target

MOST_REGISTERS = 4


def can_pack(value: Expr, along: Axis, target: Target) -> bool:
    """Whether the value is a quantisation to bytes, with one zero point all along the axis."""
    found = Quantisation.of(value) if value.dtype.bytes == 1 and "x86" in target.keys else None
    return found is not None and along not in found.zero.variables


def packed(value: Expr, lane: Axis, narrow: Axis) -> Expr:
    """The vector of a value that `can_pack`, for all the lanes. They fill 1, 2 or 4 `narrow` registers."""
    found = Quantisation.of(value)
    assert found
    starts = range(0, largest(lane.extent), largest(narrow.extent))
    parts = tuple(vectorize(substitute(found.steps, {lane: start + narrow}), narrow) for start in starts)
    return Quantised(parts, cast(found.zero, DType.INT16), value.dtype)
