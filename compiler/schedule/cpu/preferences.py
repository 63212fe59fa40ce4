"""Tells the passes before scheduling what a CPU's schedules and intrinsics can make use of."""

from compiler.ir.dtypes import DType
from compiler.ir.sizes import largest
from compiler.ir.traverse import find
from compiler.lower.algorithms.dots import DotFormat
from compiler.lower.algorithms.transforms import Entry
from compiler.lower.choices import Choices
from compiler.lower.contraction import Contraction
from compiler.lower.passes import CpuPreferences
from compiler.schedule.cpu.contraction import FEWEST_ROWS_TO_PACK
from compiler.schedule.cpu.tiling import intrinsics_for
from compiler.schedule.intrinsics import available
from compiler.spec import Precision
from compiler.target import Rates, Target

_LONG_SEQUENCE = 512


def preferences(target: Target, precision: Precision, allows_winograd: bool, choices: Choices) -> CpuPreferences:
    def is_tiled(c: Contraction) -> bool:
        is_transform = find(c.compute.value, Entry)  # It has the form of a contraction, but a schedule of its own.
        # However few rows are typical, attention must be able to go without storing scores that can be large.
        has_rows = c.planned_m >= FEWEST_ROWS_TO_PACK or largest(c.m) >= _LONG_SEQUENCE
        return bool(c.columns and not is_transform and has_rows and intrinsics_for(c, target))

    totals = (DType.INT32, DType.FLOAT32) if precision == "bfloat16" else (DType.INT32,)
    dots = {total: found for total in totals if (found := _fastest_dot(target, total))}
    # Winograd's transforms would magnify the rounding to bfloat16.
    rates = Rates.of(target) if allows_winograd and DType.FLOAT32 not in dots else None
    return CpuPreferences(target.attrs.l2_bytes, is_tiled, rates, dots, choices)


def _fastest_dot(target: Target, total: DType) -> DotFormat | None:
    dots = [each for each in available(target).values() if each.result.dtype == total and each.group > 1]
    dots = [each for each in dots if not each.unpacks]
    best = min(dots, key=lambda dot: dot.cycles / (largest(dot.result.size) * dot.terms), default=None)
    if not best:
        return None
    # Terms are padded only to the smallest group. An instruction with a larger one takes the products that it divides.
    return DotFormat(best.operands, min(dot.group for dot in dots if dot.operands == best.operands))
