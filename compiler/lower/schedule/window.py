"""The schedule of a sliding window whose vectors run along the channels: a pool, or a depthwise convolution.

A few neighbouring windows are summed at once, with a row of their taps unrolled. What they share is then loaded once:

    x0 x1 x2 x3 x4 x5           four windows of three taps read six elements, and three weights
    w0 w1 w2
       w0 w1 w2  ...
"""

from collections.abc import Iterator
from functools import cache

from compiler.ir import sizes
from compiler.ir.expr import Apply, Check, Expr, Load
from compiler.ir.loops import Compute
from compiler.ir.sizes import Axis, Shape, Size, Var
from compiler.ir.traverse import cost, find, replace, substitute
from compiler.lower.schedule.scheduler import Scheduler
from compiler.lower.schedule.summation import accumulate
from compiler.lower.schedule.sweep import finish, in_vectors, tasks, with_packed_constants
from compiler.lower.schedule.vectorize import vectorize

_WINDOWS = 4
_MOST_TAPS = 9
_LINE_BYTES = 64


def slides(s: Scheduler, compute: Compute) -> bool:
    """Whether the windows of neighbours along the last axis but one overlap, and vectors suit the last."""
    if compute.reduction is None or len(compute.axes) < 2 or find(compute.value, Check):
        return False
    *_, along, channel = compute.axes
    tap, loads = compute.summed[-1], [x for x in find(compute.reduction, Load) if not s.is_constant(x)]
    if tap.extent not in range(2, _MOST_TAPS + 1) or s.lanes(channel.extent) == 1 or not loads:
        return False
    steps = [[sizes.stride(load.offset, axis) for axis in (along, tap, channel)] for load in loads]
    return all(each[2] == 1 for each in steps) and any(
        each[0] in [each[1] * n for n in range(1, sizes.largest(tap.extent))] for each in steps if each[1] is not None
    )


def window(s: Scheduler, compute: Compute) -> str:
    """A task takes whole lines. It goes through the channels first, and so through memory in order."""
    compute = with_packed_constants(s, compute, along=False)
    *outer, along, channel = compute.axes
    lanes = s.lanes(channel.extent)
    lanes *= 1 + (channel.extent % (2 * lanes) == 0 and lanes * 4 < _LINE_BYTES)
    count = min(_WINDOWS, sizes.largest(along.extent))
    work = cost(compute.value) * sizes.typical(along.extent * channel.extent)
    with tasks(s, outer, work) as (axes, values), s.over(axes, "i") as loops:
        at: dict[Var, Size] = {axis: sizes.substitute(values.get(axis, axis), loops) for axis in outer}

        def windows(start: Size, together: Axis) -> None:
            def channels(first: Size, lane: Axis) -> None:
                n = Axis("window", together.extent)
                _windows(s, compute.over((), {**at, along: start + n, channel: first + lane.index}), n, lane)

            in_vectors(s, channel.extent, lanes, channels)

        in_vectors(s, along.extent, count, windows)
    return f"{count} windows at a time, in vectors of {lanes} along the innermost axis of the result."


def _windows(s: Scheduler, compute: Compute, n: Axis, lane: Axis) -> None:
    total, count = compute.reduction, sizes.largest(n.extent)
    assert total is not None
    *outer, tap = total.axes
    taps = sizes.largest(tap.extent)

    @cache
    def held(value: Expr) -> Expr:
        if isinstance(value, Apply):
            return Apply(value.op, tuple(map(held, value.args)))
        return s.local("element", vectorize(value, lane))

    def terms(at: Shape) -> Iterator[tuple[int, Expr]]:
        for k in range(taps):
            for number in range(count):
                yield number, held(substitute(total.body, {**dict(zip(outer, at)), tap: k, n: number}))

    sums = accumulate(s, total.op, total.dtype, total.shape[:-1], terms, terms_per_step=taps)
    totals = s.allocate("totals", total.dtype, [count, lane.extent])
    for number, running in enumerate(sums):
        s.store(totals[number, 0], running)
    finish(s, Compute(compute.target, (n,), replace(compute.value, total, totals[n, lane])), lane)
