"""A device's one schedule for matrix products and convolutions, in the terms of `schedule.product`.

                     b                for each block: a batch, some rows, some columns
                   +---+---+---+          for each step of the depth, and one more:
                   |   |///|   |              fetch this step's parts of a and b into registers
            a      |   |   |   |              sums += a * b, of the step before           <- tensorized
        +--+---+   +---+---+---+              move the registers to shared memory
        |//|   |   |   |sum|   |          for each pass over the rows:
        +--+---+   +---+---+---+              put the sums in shared memory
                         y                    y = epilogue(their total over the slices)

So a step's loads are under way during the arithmetic of the one before. Where results are few, the threads also share
out the depth, in **slices**, which are added up in a fixed order. Going through shared memory at the end makes the
stores coalesce however the sums were held, and leaves one copy of the epilogue.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Expr, Load, below, cast, same
from compiler.ir.loops import Block, Compute, Threads, rewrite
from compiler.ir.offsets import unflatten
from compiler.ir.sizes import Size, ceil_divide, product, typical
from compiler.ir.traverse import Substitution, on_loads, replace
from compiler.lower.gpu.contraction.inlining import narrowed
from compiler.lower.gpu.contraction.staging import Staged
from compiler.lower.gpu.contraction.tiling import Problem, Tiling, choose_tiling, plain_tiles, tiles_for
from compiler.lower.gpu.scheduler import GpuScheduler
from compiler.lower.intrinsics import Mismatch, get, tensorize
from compiler.lower.schedule.product import Declined, Product, Values, extents, point, recognise
from compiler.lower.schedule.summation import LONGEST_CHAIN, PRODUCT_RUN, Runs, add_run, most_steps

__all__ = ["Declined", "contraction"]

_THIN, _SHALLOW = 8, 32  # With fewer rows or columns than the one, and less depth than the other, a block mostly idles.
_NARROW_RUN = 16 * PRODUCT_RUN  # The operands of tensor cores are rounded more than a run of this length is.
_UNROLLED = 4  # Compilers unroll a loop as short as this even around the largest tile, and so can load ahead.


def contraction(s: GpuScheduler, compute: Compute) -> str:
    """Raises `Declined` before it has added anything."""
    p = recognise(compute).widened()
    problem = Problem(*(max(typical(size), 1) for size in (product(extents(p.batch)), p.height, p.width, p.depth)))
    if sizes.largest(p.depth) == 0:
        raise Declined("its sums have no terms")
    if min(problem.height, problem.width) < _THIN and problem.depth < _SHALLOW:
        raise Declined("the product is too thin and shallow to pay for staging its factors")
    total = p.total.dtype
    operand = DType.FLOAT16 if narrowed(p.a).dtype == narrowed(p.b).dtype == DType.FLOAT16 else total
    tiling = choose_tiling(s.target, tiles_for(s.target, s.precision, operand, total), problem)
    tiling = tiling or choose_tiling(s.target, plain_tiles(total), problem)
    assert tiling, "the smallest tile fits every target"
    return _Kernel(s, p, tiling).emit()


class _Kernel:
    def __init__(self, s: GpuScheduler, p: Product, tiling: Tiling) -> None:
        self.s, self.p, self.tiling, self.tile = s, p, tiling, tiling.tile
        self.refusal = ""

    def emit(self) -> str:
        s, p, tiling, tile = self.s, self.p, self.tiling, self.tile
        steps = ceil_divide(p.depth, tiling.depth)
        counts = ceil_divide(p.height, tiling.rows), ceil_divide(p.width, tiling.columns)
        with s.tasks("at", [*extents(p.batch), *counts]) as (*indices, row_block, column_block):
            batch: Values = dict(zip(p.batch, indices))
            a = Staged(s, "a", p, p.a, p.rows, tiling.rows, tiling)
            b = Staged(s, "b", p, p.b, p.columns, tiling.columns, tiling)
            results = s.allocate("results", tile.total, tiling.results_shape)
            with s.threads(tiling.threads) as thread:
                seat = _Seat(s, tiling, thread)
                sums, next_a, next_b = s.allocate("sums", tile.total, tile.held), a.registers(), b.registers()
                self._clear(sums)
                with self._steps(sums, steps + 1) as step:
                    with s.when(below(step, steps)):
                        a.fetch(next_a, thread, batch, row_block, step)
                        b.fetch(next_b, thread, batch, column_block, step)
                    with s.when(below(0, step)):
                        s.add(*self._accumulation(sums, a, b, seat))
                    s.barrier()
                    with s.when(below(step, steps)):
                        a.deposit(next_a, thread)
                        b.deposit(next_b, thread)
                    s.barrier()
                with s.loop("pass", tiling.passes) as pass_:
                    self._hand_in(sums, results, seat, pass_)
                    s.barrier()
                    first_row = row_block * tiling.rows + pass_ * results.shape[1]
                    self._finish(results, thread, batch, first_row, column_block * tiling.columns)
                    if tiling.passes > 1:
                        s.barrier()
        return self._account(a.weights is not None or b.weights is not None)

    def _clear(self, registers: Buffer) -> None:
        with self.s.loops("i", self.tile.held) as at:
            self.s.store(registers[at], 0)

    @contextmanager
    def _steps(self, sums: Buffer, count: Size) -> Iterator[Size]:
        """The loop over the depth. A long one goes in runs, as in `summation`, and leaves its total in `sums`."""
        s, tile = self.s, self.tile
        terms = _NARROW_RUN if tile.is_warp else PRODUCT_RUN
        most = max(terms * self.tiling.slices // self.tiling.depth, 1)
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

    def _accumulation(self, sums: Buffer, a: Staged, b: Staged, seat: "_Seat") -> Block:
        """The nest is over the whole tile. A warp's implementation touches only the sums of the lane that runs it."""
        s, tiling, tile = self.s, self.tiling, self.tile
        whole = Buffer("tile", tile.total, (tile.rows, tile.columns))
        unrolled = min(tiling.steps, _UNROLLED)
        with s.capture() as nest, s.loops("k", [tiling.steps // unrolled, unrolled, tile.depth]) as (high, low, term):
            k = ((high * unrolled + low) * tiling.slices + seat.slice) * tile.depth + term
            with s.loop("i", tile.rows) as i, s.loop("j", tile.columns) as j:
                left, right = a.at(seat.down * tile.rows + i, k), b.at(seat.column(j), k)
                s.store(whole[i, j], whole[i, j] + cast(left, tile.total) * cast(right, tile.total))

        def held(load: Load) -> Expr:
            return sums[tile.lanes.slot(*load.indices)] if load.buffer is whole else load

        match self._tensorized(tuple(nest)):
            case (Threads(lane, body),):
                return rewrite(rewrite(body, on_loads(held)), Substitution({lane: seat.lane}))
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
            self.refusal = f" Tiles of {tile.rows}x{tile.columns} are not tensorized: {reason}."
            return nest
        s.intrinsics[tile.intrinsic], s.rounded_to = None, tile.rounds_to
        return block

    def _hand_in(self, sums: Buffer, results: Buffer, seat: "_Seat", pass_: Size) -> None:
        s, tile, down = self.s, self.tile, self.tiling.down // self.tiling.passes
        with s.capture() as stores, s.loops("i", tile.held) as at:
            i, j = tile.lanes.element(seat.lane, *at)
            s.store(results[seat.slice, seat.down % down * tile.rows + i, seat.column(j)], sums[at])
        s.choose((same(seat.down // down, pass_), partial(s.add, *stores)))

    def _finish(self, results: Buffer, thread: Size, batch: Values, first_row: Size, first_column: Size) -> None:
        """A thread keeps to one column."""
        s, p, tiling = self.s, self.p, self.tiling
        apart, top, j = tiling.threads // tiling.columns, thread // tiling.columns, thread % tiling.columns
        rows = results.shape[1]
        rows = rows if p.height % tiling.rows == 0 else sizes.least(p.height - first_row, rows)
        with s.capture() as body, s.loop("turn", ceil_divide(rows - top, apart)) as turn:
            i = turn * apart + top
            total = s.local("total", results[0, i, j])
            with s.loop("slice", tiling.slices - 1) as slice_:
                s.assign(total, total + results[slice_ + 1, i, j])
            epilogue = Compute(p.compute.target, (), replace(p.compute.value, p.total, total))
            placed = epilogue.over((), batch | p.row(first_row + i) | point(p.columns, first_column + j))
            s.store(placed.target, placed.value)
        is_inside = TRUE if p.width % tiling.columns == 0 else below(first_column + j, p.width)
        s.choose((is_inside, partial(s.add, *body)))

    def _account(self, is_packed: bool) -> str:
        tiling, tile = self.tiling, self.tile
        return (
            f"A {self.p}, in blocks of {tiling.rows}x{tiling.columns} that stage a depth of {tiling.depth} at a time. "
            f"Each has {tiling.threads} threads, with a tile of {tile.rows}x{tile.columns} for each "
            + ("warp" if tile.is_warp else "thread")
            + f", and splits the depth {tiling.slices} ways" * (tiling.slices > 1)
            + "."
            + " The weights are packed at compile time." * is_packed
            + f" The operands are rounded to {tile.rounds_to}." * bool(tile.rounds_to)
            + self.refusal
        )


class _Seat:
    """Where a thread sits in its block."""

    def __init__(self, s: GpuScheduler, tiling: Tiling, thread: Size) -> None:
        self.tiling = tiling
        shape = tiling.slices, tiling.down, tiling.across, tiling.tile.lanes.count
        named = zip(("slice", "down", "across", "lane"), unflatten(thread, shape), shape)
        self.slice, self.down, self.across, self.lane = (s.let(*each) for each in named)

    def column(self, j: Size) -> Size:
        """The block's column for one of the tile's. Threads take turns by fours, which is what one load brings."""
        tile = self.tiling.tile
        run = tile.columns if tile.is_warp else math.gcd(tile.columns, 4)
        return (j // run * self.tiling.across + self.across) * run + j % run
