"""Tells the passes before scheduling what a CPU's schedules and intrinsics can make use of."""

from collections.abc import Sequence

from compiler.ir.dtypes import DType
from compiler.ir.sizes import largest
from compiler.ir.traverse import find
from compiler.lower.algorithms.dots import DotFormat
from compiler.lower.algorithms.spills import SafePairs, SaturatingDot
from compiler.lower.algorithms.transforms import Entry
from compiler.lower.choices import Choices
from compiler.lower.contraction import Contraction
from compiler.lower.passes import CpuPreferences
from compiler.schedule.cpu.contraction.config import FEWEST_ROWS_TO_PACK
from compiler.schedule.cpu.contraction.tiling import intrinsics_for
from compiler.schedule.intrinsics import TensorIntrin, available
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
    dots = {total: found for total in totals if (found := _fastest_dot(_dots(target, total), of_words=False))}
    # Winograd's transforms would magnify the rounding to bfloat16.
    rates = Rates.of(target) if allows_winograd and DType.FLOAT32 not in dots else None
    integers = _dots(target, DType.INT32)
    words = _fastest_dot(integers, of_words=True) if allows_winograd else None
    return CpuPreferences(target.attrs.l2_bytes, is_tiled, rates, dots, choices, _saturating_dot(integers), words)


def _dots(target: Target, total: DType) -> list[TensorIntrin]:
    """The dot products of narrow factors with such accumulators, the fastest first."""
    found = (x for x in available(target).values() if x.result.dtype == total and x.group > 1 and not x.unpacks)
    return sorted((x for x in found if total not in x.operands), key=_cycles)


def _cycles(dot: TensorIntrin) -> float:
    """The time that it takes for one product."""
    return dot.cycles / (largest(dot.result.size) * dot.terms)


def _fastest_dot(dots: Sequence[TensorIntrin], *, of_words: bool) -> DotFormat | None:
    """It takes any values. `of_words` says whether both its factors are to be int16."""
    dots = [each for each in dots if not each.promise and (each.operands[1] == DType.INT16) == of_words]
    if not dots:
        return None
    # Terms are padded only to the smallest group. An instruction with a larger one takes the products that it divides.
    group = min(dot.group for dot in dots if dot.operands == dots[0].operands)
    return DotFormat(dots[0].operands, group, _cycles(dots[0]))


def _saturating_dot(dots: Sequence[TensorIntrin]) -> SaturatingDot | None:
    """It is of use only where no instruction takes the same bytes whatever their values."""
    pairs = [each for each in dots if each.promise is SafePairs]
    if not pairs or any(each.operands == pairs[0].operands and not each.promise for each in dots):
        return None
    own = [each for each in dots if each.promise and each.key == pairs[0].key]
    cycles = {each.terms // each.group: _cycles(each) for each in reversed(own)}
    return SaturatingDot(min(largest(each.result.shape[1]) for each in own), cycles)
