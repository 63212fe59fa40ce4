"""The schedules of a `Group` on a CPU. A task takes its rows through all the stages, one row or one block at a time."""

from dataclasses import dataclass
from math import lcm

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Expr, Load
from compiler.ir.loops import Allocate, Compute, Group, LoopFunction, rewrite, statements
from compiler.ir.offsets import point
from compiler.ir.sizes import Axis, Size, ceil_divide, typical
from compiler.ir.traverse import on_loads
from compiler.lower.contraction import Contraction, analyse
from compiler.lower.groups import one_row
from compiler.lower.op_patterns import OpPattern, pattern_of
from compiler.schedule.common.config import Config, Offers, cheapest
from compiler.schedule.common.summation import part
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.contraction import Blocks, ContractionWriter, Tile, is_widened
from compiler.schedule.cpu.sweep import sweep, tasks, work_per_result
from compiler.schedule.cpu.tiling import Tiling, reads_state_in_place, tiles
from compiler.spec import Precision
from compiler.target import Target

_MOST_ROWS = 48


@dataclass(frozen=True)
class RowByRow(Config[CpuBuilder]):
    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        assert stage.group
        row = Axis("row", stage.group.rows)
        work = sum(work_per_result(x) * typical(sizes.product(x.shape)) for x in one_row(stage.group, row))
        with tasks(s, [row], work) as (axes, values), s.over(axes, "row") as inner:
            _write_row(s, stage.group, sizes.substitute(values.get(row, row), inner))

    def describe(self, stage: LoopFunction) -> str:
        assert stage.group
        return f"{len(stage.group.body)} stages, one row at a time, each in vectors along the row."


@dataclass(frozen=True)
class RowBlocks(Config[CpuBuilder]):
    """A group of contractions. Each has one of the `tilings`, and those all have the same number of rows in a task."""

    tilings: tuple[Tiling, ...]

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        assert stage.group
        group, contractions, rows = stage.group, _contractions(stage.group), self.tilings[0].blocks.rows
        writers = {c.compute: ContractionWriter(s, c, x.tile, x.blocks) for c, x in zip(contractions, self.tilings)}
        last, lengths = contractions[-1], _row_lengths(group)
        with s.tasks("at", [last.batches, ceil_divide(last.m, rows)]) as (batch, block):
            first_row = batch * last.m + block * rows
            own = {whole: s.allocate("block", whole.dtype, [rows * length]) for whole, length in lengths.items()}
            with s.capture() as stages:
                for member in group.body:
                    if isinstance(member, Compute):
                        writers[member].whole_rows(point(writers[member].c.batch, batch), block)
                    elif isinstance(member, Group):
                        with s.loop("line", part(last.m, block * rows, rows)) as row:
                            _write_row(s, member, first_row + row)

            def within_block(load: Load) -> Expr:
                if load.buffer not in own:
                    return load
                return own[load.buffer][sizes.recombine(load.offset - first_row * lengths[load.buffer])]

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
        yield 0, RowByRow()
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


def _write_row(s: CpuBuilder, group: Group, number: Size) -> None:
    row = Axis("row", group.rows)
    stages = one_row(group, row)
    s.add(*(Allocate(stage.output) for stage in stages[:-1]))
    for stage in stages:
        sweep(s, stage.over(stage.axes, {row: number}))
