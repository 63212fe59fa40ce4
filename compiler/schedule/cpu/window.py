"""The schedule of a sliding window whose vectors run along the channels: a pool, or a depthwise convolution.

A few neighbouring windows are summed at once, with a row of their taps unrolled. What they share is then loaded once:

    x0 x1 x2 x3 x4 x5           four windows of three taps read six elements, and three weights
    w0 w1 w2
       w0 w1 w2  ...
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from compiler.ir import sizes
from compiler.ir.expr import Apply, Check, Expr, Load
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Accumulators
from compiler.ir.sizes import Axis, Shape, Size, Var
from compiler.ir.traverse import cost, find, replace, substitute, walk
from compiler.lower.algorithms.transforms import Entry
from compiler.schedule.common.builder import is_constant
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.common.summation import accumulate
from compiler.schedule.common.vectorize import vectorize
from compiler.schedule.cpu.builder import CpuBuilder, lanes_for
from compiler.schedule.cpu.sweep import finish, in_vectors, tasks
from compiler.spec import Precision
from compiler.target import Target

_WINDOWS = 4
_MOST_TAPS = 9


@dataclass(frozen=True)
class Windows(Config[CpuBuilder]):
    """`count` neighbouring windows are summed at once, in vectors of `lanes` channels."""

    count: int
    lanes: int

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        """A task takes whole lines. It goes through the channels first, and so through memory in order."""
        assert stage.compute
        compute = s.pack_for_vectors(stage.compute, along_reduction=False)
        *outer, along, channel = compute.axes
        work = cost(compute.value) * sizes.typical(along.extent * channel.extent)
        with tasks(s, outer, work) as (axes, values), s.over(axes, "i") as loops:
            at: dict[Var, Size] = {axis: sizes.substitute(values.get(axis, axis), loops) for axis in outer}

            def windows(start: Size, together: Axis) -> None:
                def channels(first: Size, lane: Axis) -> None:
                    n = Axis("window", together.extent)
                    _windows(s, compute.over((), {**at, along: start + n, channel: first + lane.index}), n, lane)

                in_vectors(s, channel.extent, self.lanes, channels)

            in_vectors(s, along.extent, self.count, windows)

    def describe(self, stage: LoopFunction) -> str:
        return f"{self.count} windows at a time, in vectors of {self.lanes} along the innermost axis of the result."


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[Windows]:
    """More windows share more loads. Two registers of channels are better than one that fills no cache line."""
    if stage.compute and _slides(stage.compute, target):
        *_, along, channel = stage.compute.axes
        lanes = lanes_for(target, channel.extent)
        widths = [lanes, 2 * lanes] if channel.extent % (2 * lanes) == 0 else [lanes]
        best = widths[-1] if lanes * stage.compute.output.dtype.bytes < target.cache_line_bytes else lanes
        for count in range(1, min(_WINDOWS, sizes.largest(along.extent)) + 1):
            yield from (((width != best) - count, Windows(count, width)) for width in widths)


def _slides(compute: Compute, target: Target) -> bool:
    """Whether the windows of neighbours along the last axis but one overlap, and vectors suit the last axis."""
    if (
        compute.reduction is None
        or len(compute.axes) < 2
        or any(isinstance(x, Check | Entry) for x in walk(compute.value))
    ):
        return False
    *_, along, channel = compute.axes
    tap, loads = compute.summed[-1], [x for x in find(compute.reduction, Load) if not is_constant(x)]
    if tap.extent not in range(2, _MOST_TAPS + 1) or lanes_for(target, channel.extent) == 1 or not loads:
        return False
    steps = [[sizes.stride(load.offset, axis) for axis in (along, tap, channel)] for load in loads]
    return all(each[2] == 1 for each in steps) and any(
        each[0] in [each[1] * n for n in range(1, sizes.largest(tap.extent))] for each in steps if each[1] is not None
    )


def _windows(s: CpuBuilder, compute: Compute, n: Axis, lane: Axis) -> None:
    total, count = compute.reduction, sizes.largest(n.extent)
    assert total is not None
    *outer, tap = total.axes
    taps = sizes.largest(tap.extent)

    @cache
    def held(value: Expr) -> Expr:
        if isinstance(value, Apply):
            return Apply(value.op, tuple(map(held, value.args)))
        return s.local("element", vectorize(value, lane))

    def terms(at: Shape) -> Iterator[tuple[int, Accumulators]]:
        for k in range(taps):
            for number in range(count):
                point: dict[Var, Size] = {**dict(zip(outer, at)), tap: k, n: number}
                yield number, tuple(held(substitute(term, point)) for term in total.terms)

    sums = accumulate(s, total, total.shape[:-1], terms, terms_per_step=taps)
    arrays = [s.allocate("totals", term.dtype, [count, lane.extent]) for term in total.terms]
    for number, registers in enumerate(sums):
        for array, register in zip(arrays, registers):
            s.store(array[number, 0], register)
    result = total.result(tuple(array[n, lane] for array in arrays))
    finish(s, Compute(compute.target, (n,), replace(compute.value, total, result)), lane)
