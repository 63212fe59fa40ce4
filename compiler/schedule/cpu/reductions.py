"""The two ways to reduce with vectors. Each adds its loops, and returns the value that they leave."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Expr
from compiler.ir.reductions import Accumulators, Reduce
from compiler.ir.sizes import Axis, Shape, Size
from compiler.ir.traverse import terms_at
from compiler.ir.vector import Fold
from compiler.schedule.common.summation import accumulate, combine
from compiler.schedule.common.vectorize import vectorize
from compiler.schedule.cpu.builder import CpuBuilder

_WAYS = 4  # This many independent sums hide the latency of an addition.


def reduce_across(s: CpuBuilder, reduction: Reduce, lane: Axis) -> Expr:
    """Each lane has a reduction of its own."""
    # There is only one set of accumulators, which has the number 0.
    (held,) = accumulate(s, reduction, reduction.shape, lambda at: [(0, _vectors(reduction, at, lane))])
    return reduction.result(held if lane.extent == 1 else tuple(array[lane] for array in _spilled(s, held)))


def reduce_along(s: CpuBuilder, reduction: Reduce) -> Expr:
    """The lanes share one reduction: in several vectors at a time, then in one, and then element by element."""
    *outer, length = reduction.shape
    lanes = s.lanes(length)
    widest = [(_WAYS, lanes)] if lanes > 1 and sizes.typical(length) >= 2 * _WAYS * lanes else []
    widths = list(dict.fromkeys([*widest, (1, lanes), (1, 1)]))

    def combined(sets: Sequence[Accumulators]) -> Accumulators:
        return reduce(partial(combine, s, reduction), sets)

    def span(row: Shape, start: Size, steps: Size, ways: int, lane: Axis) -> Accumulators:
        """Reduces a row from `start` on, in `steps` steps of `ways` independent vectors each."""

        def terms(at: Shape) -> Iterator[tuple[int, Accumulators]]:
            for way in range(ways):
                yield way, _vectors(reduction, (*row, start + (at[0] * ways + way) * lane.extent + lane.index), lane)

        return combined(accumulate(s, reduction, (steps,), terms))

    def partials(row: Shape) -> list[Accumulators]:
        """What one row of the innermost axis comes to: vectors, scalars, or a set of each."""
        by_width: dict[int, list[Accumulators]] = {}
        left = length
        for ways, width in widths:
            steps = left // (ways * width)
            if steps != 0 or (width == 1 and not by_width):
                by_width.setdefault(width, []).append(span(row, length - left, steps, ways, Axis("lane", width)))
            left %= ways * width
        return [combined(each) for each in by_width.values()]

    parts = accumulate(s, reduction, tuple(outer), lambda at: enumerate(partials(at))) if outer else partials(())
    return s.local("total", reduction.result(combined([_folded(s, reduction, each) for each in parts])))


def _folded(s: CpuBuilder, reduction: Reduce, held: Accumulators) -> Accumulators:
    """Combines the lanes of each accumulator into a scalar."""
    if (lanes := held[0].lanes) == 1:
        return held
    if isinstance(reduction.op, str):
        return (Fold(reduction.op, held[0]),)
    arrays = _spilled(s, held)
    return accumulate(s, reduction, (lanes,), lambda at: [(0, tuple(array[at] for array in arrays))])[0]


def _vectors(reduction: Reduce, at: Shape, lane: Axis) -> Accumulators:
    return tuple(vectorize(term, lane) for term in terms_at(reduction, at))


def _spilled(s: CpuBuilder, vectors: Sequence[Expr]) -> list[Buffer]:
    """Stores each vector in an array, from which single lanes can be read."""
    arrays = [s.allocate("totals", vector.dtype, [vector.lanes]) for vector in vectors]
    for array, vector in zip(arrays, vectors):
        s.store(array[0], vector)
    return arrays
