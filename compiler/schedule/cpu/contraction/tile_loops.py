"""The code around a register tile that every tiled schedule needs: the choice of its height, and its epilogue."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from compiler.ir.expr import TRUE, Load, non_negative
from compiler.ir.loops import Compute
from compiler.ir.offsets import point
from compiler.ir.sizes import Axis, Size, Var
from compiler.ir.traverse import replace
from compiler.lower.contraction import Contraction
from compiler.schedule.common.summation import part
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.contraction.config import Tile
from compiler.schedule.cpu.sweep import sweep

Batch = dict[Var, Size]
"""The index along each batch axis."""


def for_rows_left(s: CpuBuilder, c: Contraction, tile: Tile, row: Size, write: Callable[[int], None]) -> None:
    """Calls `write` for each number of rows that a tile can have, under a test that the tile at `row` has that many.
    Of the numbers that share an intrinsic, the least stands for them all."""
    rest, names = c.m % tile.rows, tile.intrinsics
    counts = [rows for rows in range(tile.rows, 0, -1) if not names[rows] or names[rows] != names[rows - 1]]
    *taller, least = filter(None, [tile.rows, rest]) if isinstance(rest, int) else counts
    s.choose(
        *((non_negative(c.m - row - rows), partial(write, rows)) for rows in taller), (TRUE, partial(write, least))
    )


def write_epilogue(s: CpuBuilder, c: Contraction, tile: Tile, batch: Batch, row: Size, panel: Size, sums: Load) -> None:
    """Finishes the tile whose first accumulator is `sums`. A whole tile has loops of a fixed length, which the C
    compiler unrolls."""
    start = panel * tile.columns
    height, width = part(c.m, row, tile.rows), part(c.n, start, tile.columns)

    def over(columns: Size) -> None:
        i, j = Axis("i", height), Axis("j", columns)
        total = sums.buffer[sums.indices[0] + i, j]
        epilogue = Compute(c.compute.target, (), replace(c.compute.value, c.reduction, total))
        sweep(s, epilogue.over((i, j), {**batch, **point(c.rows, row + i), c.column: start + j}))

    rest, is_whole = c.n % tile.columns, non_negative(width - tile.columns)
    s.choose((is_whole, partial(over, tile.columns)), (TRUE, partial(over, rest if isinstance(rest, int) else width)))
