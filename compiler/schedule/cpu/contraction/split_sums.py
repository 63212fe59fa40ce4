"""The schedule of a product that sums over a growing cache for a few rows, as attention does over its values.

Its result is too small to share out, so each task takes one run of the terms. A second kernel adds the runs up.
"""

from dataclasses import dataclass

from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, Var, ceil_divide, extents, is_open
from compiler.ir.traverse import replace, substitute
from compiler.lower.contraction import Contraction, contraction_of
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.common.summation import part
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.contraction.config import Blocks, Tile
from compiler.schedule.cpu.contraction.tiling import reads_state_in_place, tiles
from compiler.schedule.cpu.contraction.writer import ContractionWriter
from compiler.spec import Precision
from compiler.target import Target

_RUN = 128


@dataclass(frozen=True)
class SplitSum(Config[CpuBuilder]):
    tile: Tile

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        c = contraction_of(stage)
        assert c and isinstance(c.m, int)
        (summed,), results, run = c.reduction.axes, c.compute.axes, Axis("run", ceil_divide(c.k, _RUN))
        sums = s.workspace("sums", c.reduction.dtype, extents((run, *results)))
        total = Reduce("add", (run,), sums[(run, *results)])
        s.after.append(Compute(c.compute.target, results, replace(c.compute.value, c.reduction, total)))
        with s.tasks("at", [*extents(c.batch), run.extent]) as (*batch, number):
            term = Axis("term", part(c.k, number * _RUN, _RUN))
            at: dict[Var, Size] = {summed: number * _RUN + term.index}
            a, b = substitute(c.a, at), substitute(c.b, at)
            reduction = Reduce("add", (term,), a * b)
            compute = Compute(sums[(number, *results)], results, reduction)
            own = Contraction(compute, reduction, a, b, c.batch, c.rows, c.columns)
            blocks = Blocks(c.m, splits=1, panels_outermost=False, is_packed=False, is_staged=False)
            ContractionWriter(s, own, self.tile, blocks).whole_rows(dict(zip(c.batch, batch)), 0)

    def describe(self, stage: LoopFunction) -> str:
        tile = f"{self.tile.rows}x{self.tile.columns}"
        return f"A {contraction_of(stage)}, in tiles of {tile} and tasks of {_RUN} terms, with panels read in place."


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[SplitSum]:
    c = contraction_of(stage)
    if c and c.reads_state and c.columns and isinstance(c.m * c.n, int) and is_open(c.k) and len(c.reduction.axes) == 1:
        yield from ((cost, SplitSum(tile)) for cost, tile in tiles(c, target) if reads_state_in_place(c, tile))
