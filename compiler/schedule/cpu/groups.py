"""The schedules of a `Group` on a CPU. A task takes its rows through all the stages, a few or a block at a time."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from math import lcm

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, Load
from compiler.ir.loops import Compute, Group, LoopFunction, Stmt, rewrite, statements
from compiler.ir.offsets import point
from compiler.ir.sizes import Axis, Size, ceil_divide, typical
from compiler.ir.traverse import find, on_loads
from compiler.lower.contraction import Contraction, analyse
from compiler.lower.fusion.groups import one_row
from compiler.lower.op_patterns import OpPattern, pattern_of
from compiler.schedule.common.config import Config, Offers, cheapest
from compiler.schedule.common.summation import part
from compiler.schedule.cpu.builder import CpuBuilder, lanes_for
from compiler.schedule.cpu.contraction.config import Blocks, Tile, is_widened
from compiler.schedule.cpu.contraction.tiling import Tiling, reads_state_in_place, tiles
from compiler.schedule.cpu.contraction.writer import ContractionWriter
from compiler.schedule.cpu.sweep import sweep, tasks, work_per_result
from compiler.spec import Precision
from compiler.target import Target

_MOST_ROWS = 48
_MOST_TOGETHER = 8
_BUSY_VECTORS = 64  # The work on this many vectors hides the latency of combining the lanes of a row's sums.


@dataclass(frozen=True)
class RowByRow(Config[CpuBuilder]):
    """Each stage takes up to `together` rows before the next stage begins."""

    together: int

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        assert stage.group
        row = Axis("row", stage.group.rows)
        work = sum(work_per_result(x) * typical(sizes.product(x.shape)) for x in one_row(stage.group, row))
        with tasks(s, [row], work) as ((own,), values):
            _write_rows(s, stage.group, sizes.substitute(values[row], {own: 0}), own.extent, self.together)

    def describe(self, stage: LoopFunction) -> str:
        assert stage.group
        rows = f"{self.together} rows" if self.together > 1 else "one row"
        return f"{len(stage.group.body)} stages, {rows} at a time, each in vectors along the row."


@dataclass(frozen=True)
class RowBlocks(Config[CpuBuilder]):
    """A group of contractions. Each has one of the `tilings`, and those all have the same number of rows in a task."""

    tilings: tuple[Tiling, ...]

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        assert stage.group
        group, rows, last = stage.group, self.tilings[0].blocks.rows, _contractions(stage.group)[-1]
        lengths = _row_lengths(group)
        pitches = {whole: _pitch(length, whole.dtype, s.target) for whole, length in lengths.items()}

        def padded(compute: Compute, row: Size) -> Compute:
            """The stage, with the results that pass between members in rows of their pitch."""
            gaps = {whole: row * (pitches[whole] - length) for whole, length in lengths.items()}
            return compute.rewritten(on_loads(lambda x: x.buffer[x.offset + gaps[x.buffer]] if x.buffer in gaps else x))

        writers = {}
        for c, tiling in zip(_contractions(group), self.tilings):
            moved = analyse(padded(c.compute, c.global_row))
            assert moved
            writers[c.compute] = ContractionWriter(s, moved, tiling.tile, tiling.blocks)
        with s.tasks("at", [last.batches, ceil_divide(last.m, rows)]) as (batch, block):
            first_row, own = batch * last.m + block * rows, dict[Buffer, Buffer]()
            for whole, member in zip(lengths, group.body):
                spent = (own[x] for x in _spent_by(member, lengths) if x.type == whole.type)
                own[whole] = next(spent, None) or s.allocate("block", whole.dtype, [rows * pitches[whole]])
            with s.capture() as stages:
                for member in group.body:
                    if isinstance(member, Compute):
                        writers[member].whole_rows(point(writers[member].c.batch, batch), block)
                    elif isinstance(member, Group):
                        count = part(last.m, block * rows, rows)
                        _write_rows(s, member, first_row, count, _together(member, s.target), padded)

            def within_block(load: Load) -> Expr:
                if load.buffer not in own:
                    return load
                return own[load.buffer][sizes.recombine(load.offset - first_row * pitches[load.buffer])]

            s.add(*rewrite(tuple(stages), on_loads(within_block)))

    def describe(self, stage: LoopFunction) -> str:
        assert stage.group
        tilings = (f"A {c}, {tiling}." for c, tiling in zip(_contractions(stage.group), self.tilings))
        members = [next(tilings) if isinstance(x, Compute) else "Stages along each row." for x in stage.group.body]
        return " ".join(["A chain that stores only its last result.", *members])


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[RowByRow | RowBlocks]:
    if not stage.group:
        return
    if pattern_of(stage) != OpPattern.OUT_FUSABLE:
        best = _together(stage.group, target)
        yield from enumerate(map(RowByRow, dict.fromkeys([best, -(-best // 2), 1])))
        return
    contractions = _contractions(stage.group)
    chosen = [cheapest(tiles(c, target)) for c in contractions]
    unit = lcm(*(tile.rows for tile in chosen))  # A block's rows must suit every tile.
    row_bytes = sum(typical(length) * whole.dtype.bytes for whole, length in _row_lengths(stage.group).items())
    wanted = min(max(target.attrs.l2_bytes * 5 // 8 // max(row_bytes, 1), unit), max(_MOST_ROWS, unit))
    units = -(-contractions[-1].planned_m // unit)
    best = unit * -(-units // -(-units // (wanted // unit)))

    def tiling(c: Contraction, tile: Tile, rows: int) -> Tiling:
        is_staged = is_widened(c, tile) and rows > 2 * tile.rows
        is_packed = not reads_state_in_place(c, tile)
        return Tiling(tile, Blocks(rows, splits=1, panels_outermost=False, is_packed=is_packed, is_staged=is_staged))

    for rows in dict.fromkeys([best, unit, 2 * best]):
        yield abs(rows - best), RowBlocks(tuple(tiling(c, tile, rows) for c, tile in zip(contractions, chosen)))


def _contractions(group: Group) -> list[Contraction]:
    return [found for member in group.body if isinstance(member, Compute) and (found := analyse(member))]


def _row_lengths(group: Group) -> dict[Buffer, Size]:
    """The length of one row of each result that passes from one member of the group to the next."""
    last_stages = ([x for x in statements((member,)) if isinstance(x, Compute)][-1] for member in group.body[:-1])
    return {stage.output: stage.output.size // group.rows for stage in last_stages}


def _spent_by(member: Stmt, results: Container[Buffer]) -> list[Buffer]:
    """The results whose rows a subgroup has finished with when its last stage begins, so that it may overwrite them."""
    stages = [x for x in member.body if isinstance(x, Compute)] if isinstance(member, Group) else []
    read = [[load.buffer for load in find(stage.value, Load) if load.buffer in results] for stage in stages]
    return [x for earlier in read[:-1] for x in earlier if x not in read[-1]]


def _pitch(length: Size, dtype: DType, target: Target) -> Size:
    """The distance between rows in a task's own memory. A vector that straddles two cache lines costs double."""
    line = target.cache_line_bytes // dtype.bytes
    return ceil_divide(length, line) * line if sizes.largest(length) > line else length


def _together(group: Group, target: Target) -> int:
    """How many rows it takes to keep a core busy. A long row does that by itself."""
    length = max(typical(sizes.product(x.shape)) for x in one_row(group, Axis("row", group.rows)))
    wanted = _BUSY_VECTORS * lanes_for(target, length) // max(length, 1)
    return max(min(wanted, _MOST_TOGETHER, sizes.largest(group.rows)), 1)


def _write_rows(
    s: CpuBuilder,
    group: Group,
    first: Size,
    count: Size,
    together: int,
    placed: Callable[[Compute, Size], Compute] = lambda stage, row: stage,
) -> None:
    """Writes `count` rows of a group without contractions. `placed` may move a stage's operands, given its row.

    One row's stages form a single chain of dependent instructions, which a core cannot overlap. Several rows can."""
    row = Axis("row", group.rows)
    stages = [placed(stage, row.index) for stage in one_row(group, row)]
    own = {
        y: s.allocate(y.name, y.dtype, [together, _pitch(y.size, y.dtype, s.target)])
        for y in (stage.output for stage in stages[:-1])
    }
    with s.loop("lines", ceil_divide(count, together)) as lines:
        for stage in stages:
            with s.loop("line", part(count, lines * together, together)) as line:
                moved = stage.rewritten(on_loads(lambda x: own[x.buffer][line, x.offset] if x.buffer in own else x))
                sweep(s, moved.over(stage.axes, {row: first + lines * together + line}))
