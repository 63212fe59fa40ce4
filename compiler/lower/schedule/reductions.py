"""The two ways to reduce with vectors. Each adds its loops, and returns the value that they leave."""

from collections.abc import Iterator, Sequence
from functools import reduce

from compiler.ir import sizes
from compiler.ir.expr import Apply, Expr, Reduce
from compiler.ir.sizes import Axis, Shape, Size
from compiler.ir.traverse import term_at
from compiler.ir.vector import Fold
from compiler.lower.schedule.scheduler import Scheduler
from compiler.lower.schedule.summation import accumulate
from compiler.lower.schedule.vectorize import vectorize

_WAYS = 4  # Independent sums, which hide the latency of an addition.


def reduce_across(s: Scheduler, total: Reduce, lane: Axis) -> Expr:
    """Each lane has a reduction of its own."""
    (running,) = accumulate(
        s, total.op, total.dtype, total.shape, lambda at: [(0, vectorize(term_at(total, at), lane))]
    )
    if lane.extent == 1:
        return running
    totals = s.allocate("totals", total.dtype, [lane.extent])
    s.store(totals[0], running)
    return totals[lane]


def reduce_along(s: Scheduler, total: Reduce) -> Expr:
    """The lanes share one reduction: in several vectors at a time, then in one, then element by element."""
    *outer, length = total.shape
    lanes = s.lanes(length)
    widest = [(_WAYS, lanes)] if lanes > 1 and sizes.typical(length) >= 2 * _WAYS * lanes else []
    widths = list(dict.fromkeys([*widest, (1, lanes), (1, 1)]))

    def combined(values: Sequence[Expr]) -> Expr:
        return reduce(lambda left, right: Apply(total.op, (left, right)), values)

    def stretch(row: Shape, start: Size, steps: Size, ways: int, lane: Axis) -> Expr:
        def terms(at: Shape) -> Iterator[tuple[int, Expr]]:
            for way in range(ways):
                first = start + (at[0] * ways + way) * lane.extent
                yield way, vectorize(term_at(total, (*row, first + lane.index)), lane)

        return combined(accumulate(s, total.op, total.dtype, (steps,), terms))

    def partials(row: Shape) -> list[Expr]:
        """What one row of the innermost axis comes to: a vector, a scalar, or one of each."""
        by_width: dict[int, list[Expr]] = {}
        left = length
        for ways, width in widths:
            steps = left // (ways * width)
            if steps != 0 or (width == 1 and not by_width):
                by_width.setdefault(width, []).append(stretch(row, length - left, steps, ways, Axis("lane", width)))
            left %= ways * width
        return [combined(each) for each in by_width.values()]

    if outer:
        parts: Sequence[Expr] = accumulate(s, total.op, total.dtype, tuple(outer), lambda at: enumerate(partials(at)))
    else:
        parts = partials(())
    return s.local("total", combined([Fold(total.op, each) if each.lanes > 1 else each for each in parts]))
