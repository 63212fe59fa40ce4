"""Offers the tilings of a contraction: those of the tensor cores, and those in which each thread has its own tile."""

from dataclasses import dataclass

from compiler.ir.dtypes import DType
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import largest, typical
from compiler.lower.contraction import Contraction, contraction_of
from compiler.lower.fusion.factors import narrowed
from compiler.schedule.common.config import Config, Declined, Offers
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.contraction.tiling import (
    Problem,
    Tile,
    Tiling,
    fitting,
    plain_tiles,
    thread_tiles,
    warp_tiles,
)
from compiler.schedule.gpu.contraction.writer import ContractionWriter
from compiler.spec import Precision
from compiler.target import GpuTarget

# A block mostly idles on a product that is both thinner and shallower than this.
_FEWEST_ROWS_OR_COLUMNS = 8
_LEAST_DEPTH = 32


@dataclass(frozen=True)
class BlockTiling(Config[GpuBuilder]):
    tiling: Tiling

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        contraction = tiled_contraction(stage)
        assert contraction
        ContractionWriter(s, contraction, self.tiling).write()

    def describe(self, stage: LoopFunction) -> str:
        tiling, tile = self.tiling, self.tiling.tile
        splits = f", and splits the depth {tiling.splits} ways" if tiling.splits > 1 else ""
        rounding = f" The operands are rounded to {tile.rounds_to}." if tile.rounds_to else ""
        return (
            f"A {tiled_contraction(stage)}, in blocks of {tiling.rows}x{tiling.columns} that stage a depth of "
            f"{tiling.depth} at a time. Each has {tiling.threads} threads, with a tile of {tile.rows}x{tile.columns} "
            f"for each {'warp' if tile.is_warp else 'thread'}{splits}.{rounding}"
        )


def tensor_core_offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[BlockTiling]:
    if c := tiled_contraction(stage):
        is_float16 = narrowed(c.a).dtype == narrowed(c.b).dtype == DType.FLOAT16
        operand = DType.FLOAT16 if is_float16 else c.reduction.dtype
        yield from _offers(c, warp_tiles(target, precision, operand, c.reduction.dtype), target)


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[BlockTiling]:
    """Where no registered tile fits the target, plain loops take a tile's place."""
    if c := tiled_contraction(stage):
        found = list(_offers(c, thread_tiles(target, c.reduction.dtype), target))
        yield from found or _offers(c, plain_tiles(c.reduction.dtype), target)


def tiled_contraction(stage: LoopFunction) -> Contraction | None:
    """The stage's contraction, if it has one. Raises `Declined` if that would gain nothing from tiles."""
    if not (found := contraction_of(stage)):
        return None
    if not found.columns:
        raise Declined("no factor is shared between neighbouring results, so a register tile would save no loads")
    c = found.with_all_columns()
    if largest(c.k) == 0:
        raise Declined("its sums have no terms")
    if min(typical(c.m), typical(c.n)) < _FEWEST_ROWS_OR_COLUMNS and typical(c.k) < _LEAST_DEPTH:
        raise Declined("the product is too thin and shallow to pay for staging its factors")
    return c


def _offers(c: Contraction, tiles: list[Tile], target: GpuTarget) -> Offers[BlockTiling]:
    problem = Problem(*(max(typical(size), 1) for size in (c.batches, c.m, c.n, c.k)))
    return ((each.cycles(problem, target), BlockTiling(each)) for tile in tiles for each in fitting(target, tile))
