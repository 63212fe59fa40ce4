"""The two ways to reduce with vectors. Each adds its loops, and returns the value that they leave."""

from functools import reduce

from compiler.ir import sizes
from compiler.ir.expr import Apply, Expr, Reduce
from compiler.ir.sizes import Axis
from compiler.ir.traverse import substitute
from compiler.ir.vector import Fold
from compiler.lower.schedule.scheduler import Scheduler
from compiler.lower.schedule.vectorize import vectorize

_WAYS = 4  # Independent sums, which hide the latency of an addition.


def reduce_across(s: Scheduler, total: Reduce, lane: Axis) -> Expr:
    """Each lane has a reduction of its own."""
    running = s.local("total", vectorize(total.identity, lane))
    with s.over(total.axes, "k") as values:
        s.assign(running, Apply(total.op, (running, vectorize(substitute(total.body, values), lane))))
    if lane.extent == 1:
        return running
    totals = s.allocate("totals", total.dtype, [lane.extent])
    s.store(totals[0], running)
    return totals[lane]


def reduce_along(s: Scheduler, total: Reduce) -> Expr:
    """The lanes share one reduction: in several vectors at a time, then in one, then element by element."""
    *outer, axis = total.axes
    lanes = s.lanes(axis.extent)
    wide, narrow = Axis("lane", lanes), Axis("lane", 1)
    ways = 0 if lanes == 1 else _WAYS if sizes.typical(axis.extent) >= 2 * _WAYS * lanes else 1
    vectors = [s.local("partial", vectorize(total.identity, wide)) for _ in range(ways)]
    rest = [s.local("rest", total.identity)] if lanes == 1 or axis.extent % lanes != 0 else []

    def combined(left: Expr, right: Expr) -> Expr:
        return Apply(total.op, (left, right))

    with s.over(outer, "k") as values:
        left = axis.extent
        for sums, lane in (vectors[: ways * (ways > 1)], wide), (vectors[:1], wide), (rest, narrow):
            if width := sum(each.lanes for each in sums):
                with s.loop("k", left // width) as step:
                    for way, running in enumerate(sums):
                        at = axis.extent - left + step * width + way * running.lanes + lane.index
                        term = vectorize(substitute(total.body, {**values, axis: at}), lane)
                        s.assign(running, combined(running, term))
                left %= width
    folded: list[Expr] = [Fold(total.op, reduce(combined, list[Expr](vectors)))] if vectors else []
    return s.local("total", reduce(combined, [*folded, *rest]))
