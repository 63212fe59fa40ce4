"""Writes the loops of a CPU's matrix products and convolutions, in the terms of `lower.contraction`.

                   b, in panels              for each task: a batch, a panel, a block of rows
                  +----+----+----+               for each split of K:
                k |    |////|    |                   stage this part of the panel, if the config says so
         k        +----+----+----+                   for each tile of the block:
     +-------+    +----+----+----+                       accumulators += a * b         <- tensorized
rows |///////|    |    |tile|    |                       after the last split, y = epilogue(accumulators)
     |       |    |    |    |    |
     +-------+    +----+----+----+           `a` is read where it lies.
         a               y

A long sum of floats goes in runs, as `summation` describes. Where an instruction sums a group of neighbouring terms, a
panel holds each column's group together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace as changed
from functools import partial
from math import gcd
from typing import NamedTuple

from compiler.ir import sizes
from compiler.ir.expr import FALSE, TRUE, Buffer, Expr, Load, below, const, non_negative, same
from compiler.ir.loops import Compute, Outlined
from compiler.ir.offsets import flatten, point
from compiler.ir.sizes import Axis, Shape, Size, ceil_divide, extents, product
from compiler.ir.traverse import on_loads, replace, substitute
from compiler.ir.vector import broadcast, load_lanes
from compiler.lower.algorithms.spills import without_spills
from compiler.lower.blocking import BlockedLayout, Split
from compiler.lower.contraction import Contraction, stored
from compiler.schedule.common.builder import is_constant, is_packable
from compiler.schedule.common.summation import LONGEST_CHAIN, PRODUCT_RUN, Runs, add_run, most_steps, part
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.contraction.config import FEWEST_ROWS_TO_PACK, Blocks, Tile, is_widened
from compiler.schedule.cpu.contraction.masks import is_visible
from compiler.schedule.cpu.contraction.prefetch import prefetch_after, prefetch_epilogue, prefetch_state
from compiler.schedule.cpu.contraction.row_starts import RowStarts
from compiler.schedule.cpu.contraction.spills import add_spills
from compiler.schedule.cpu.contraction.tile_loops import Batch, for_rows_left, write_epilogue
from compiler.schedule.cpu.sweep import sweep
from compiler.schedule.intrinsics import Mismatch, get, tensorize

Panel = Callable[[Shape, Size, Size], Expr]
"""Gives the element of `b` at a step of the reduction, a column of the panel and a member of the group."""


class _Position(NamedTuple):
    """Where a register tile is. `turn` counts the tiles that have used this split of `b` before it.

    At least so many `rows` are left. A tile that is taller may reach beyond the last one."""

    batch: Batch
    row: Size
    panel: Size
    split: Size
    b: Panel
    turn: Size
    starts: RowStarts | None
    rows: int = 0


class ContractionWriter:
    def __init__(self, s: CpuBuilder, c: Contraction, tile: Tile, blocks: Blocks) -> None:
        c, self.spills = without_spills(c)
        c = c.in_steps_of(tile.terms) if tile.terms > tile.group else c
        self.s, self.c, self.tile, self.blocks = s, c, tile, blocks
        *outer, innermost = c.reduction.axes
        self.panels = Split.of(c.columns, tile.columns, "panel", "lane")
        self.groups = Split.of((innermost,), tile.group, "step", "member")
        self.steps = (*outer, self.groups.outer)
        self.split_shape = (self.steps[0].extent // blocks.splits, *extents(self.steps[1:]))
        # A tile of float32 keeps the terms of a group in separate sums, so that a step adds only one to each.
        most = PRODUCT_RUN if isinstance(c.b, Load) else PRODUCT_RUN // tile.group
        is_long = c.reduction.dtype.is_float and most_steps(extents(self.steps)) > most
        self.runs = Runs.of(self.split_shape, most) if is_long else None

        self.b = stored(c.b) if tile.group > 1 else c.b
        order = (*c.batch, self.panels.outer, *self.steps, self.panels.inner, self.groups.inner)
        self.layout = BlockedLayout(order, (self.panels, self.groups))
        self.source = self._packed() if blocks.is_packed else substitute(self.b, self.layout.sources)
        """The element of `b` at the layout's axes."""

    def in_tasks(self) -> None:
        c, order = self.c, -1 if self.blocks.panels_outermost else 1
        count, band = ceil_divide(c.m, self.blocks.rows), self._band
        bands, in_band = (ceil_divide(count, band), sizes.least(count, band)) if band else (1, count)
        outer = c.batch[:-1] if self.blocks.batches_inside else c.batch
        with self.s.tasks("at", [*extents(outer), bands, *[in_band, self.panels.outer.extent][::order]]) as indices:
            block, panel = indices[-2:][::order]
            block += indices[-3] * band
            with self.s.only_if(below(block, count) if band else TRUE):  # The last band may have fewer blocks.
                starts = self._row_starts(block)
                with self.s.over(c.batch[len(outer) :], "batch") as inner:
                    self._block(dict(zip(outer, indices)) | inner, block, panel, starts)

    @property
    def _band(self) -> int:
        return (self.blocks.panels_outermost and self.blocks.band) or 0

    def whole_rows(self, batch: Batch, block: Size) -> None:
        """Writes one block of rows for every panel, within a task that the caller has begun."""
        starts = self._row_starts(block)
        with self.s.loop("panel", self.panels.outer.extent) as panel:
            self._block(batch, block, panel, starts)

    def _row_starts(self, block: Size) -> RowStarts | None:
        first_row = block * self.blocks.rows
        return RowStarts.write(self.s, self.c, first_row, part(self.c.m, first_row, self.blocks.rows))

    def _block(self, batch: Batch, block: Size, panel: Size, starts: RowStarts | None) -> None:
        """A panel is staged only in the runs that have enough rows to pay for that."""
        varies = self.blocks.is_staged and not isinstance(self.c.m, int)
        has_few = below(self.c.m, FEWEST_ROWS_TO_PACK) if varies else FALSE
        self.s.choose(
            (has_few, partial(self._without_staging, batch, block, panel, starts)),
            (TRUE, partial(self._in_tiles, batch, block, panel, starts)),
        )

    def _without_staging(self, batch: Batch, block: Size, panel: Size, starts: RowStarts | None) -> None:
        """Takes one row at a time. Weights are widened in registers, and any other `b` is read as it lies."""
        c, first_row, start = self.c, block * self.blocks.rows, panel * self.tile.columns
        if self.blocks.is_packed:
            direct = copy(self)
            direct.tile, direct.blocks = self.tile._replace(rows=1), changed(self.blocks, is_staged=False)
            direct._in_tiles(batch, block, panel, starts)
        else:
            i, j = Axis("i", part(c.m, first_row, self.blocks.rows)), Axis("j", part(c.n, start, self.tile.columns))
            sweep(self.s, c.compute.over((i, j), {**batch, **point(c.rows, first_row + i), c.column: start + j}))

    def _in_tiles(self, batch: Batch, block: Size, panel: Size, starts: RowStarts | None) -> None:
        s, c, tile, blocks = self.s, self.c, self.tile, self.blocks
        is_split, first_row = blocks.splits > 1, block * blocks.rows
        sums = s.allocate("sums", c.reduction.dtype, [blocks.rows if is_split else tile.rows, tile.columns])
        has_many_runs = self.runs and blocks.splits * most_steps(self.runs.counts) > LONGEST_CHAIN
        carries = s.allocate("carries", sums.dtype, sums.shape) if has_many_runs else None
        with s.loop("split", blocks.splits) as split:
            b = self._staged(batch, panel, split) if blocks.is_staged else partial(self._element, batch, panel)
            with s.loop("tile", ceil_divide(part(c.m, first_row, blocks.rows), tile.rows)) as number:
                row = s.let("row", first_row + number * tile.rows, c.m)
                held = number * tile.rows if is_split else 0
                in_band = block % self._band if self._band else block
                turn = in_band * (blocks.rows // tile.rows) * self._shares_panel + number
                position = _Position(batch, row, panel, split, b, turn, starts)
                step = partial(self._in_panel, position, sums, carries, held)
                is_last = same(split, blocks.splits - 1)
                s.choose((is_last, partial(prefetch_epilogue, s, c, tile, batch, row, panel)))
                is_needed = is_visible(s, c, batch, row, part(c.m, row, tile.rows), panel * tile.columns)
                skip = partial(self._clear, sums, held * tile.columns, tile.rows * tile.columns)
                s.choose((is_needed, partial(for_rows_left, s, c, tile, row, step)), (TRUE, skip))
                s.choose((is_last, partial(write_epilogue, s, c, tile, batch, row, panel, sums[held, 0])))

    # Panels

    def _packed(self) -> Expr:
        """A narrow weight is packed load by load, so that it stays narrow. Any other `b` is packed as one value."""
        if not is_widened(self.c, self.tile):
            return self.s.pack(self.b, self.layout)
        packed = on_loads(lambda x: self.s.pack(x, self.layout) if is_packable(x, self.layout) else x).expr(self.b)
        # What could not be packed has no padding, so the lanes beyond the last column read that column again.
        column = (
            self.panels.position if self.panels.is_inside is TRUE else sizes.least(self.panels.position, self.c.n - 1)
        )
        return substitute(packed, {**self.layout.sources, self.c.column: column})

    def _element(self, batch: Batch, panel: Size, steps: Sequence[Size], column: Size, member: Size) -> Expr:
        at: Batch = {self.panels.outer: panel, self.panels.inner: column, self.groups.inner: member}
        return substitute(self.source, {**batch, **dict(zip(self.steps, steps)), **at})

    def _staged(self, batch: Batch, panel: Size, split: Size) -> Panel:
        """Copies one split of the panel into the task's scratch memory."""
        s, columns, group = self.s, self.tile.columns, self.tile.group
        width = columns if self.blocks.is_packed else part(self.c.n, panel * columns, columns)
        staged = s.allocate("panel", self.b.dtype, [*self.split_shape, columns * group])
        s.choose((below(width, columns), partial(self._clear, staged, 0, staged.size)))
        steps = tuple(Axis(f"step{n}", extent) for n, extent in enumerate(self.split_shape))
        at, first = Axis("j", width * group), split * self.split_shape[0]
        value = self._element(batch, panel, (first + steps[0], *steps[1:]), at.index // group, at.index % group)
        sweep(s, Compute(staged[(*steps, at)], (*steps, at), value))
        return lambda k, j, member: staged[(k[0] - first, *k[1:], j * group + member)]

    @property
    def _shares_panel(self) -> bool:
        """Whether neighbouring tasks go on with the same split of `b`."""
        return self.blocks.panels_outermost and self.blocks.splits == 1

    # Tiles

    def _in_panel(self, at: _Position, sums: Buffer, carries: Buffer | None, held: Size, rows: int) -> None:
        """Calls `_accumulate` with the tile that this panel takes."""
        last = copy(self)
        last.tile = self.tile.for_last_panel or self.tile
        is_last = FALSE if last.tile is self.tile else non_negative(at.panel + 1 - self.panels.outer.extent)
        narrow, wide = (partial(writer._accumulate, at, sums, carries, held, rows) for writer in (last, self))
        self.s.choose((is_last, narrow), (TRUE, wide))

    def _accumulate(self, at: _Position, sums: Buffer, carries: Buffer | None, held: Size, rows: int) -> None:
        """Adds one split of the reduction to the tile's accumulators, which begin at the row `held` of `sums`."""
        s, runs, columns = self.s, self.runs, self.tile.columns
        at, rows = at._replace(rows=rows), self.tile.height(rows)
        clear = partial(self._clear, sums, held * sums.shape[1], rows * sums.shape[1])
        if runs:  # A sum of no terms has no first run to set it.
            s.choose((below(product(runs.counts), 1), clear))
        with s.loops("run", runs.counts if runs else ()) as run:
            is_first = same(at.split + sum(run), 0)
            with s.capture() as body:
                if runs:
                    own = s.allocate("partials", sums.dtype, [rows, columns])
                    for place, lanes in self._vectors(own, 0, rows):
                        s.store(place, broadcast(const(0, own.dtype), lanes))
                    self._multiply(at, runs.steps(s, run), own, 0, rows)
                    store = partial(self._store_run, own, sums, carries, held, rows)
                    s.choose((is_first, partial(store, is_first=True)), (TRUE, partial(store, is_first=False)))
                else:
                    s.choose((is_first, clear))
                    self._multiply(at, s.loops("k", self.split_shape), sums, held, rows)
                    s.choose((FALSE if self.spills is None else is_first, partial(self._spill, at, sums, held, rows)))
            is_tensorized = self.tile.intrinsics[at.rows] in s.intrinsics
            s.add(*([Outlined(f"tile_{rows}x{columns}", tuple(body))] if is_tensorized else body))

    def _spill(self, at: _Position, sums: Buffer, held: Size, rows: int) -> None:
        def at_row(term: Expr, i: Size) -> Expr:
            term = at.starts.applied(term, at.row + i) if at.starts else term
            return substitute(term, {**at.batch, **point(self.c.rows, at.row + i)})

        assert self.spills is not None
        add_spills(self.s, self.c, self.spills, at_row, at.panel * self.tile.columns, sums[held, 0], rows)

    def _vectors(self, buffer: Buffer, first_row: Size, rows: int) -> list[tuple[Load, int]]:
        """Each vector of a tile, with its lanes. They are written out, so that a run's sums stay in registers."""
        lanes = gcd(self.s.lanes(self.tile.columns), self.tile.columns)
        return [(buffer[first_row + i, j], lanes) for i in range(rows) for j in range(0, self.tile.columns, lanes)]

    def _store_run(
        self, own: Buffer, sums: Buffer, carries: Buffer | None, held: Size, rows: int, *, is_first: bool
    ) -> None:
        for (source, lanes), (total, _) in zip(self._vectors(own, 0, rows), self._vectors(sums, held, rows)):
            carry = carries[total.indices] if carries else None
            if not is_first:
                add_run(self.s, total, carry, load_lanes(source, lanes))
                continue
            self.s.store(total, load_lanes(source, lanes))
            if carry is not None:
                self.s.store(carry, broadcast(const(0, own.dtype), lanes))

    def _multiply(
        self, at: _Position, loops: AbstractContextManager[Shape], sums: Buffer, held: Size, rows: int
    ) -> None:
        """Writes `sums += a * b` over the steps that `loops` goes through, as an intrinsic if one matches."""
        s, c, tile, shape = self.s, self.c, self.tile, self.split_shape
        first = at.split * shape[0]
        with s.capture() as nest, loops as steps:
            k = (first + steps[0], *steps[1:])
            self._prefetch_weights(at.b((first, *[0] * len(steps[1:])), 0, 0), at.turn, flatten(steps, shape))
            prefetch_state(s, tile, at.b(k, 0, 0))
            with s.loop("i", rows) as i, s.loop("j", tile.columns) as j, s.loop("member", tile.group) as member:
                term: Batch = dict(zip(c.reduction.axes, [*k[:-1], k[-1] * tile.group + member]))
                row = sizes.least(at.row + i, c.m - 1) if rows > at.rows else at.row + i
                a = at.starts.applied(c.a, row) if at.starts else c.a
                a = substitute(a, {**at.batch, **point(c.rows, row), **term})
                s.store(sums[held + i, j], sums[held + i, j] + a * replace(c.b, self.b, at.b(k, j, member)))
        try:
            if not (name := tile.intrinsics[at.rows]):
                raise Mismatch("no intrinsic has that shape")
            s.add(*tensorize(tuple(nest), get(name)))
            s.intrinsics[name] = None
        except Mismatch as reason:
            s.add(*nest)
            s.notes[f"Tiles of {rows}x{tile.columns} are not tensorized: {reason}."] = None

    def _clear(self, buffer: Buffer, start: Size, length: Size) -> None:
        j = Axis("j", length)
        sweep(self.s, Compute(buffer[(*[0] * (buffer.rank - 1), start + j)], (j,), const(0, buffer.dtype)))

    def _prefetch_weights(self, start: Expr, turn: Size, step: Size) -> None:
        """The tiles that use one split of large weights take turns to fetch the next one, a little in each step."""
        target, start = self.s.target, stored(start)
        is_read_directly = is_constant(self.b) and self.blocks.is_packed and not self.blocks.is_staged
        if is_read_directly and isinstance(start, Load) and start.buffer.type.max_bytes > target.attrs.l2_bytes // 8:
            across, depth = self.panels.inner.extent * self.tile.group, product(self.split_shape)
            rows = self.c.m if sizes.is_open(self.c.m) else self.c.planned_m
            if self._band or not self._shares_panel:
                rows = sizes.least(rows, self.blocks.rows * (self._band if self._shares_panel else 1))
            turns = sizes.greatest(rows // self.tile.rows, 1)
            each = sizes.least(ceil_divide(across, turns), target.cache_line_bytes // start.dtype.bytes)
            ahead = depth * across + (turn * depth + step) * each
            self.s.add(prefetch_after(start, ahead))
