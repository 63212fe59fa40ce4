"""The schedule of `sum(Entry * ... * x)`, which multiplies small tiles by a constant matrix along each of their axes.

The axes that select the matrices' rows are unrolled, so that every entry is a known number. A tile is then loaded once,
and transformed along one axis after the other, in registers.

The transform that ends a `Shortcut` also finds out whether it can be trusted. Its rounding error is in proportion to
its operands. So along the innermost axis it adds up their squares, and the squares of each tile's smallest result. If
the second sum is too small beside the first, or the first is not finite, the tile is computed again by the plain sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import count, cycle
from itertools import product as every
from math import inf

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Expr, Local, apply, below, const, select
from compiler.ir.guards import all_of
from compiler.ir.loops import Compute, LoopFunction, Store
from compiler.ir.sizes import Axis, Size, Var
from compiler.ir.traverse import find, replace, substitute
from compiler.ir.vector import Fold, broadcast
from compiler.lower.algorithms.transforms import Entry, Shortcut
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.common.summation import part
from compiler.schedule.common.vectorize import first_lane, vectorize
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.sweep import in_vectors, sweep, tasks
from compiler.spec import Precision
from compiler.target import Target

_MOST_CANCELLED = 2.0**8  # A result may be this many times smaller than its operands. It then keeps 16 of its 24 bits.

Spans = dict[Axis, tuple[Size, int]]
"""For each axis of the result, the index at which a tile begins, and the tile's extent."""


@dataclass(frozen=True)
class UnrolledTransform(Config[CpuBuilder]):
    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        assert stage.compute
        _transform(s, stage.compute)

    def describe(self, stage: LoopFunction) -> str:
        assert stage.compute
        shape = "x".join(str(axis.extent) for axis in stage.compute.summed)
        has_shortcut = find(stage.compute.value, Shortcut)
        direct = " A tile that holds an outlier or a NaN is computed directly." if has_shortcut else ""
        return f"A transform of tiles of {shape}, unrolled, in vectors along the innermost axis.{direct}"


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[UnrolledTransform]:
    if stage.compute and find(stage.compute.value, Entry):
        yield 0, UnrolledTransform()


def _transform(s: CpuBuilder, compute: Compute) -> None:
    """Writes the loops over tiles. Each is transformed, and computed again plainly if the gauge rejects it."""
    entries, shortcuts = find(compute.value, Entry), find(compute.value, Shortcut)
    periods = {axis: _period(axis, [entry.row for entry in entries]) for axis in compute.axes}
    tiles = [Axis(f"tile{n}", sizes.ceil_divide(axis.extent, periods[axis])) for n, axis in enumerate(compute.axes)]
    terms = sizes.typical(sizes.product(axis.extent for axis in compute.summed))
    with tasks(s, tiles, 8 * terms, innermost_is_whole=True) as ((*outer, inner), values), s.over(outer, "i") as at:

        def spans(along: Size) -> Spans:
            corner = (sizes.substitute(sizes.substitute(_tile_index(x), values), at | {inner: along}) for x in tiles)
            return {axis: (first * periods[axis], periods[axis]) for axis, first in zip(compute.axes, corner)}

        def tile(start: Size, lane: Axis) -> None:
            _tile(s, compute, spans(start + lane.index), lane, gauge)

        lanes = s.lanes(inner.extent)
        if entries[0].dtype.bytes == 2 and sizes.largest(inner.extent) >= 2 * lanes > 2:
            lanes *= 2  # A register holds twice as many elements of 16 bits.
        gauge = _Gauge(s, lanes) if shortcuts else None
        in_vectors(s, inner.extent, lanes, tile)
        if gauge:
            with s.when(~gauge.is_accurate(operand_count=terms)):
                _plain_tile(s, compute, shortcuts[0], spans(inner.index), inner)


class _Gauge:
    """Judges a tile by two sums of squares, of its operands and of its smallest results. Each filter counts in both
    by its `Shortcut.weight`."""

    def __init__(self, s: CpuBuilder, lanes: int) -> None:
        self._s, self._lanes = s, lanes
        self._operands, self._results = (s.local(name, self._number(0)) for name in ("operands", "results"))

    def begin_vector(self) -> None:
        """The operands take turns on two sums, to hide the latency of adding."""
        self._squares = [self._s.local("squares", self._number(0)) for _ in range(2)]
        self._turns, self._smallest = cycle(self._squares), self._s.local("smallest", self._number(inf))

    def add_operand(self, value: Expr) -> None:
        self._add_product(next(self._turns), value, value)

    def add_result(self, value: Expr) -> None:
        self._s.assign(self._smallest, select(abs(value) < self._smallest, abs(value), self._smallest))

    def end_vector(self, weight: Expr) -> None:
        self._add_product(self._operands, self._squares[0] + self._squares[1], weight)
        self._add_product(self._results, self._smallest * self._smallest, weight)

    def is_accurate(self, operand_count: int) -> Expr:
        """It does not hold if a sum is NaN, or if the operands' sum is infinite."""
        margin = self._results * self._number(_MOST_CANCELLED**2 * operand_count) - self._operands
        return (Fold("add", margin) if self._lanes > 1 else margin) >= 0

    def _add_product(self, total: Local, a: Expr, b: Expr) -> None:
        self._s.assign(total, total + a * b)

    def _number(self, value: float) -> Expr:
        return broadcast(const(value, DType.FLOAT32), self._lanes)


def _period(axis: Axis, rows: Sequence[Size]) -> int:
    """The number of steps along the axis after which the matrices' rows repeat, or the axis ends."""
    for period in count(1):
        tile = Axis("tile", sizes.ceil_divide(axis.extent, period))
        if not any(tile in sizes.variables(sizes.substitute(row, {axis: _tile_index(tile) * period})) for row in rows):
            break
    return period


def _tile_index(tile: Axis) -> Size:
    """An axis that never has more than one tile needs no variable."""
    return tile if sizes.largest(tile.extent) > 1 else 0


def _tile(s: CpuBuilder, compute: Compute, spans: Spans, lane: Axis, gauge: _Gauge | None) -> None:
    """Writes the unrolled transform of one tile, for one vector of the innermost axis."""
    assert compute.reduction is not None
    entries, element = find(compute.value, Entry), compute.reduction.body
    # The body is `entry * (entry * ... x)`. This strips the entries, and leaves `x`.
    while isinstance(element, Apply) and element.args[0] in entries:
        element = element.args[1]
    shortcuts = find(compute.value, Shortcut)
    result = shortcuts[0] if shortcuts else compute.reduction
    if gauge:
        gauge.begin_vector()

    @cache
    def held(value: Expr) -> Expr:
        return s.local("t", value)

    @cache
    def operand(x: Expr) -> Expr:
        loaded = held(vectorize(x, lane))
        if gauge:
            gauge.add_operand(loaded)
        return loaded

    def transformed(x: Expr, remaining: Sequence[Entry], at: dict[Var, Size]) -> Expr:
        """Multiplies `x` by the row that `at` selects in each remaining matrix, one axis after the other."""
        if not remaining:
            return operand(x)
        *others, entry = remaining
        row, column = sizes.substitute(entry.row, at), entry.column
        assert isinstance(column, Axis) and isinstance(row, int)
        return held(_combined(entry.matrix[row], lambda k: transformed(substitute(x, {column: k}), others, at)))

    for phases in every(*(range(period) for _, period in spans.values())):
        at: dict[Var, Size] = {axis: first + phase for (axis, (first, _)), phase in zip(spans.items(), phases)}
        total, point = transformed(substitute(element, at), entries[::-1], at), compute.over((), at)
        ends = (below(at[axis], axis.extent) for axis, phase in zip(spans, phases) if phase)
        # The total is a vector already, so a scalar stands in for it while the epilogue is vectorised.
        hole = Local("hole", total.dtype, 1)
        value = vectorize(substitute(replace(compute.value, result, hole), at), lane, {hole: total})
        with s.only_if(all_of(ends)):
            s.add(Store(first_lane(point.target, lane), value))
            if gauge:
                gauge.add_result(total)
    if gauge:
        gauge.end_vector(
            vectorize(substitute(shortcuts[0].weight, {a: first for a, (first, _) in spans.items()}), lane)
        )


def _plain_tile(s: CpuBuilder, compute: Compute, shortcut: Shortcut, spans: Spans, inner: Axis) -> None:
    """Computes one tile again by the plain sum."""
    plain = compute.replacing(shortcut, shortcut.plain)
    phases = {axis: Axis(f"phase_{axis.name}", part(axis.extent, *span)) for axis, span in spans.items()}
    values: dict[Var, Size] = {axis: first + phases[axis].index for axis, (first, _) in spans.items()}
    sweep(s, s.pack_for_vectors(plain, along_reduction=False).over((*list(phases.values())[:-1], inner), values))


def _combined(row: Sequence[float], element: Callable[[int], Expr]) -> Expr:
    """Returns the sum of `row[k] * element(k)`, in a form whose parts other rows share.

    Winograd's interpolation points come in pairs of opposite sign. So two neighbouring columns may differ only in sign,
    and are then added or subtracted first. Or two rows may differ only in the sign of every other term, so the even
    and the odd terms are summed apart."""
    terms = {k: (factor, element(k)) for k, factor in enumerate(row) if factor}
    for k in range(1, len(row) - 1, 2):
        if row[k] and all(abs(row[j]) == abs(row[j + 1]) for j in range(1, len(row) - 1, 2)):
            (factor, x), (other, y) = terms[k], terms.pop(k + 1)
            terms[k] = factor, x + y if factor == other else x - y

    def total(parts: list[tuple[float, Expr]]) -> Expr:
        def number(factor: float, x: Expr) -> Expr:
            return broadcast(const(factor, x.dtype), x.lanes)

        def added(left: Expr, term: tuple[float, Expr]) -> Expr:
            factor, x = term
            if factor == 1:
                return left + x
            return apply("fma", x, number(factor, x), left) if x.dtype.is_float else left + x * number(factor, x)

        (factor, x), *others = sorted(parts, key=lambda term: term[0] != 1)
        return reduce(added, others, x if factor == 1 else x * number(factor, x))

    halves = [[term for k, term in terms.items() if k % 2 == parity] for parity in (0, 1)]
    if not all(halves):
        return total(list(terms.values()))
    evens, odds = halves
    scale = odds[-1][0]
    return total([(1, total(evens)), (scale, total([(factor / scale, x) for factor, x in odds]))])
