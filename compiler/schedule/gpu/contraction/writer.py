"""Writes the loops of a device's matrix products and convolutions, in the terms of `lower.contraction`.

                     b                for each block: a batch, some rows, some columns
                   +---+---+---+          for each step of the depth, and one more:
                   |   |///|   |              fetch this step's parts of a and b into registers
            a      |   |   |   |              sums += a * b, of the step before           <- tensorized
        +--+---+   +---+---+---+              move the registers to shared memory
        |//|   |   |   |sum|   |          for each pass over the rows:
        +--+---+   +---+---+---+              put the sums in shared memory
                         y                    y = epilogue(their total over the splits)

So a step's loads are under way during the arithmetic of the one before. Where results are few, the threads also share
out the depth, in **splits**, which are added up in a fixed order. Going through shared memory at the end makes the
stores coalesce however the sums were held, and leaves one copy of the epilogue.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from compiler.ir import sizes
from compiler.ir.expr import TRUE, Buffer, Expr, Load, Scope, below, cast, same
from compiler.ir.loops import Block, Compute, Threads, rewrite
from compiler.ir.offsets import point, unflatten
from compiler.ir.sizes import Size, ceil_divide, extents
from compiler.ir.traverse import Substitution, on_loads, replace
from compiler.lower.contraction import Contraction
from compiler.schedule.common.summation import LONGEST_CHAIN, PRODUCT_RUN, Runs, add_run, most_steps
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.contraction.staging import Batch, Staged
from compiler.schedule.gpu.contraction.tiling import Tiling
from compiler.schedule.intrinsics import Mismatch, get, tensorize

_NARROW_RUN = 16 * PRODUCT_RUN  # The operands of tensor cores are rounded more than a run of this length is.
_UNROLLED = 4  # Compilers unroll a loop as short as this even around the largest tile, and so can load ahead.


class ContractionWriter:
    def __init__(self, s: GpuBuilder, c: Contraction, tiling: Tiling) -> None:
        self.s, self.c, self.tiling, self.tile = s, c, tiling, tiling.tile

    def write(self) -> None:
        s, c, tiling, tile = self.s, self.c, self.tiling, self.tile
        steps = ceil_divide(c.k, tiling.depth)
        counts = ceil_divide(c.m, tiling.rows), ceil_divide(c.n, tiling.columns)
        with s.tasks("at", [*extents(c.batch), *counts]) as (*indices, row_block, column_block):
            batch: Batch = dict(zip(c.batch, indices))
            a = Staged(s, "a", c, c.a, c.rows, tiling.rows, tiling)
            b = Staged(s, "b", c, c.b, c.columns, tiling.columns, tiling)
            results = s.allocate("results", tile.total, tiling.results_shape, Scope.SHARED)
            with s.threads(tiling.threads) as thread:
                me = _Coordinates(s, tiling, thread)
                sums, next_a, next_b = s.allocate("sums", tile.total, tile.held), a.registers(), b.registers()
                self._clear(sums)
                with self._steps(sums, steps + 1) as step:
                    with s.when(below(step, steps)):
                        a.fetch(next_a, thread, batch, row_block, step)
                        b.fetch(next_b, thread, batch, column_block, step)
                    with s.when(below(0, step)):
                        s.add(*self._accumulation(sums, a, b, me))
                    s.barrier()
                    with s.when(below(step, steps)):
                        a.store_shared(next_a, thread)
                        b.store_shared(next_b, thread)
                    s.barrier()
                with s.loop("pass", tiling.passes) as pass_:
                    self._store_accumulators(sums, results, me, pass_)
                    s.barrier()
                    first_row = row_block * tiling.rows + pass_ * results.shape[1]
                    self._finish(results, thread, batch, first_row, column_block * tiling.columns)
                    if tiling.passes > 1:
                        s.barrier()

    def _clear(self, registers: Buffer) -> None:
        with self.s.loops("i", self.tile.held) as at:
            self.s.store(registers[at], 0)

    @contextmanager
    def _steps(self, sums: Buffer, count: Size) -> Iterator[Size]:
        """The loop over the depth. A long one goes in runs, as in `summation`, and leaves its total in `sums`."""
        s, tile = self.s, self.tile
        terms = _NARROW_RUN if tile.is_warp else PRODUCT_RUN
        most = max(terms * self.tiling.splits // self.tiling.depth, 1)
        if not tile.total.is_float or sizes.largest(count) <= most + 1:  # The first step only fetches.
            with s.loop("step", count) as step:
                yield step
            return
        runs = Runs.of((count,), most)
        totals = s.allocate("totals", tile.total, tile.held)
        carries = s.allocate("carries", tile.total, tile.held) if most_steps(runs.counts) > LONGEST_CHAIN else None
        for registers in filter(None, (totals, carries)):
            self._clear(registers)
        with s.loops("run", runs.counts) as run:
            with runs.steps(s, run) as (step,):
                yield step
            with s.loops("i", tile.held) as at:
                add_run(s, totals[at], carries[at] if carries else None, sums[at])
                s.store(sums[at], 0)
        with s.loops("i", tile.held) as at:
            s.store(sums[at], totals[at])

    def _accumulation(self, sums: Buffer, a: Staged, b: Staged, me: "_Coordinates") -> Block:
        """The multiply-adds of one step. The nest covers a whole tile, of which a warp's lane keeps only its share."""
        s, tiling, tile = self.s, self.tiling, self.tile
        whole = Buffer("tile", tile.total, (tile.rows, tile.columns), scope=Scope.LOCAL)
        unrolled = min(tiling.steps, _UNROLLED)
        with s.capture() as nest, s.loops("k", [tiling.steps // unrolled, unrolled, tile.depth]) as (high, low, term):
            k = ((high * unrolled + low) * tiling.splits + me.split) * tile.depth + term
            with s.loop("i", tile.rows) as i, s.loop("j", tile.columns) as j:
                left, right = a.at(me.down * tile.rows + i, k), b.at(me.column(j), k)
                s.store(whole[i, j], whole[i, j] + cast(left, tile.total) * cast(right, tile.total))

        def held(load: Load) -> Expr:
            return sums[tile.lanes.slot(*load.indices)] if load.buffer is whole else load

        match self._tensorized(tuple(nest)):
            case (Threads(lane, body),):
                return rewrite(rewrite(body, on_loads(held)), Substitution({lane: me.lane}))
            case block:
                return rewrite(block, on_loads(held))

    def _tensorized(self, nest: Block) -> Block:
        s, tile = self.s, self.tile
        try:
            if tile.intrinsic is None:
                raise Mismatch(f"no intrinsic for {tile.total} that fits is registered for this target")
            block = tensorize(nest, get(tile.intrinsic))
        except Mismatch as reason:
            assert not tile.is_warp, reason
            s.notes[f"Tiles of {tile.rows}x{tile.columns} are not tensorized: {reason}."] = None
            return nest
        s.intrinsics[tile.intrinsic], s.rounds_to = None, tile.rounds_to
        return block

    def _store_accumulators(self, sums: Buffer, results: Buffer, me: "_Coordinates", pass_: Size) -> None:
        s, tile, down = self.s, self.tile, self.tiling.down // self.tiling.passes
        with s.capture() as stores, s.loops("i", tile.held) as at:
            i, j = tile.lanes.element(me.lane, *at)
            s.store(results[me.split, me.down % down * tile.rows + i, me.column(j)], sums[at])
        s.choose((same(me.down // down, pass_), partial(s.add, *stores)))

    def _finish(self, results: Buffer, thread: Size, batch: Batch, first_row: Size, first_column: Size) -> None:
        """Adds up the splits, applies the epilogue and stores the results. Each thread keeps to one column."""
        s, c, tiling = self.s, self.c, self.tiling
        apart, top, j = tiling.threads // tiling.columns, thread // tiling.columns, thread % tiling.columns
        rows = results.shape[1]
        rows = rows if c.m % tiling.rows == 0 else sizes.least(c.m - first_row, rows)
        with s.capture() as body, s.loop("turn", ceil_divide(rows - top, apart)) as turn:
            i = turn * apart + top
            total = s.local("total", results[0, i, j])
            with s.loop("split", tiling.splits - 1) as split:
                s.assign(total, total + results[split + 1, i, j])
            epilogue = Compute(c.compute.target, (), replace(c.compute.value, c.reduction, total))
            placed = epilogue.over((), batch | point(c.rows, first_row + i) | point(c.columns, first_column + j))
            s.store(placed.target, placed.value)
        is_inside = TRUE if c.n % tiling.columns == 0 else below(first_column + j, c.n)
        s.choose((is_inside, partial(s.add, *body)))


class _Coordinates:
    """A thread's place in its block: its split of K, its tile in the grid, and its lane in that tile."""

    def __init__(self, s: GpuBuilder, tiling: Tiling, thread: Size) -> None:
        self.tiling = tiling
        shape = tiling.splits, tiling.down, tiling.across, tiling.tile.lanes.count
        named = zip(("split", "down", "across", "lane"), unflatten(thread, shape), shape)
        self.split, self.down, self.across, self.lane = (s.let(*each) for each in named)

    def column(self, j: Size) -> Size:
        """The block's column for one of the tile's. Threads take turns by fours, which is what one load brings."""
        tile = self.tiling.tile
        run = tile.columns if tile.is_warp else math.gcd(tile.columns, 4)
        return (j // run * self.tiling.across + self.across) * run + j % run
