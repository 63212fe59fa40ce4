"""Adds the spilled weights of `algorithms.spills` to a register tile, a vector of columns at a time."""

from collections.abc import Callable

from compiler.ir.expr import Expr, Load, below, trusted_index
from compiler.ir.sizes import Size, Var, largest
from compiler.ir.traverse import substitute
from compiler.lower.algorithms.spills import SafePairs, Spills
from compiler.lower.contraction import Contraction
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.intrinsics import available, tensorize

AtRow = Callable[[Expr, Size], Expr]
"""Gives a part of the contraction at one row of the tile."""


def add_spills(
    s: CpuBuilder, c: Contraction, spills: Spills, at_row: AtRow, start: Size, sums: Load, rows: int
) -> None:
    """`sums` is the tile's first accumulator, and `start` is its first column."""
    shape, held = (rows, spills.width), sums.indices[0]
    tiles = {name: each for name, each in available(s.target).items() if each.promise is SafePairs}
    name = next(name for name, each in tiles.items() if each.result.shape == shape)
    s.intrinsics[name] = None
    for first in range(0, min(largest(sums.buffer.shape[1]), largest(c.n)), spills.width):
        count = substitute(at_row(spills.count, 0), {c.column: start + first})
        with s.only_if(below(start + first, c.n)):
            with (
                s.capture() as nest,
                s.loop("spill", trusted_index(count, spills.entry.extent + 1)) as entry,
                s.loops("i", [*shape, spills.member.extent]) as (i, j, member),
            ):
                at: dict[Var, Size] = {c.column: start + first + j, spills.entry: entry, spills.member: member}
                total = sums.buffer[held + i, first + j]
                s.store(total, total + substitute(at_row(spills.term, i), at))
            s.add(*tensorize(tuple(nest), tiles[name]))
