"""The CPU's one schedule for matrix products and convolutions, in the terms of `product`.

                   b, in panels              for each task: a batch, a panel, a block of rows
                  +----+----+----+               pack the panel, unless that was done at compile time
                k |    |////|    |               for each slice of the reduction:
         k        +----+----+----+                   for each tile of the block:
     +-------+    +----+----+----+                       sums += a * b         <- tensorized
rows |///////|    |    |tile|    |                       after the last slice, y = epilogue(sums)
     |       |    |    |    |    |
     +-------+    +----+----+----+           `a` is read where it lies.
         a               y

A long sum of floats goes in runs, as `summation` describes.
Where an instruction sums a group of neighbouring terms, a panel holds each column's group together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace as changed
from functools import partial
from math import gcd
from typing import NamedTuple

from compiler.ir import sizes
from compiler.ir.expr import TRUE, Buffer, Check, Expr, Load, below, const, guard, non_negative, same
from compiler.ir.loops import Apart, Compute, Prefetch
from compiler.ir.offsets import flatten
from compiler.ir.sizes import Axis, Shape, Size, ceil_divide, product, typical
from compiler.ir.traverse import children, find, replace, substitute
from compiler.ir.vector import broadcast, load_lanes
from compiler.lower.intrinsics import Mismatch, get, tensorize
from compiler.lower.schedule.product import Declined, Product, Values, extents, stored
from compiler.lower.schedule.scheduler import Scheduler
from compiler.lower.schedule.summation import LONGEST_CHAIN, PRODUCT_RUN, Runs, add_run, most_steps, part
from compiler.lower.schedule.sweep import sweep
from compiler.lower.schedule.tiling import choose_blocks, choose_tiles, family_of

_LINE_BYTES = 64
_MOST_UNEVEN_ROWS = 8  # Each such row takes a general register. Ranged rows take an intrinsic for each remainder.
_FEWEST_ROWS_TO_PACK = 4

Panel = Callable[[Shape, Size, Size], Expr]
"""The element of `b` at a step of the reduction, a column of the panel and a member of the group."""


class _Tile(NamedTuple):
    """Where a register tile is at. `turn` counts the tiles that have used this slice of `b` before it."""

    batch: Values
    row: Size
    slice: Size
    b: Panel
    turn: Size


class Contraction:
    """Raises `Declined` before it has added anything. One that `is_chained` packs `b` in a kernel before its own."""

    def __init__(self, s: Scheduler, p: Product, *, is_chained: bool = False) -> None:
        self.s, self.p = s, p
        height, width = p.height, p.column.extent
        is_constant = s.is_constant(p.b) and isinstance(width * p.depth, int) and not find(p.b, Check)
        is_contiguous = isinstance(p.b, Load) and sizes.stride(p.b.offset, p.column) == 1
        has_few_rows = sizes.largest(height) < _FEWEST_ROWS_TO_PACK
        if has_few_rows and not (is_constant or is_contiguous):
            raise Declined("there are too few rows to pay for packing the other factor in each run")
        if not (family := family_of(p, s.target)):
            raise Declined(f"no intrinsic for {p.total.dtype} is registered for this target")

        number = Axis("row", height)
        is_even = all(sizes.stride(x.offset, number) is not None for x in find(substitute(p.a, p.row(number)), Load))
        most_rows = sizes.largest(height) if is_even and isinstance(height, int) else _MOST_UNEVEN_ROWS
        self.tiles = tiles = choose_tiles(
            family, typical(height), typical(width), min(most_rows, sizes.largest(height))
        )
        self.panel_count = ceil_divide(width, tiles.columns)

        *outer, innermost = extents(p.total.axes)
        self.steps = tuple(Axis(f"step{n}", extent) for n, extent in enumerate([*outer, innermost // tiles.group]))
        self.member = Axis("member", tiles.group)
        self.b = stored(p.b) if tiles.group > 1 else p.b
        depth, outermost = typical(p.depth) * self.b.dtype.bytes // 4, self.steps[0].extent
        sliceable = outermost if isinstance(outermost, int) and not is_chained else 1
        self.blocks = choose_blocks(s.target, tiles, typical(height), typical(width), depth, sliceable, is_constant)
        self.slice_shape = (outermost // self.blocks.slices, *extents(self.steps[1:]))
        most = PRODUCT_RUN // tiles.group
        is_long = p.total.dtype.is_float and most_steps(extents(self.steps)) > most
        self.runs = Runs.of(self.slice_shape, most) if is_long else None

        self.refusals: dict[str, None] = {}
        self.packed: Buffer | None = None
        self.is_streamed = False
        if is_constant or is_chained:
            self.packed = self._pack(s.pack if is_constant else s.prepare)
            self.is_streamed = is_constant and self.packed.type.max_bytes > s.target.attrs.l2_bytes // 8
        self.is_in_place = not self.packed and is_contiguous and has_few_rows and width % tiles.columns == 0
        ahead = "packed at compile time" if is_constant else "packed by the kernel before"
        self.packing = ahead if self.packed else "read in place" if self.is_in_place else "packed by each task"

    @property
    def account(self) -> str:
        tasks = f"in tiles of {self.tiles.rows}x{self.tiles.columns} and tasks of {self.blocks.rows} rows"
        return " ".join([f"A {self.p}, {tasks}, with panels {self.packing}.", *self.refusals])

    def in_tasks(self) -> None:
        s, p, blocks = self.s, self.p, self.blocks
        order = -1 if blocks.panels_outermost else 1
        counts = [ceil_divide(p.height, blocks.rows), self.panel_count][::order]
        with s.tasks("at", [*extents(p.batch), *counts]) as indices:
            self._block(dict(zip(p.batch, indices)), *indices[-2:][::order])

    def whole_rows(self, batch: Values, block: Size, rows: int) -> None:
        """Within a task, which has blocks of this many rows."""
        self.blocks = changed(self.blocks, rows=rows, panels_outermost=False)
        with self.s.loop("panel", self.panel_count) as panel:
            self._block(batch, block, panel)

    def _block(self, batch: Values, block: Size, panel: Size) -> None:
        s, p, tiles, blocks = self.s, self.p, self.tiles, self.blocks
        b = self._panel(batch, panel)
        is_sliced, first_row = blocks.slices > 1, block * blocks.rows
        sums = s.allocate("sums", p.total.dtype, [blocks.rows if is_sliced else tiles.rows, tiles.columns])
        has_many_runs = self.runs and blocks.slices * most_steps(self.runs.counts) > LONGEST_CHAIN
        carries = s.allocate("carries", sums.dtype, sums.shape) if has_many_runs else None
        tile_count = ceil_divide(part(p.height, first_row, blocks.rows), tiles.rows)
        with s.loop("slice", blocks.slices) as slice_, s.loop("tile", tile_count) as tile:
            row = s.let("row", first_row + tile * tiles.rows, p.height)
            held = tile * tiles.rows if is_sliced else 0
            turn = block * (blocks.rows // tiles.rows) * self._shares_panel + tile
            step = partial(self._accumulate, _Tile(batch, row, slice_, b, turn), sums, carries, held)
            *taller, least = self._heights()
            cases = [(non_negative(p.height - row - rows), partial(step, rows)) for rows in taller]
            is_last = same(slice_, blocks.slices - 1)
            s.choose((is_last, partial(self._prefetch_epilogue, batch, row, panel)))
            s.choose(*cases, (TRUE, partial(step, least)))
            s.choose((is_last, partial(self._finish, batch, row, panel, sums, held)))

    # Panels

    def _term(self, steps: Sequence[Size], member: Size) -> Values:
        """A point of the reduction."""
        return dict(zip(self.p.total.axes, [*steps[:-1], steps[-1] * self.tiles.group + member]))

    def _element(self, batch: Values, steps: Shape, column: Size, member: Size) -> Expr:
        return substitute(self.b, {**batch, **self._term(steps, member), self.p.column: column})

    def _pack(self, into: Callable[[Sequence[Axis], Expr], Buffer]) -> Buffer:
        p, number, j = self.p, Axis("panel", self.panel_count), Axis("j", self.tiles.columns)
        at = number.index * j.extent + j
        value = self._element({}, tuple(step.index for step in self.steps), at, self.member.index)
        return into([*p.batch, number, *self.steps, j, self.member], guard(below(at, p.column.extent), value, 0))

    def _panel(self, batch: Values, panel: Size) -> Panel:
        s, columns, ahead = self.s, self.tiles.columns, self.packed
        if ahead:
            return lambda k, j, member: ahead[(*batch.values(), panel, *k, j, member)]
        if self.is_in_place:
            return lambda k, j, member: self._element(batch, k, panel * columns + j, member)
        width, group = part(self.p.column.extent, panel * columns, columns), self.tiles.group
        packed = s.allocate("panel", self.b.dtype, [*extents(self.steps), columns * group])
        s.choose((below(width, columns), partial(self._clear, packed, 0, packed.size)))
        at = Axis("j", width * group)
        value = self._element(batch, self.steps, panel * columns + at.index // group, at.index % group)
        sweep(s, Compute(packed[(*self.steps, at)], (*self.steps, at), value))
        return lambda k, j, member: packed[(*k, j * group + member)]

    @property
    def _shares_panel(self) -> bool:
        """Whether neighbouring tasks go on with the same slice of `b`."""
        return self.blocks.panels_outermost and self.blocks.slices == 1

    # Tiles

    def _heights(self) -> list[int]:
        """The numbers of rows that a tile can have, greatest first."""
        height, whole = self.p.height, self.tiles.rows
        if isinstance(rest := height % whole, int):
            return [whole, rest] if rest else [whole]
        return list(range(whole, 0, -1))

    def _accumulate(self, tile: _Tile, sums: Buffer, carries: Buffer | None, held: Size, rows: int) -> None:
        """Adds one slice of the reduction to the tile's sums, which begin at the row `held`."""
        s, runs, columns = self.s, self.runs, self.tiles.columns
        if runs:  # A sum of no terms has no first run to set it.
            s.choose((below(product(runs.counts), 1), partial(self._clear, sums, held * columns, rows * columns)))
        with s.loops("run", runs.counts if runs else ()) as run:
            is_first = same(tile.slice + sum(run), 0)
            with s.capture() as body:
                if runs:
                    own = s.allocate("partials", sums.dtype, [rows, columns])
                    for place, lanes in self._vectors(own, 0, rows):
                        s.store(place, broadcast(const(0, own.dtype), lanes))
                    self._multiply(tile, runs.steps(s, run), own, 0, rows)
                    store = partial(self._store_run, own, sums, carries, held, rows)
                    s.choose((is_first, partial(store, is_first=True)), (TRUE, partial(store, is_first=False)))
                else:
                    s.choose((is_first, partial(self._clear, sums, held * columns, rows * columns)))
                    self._multiply(tile, s.loops("k", self.slice_shape), sums, held, rows)
            is_tensorized = self.tiles.names.get(rows) in s.intrinsics
            s.add(*([Apart(f"tile_{rows}x{columns}", tuple(body))] if is_tensorized else body))

    def _vectors(self, buffer: Buffer, first_row: Size, rows: int) -> list[tuple[Load, int]]:
        """Each vector of a tile, with its lanes. They are written out, so that a run's sums stay in registers."""
        lanes = gcd(self.s.lanes(self.tiles.columns), self.tiles.columns)
        return [(buffer[first_row + i, j], lanes) for i in range(rows) for j in range(0, self.tiles.columns, lanes)]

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

    def _multiply(self, tile: _Tile, loops: AbstractContextManager[Shape], sums: Buffer, held: Size, rows: int) -> None:
        """`sums += a * b` over the steps that `loops` goes through, by an intrinsic if one matches."""
        s, p, columns, shape = self.s, self.p, self.tiles.columns, self.slice_shape
        first = tile.slice * shape[0]
        with s.capture() as nest, loops as steps:
            k = (first + steps[0], *steps[1:])
            if self.is_streamed:
                self._prefetch(tile.b((first, *[0] * len(steps[1:])), 0, 0), tile.turn, flatten(steps, shape), shape)
            with s.loop("i", rows) as i, s.loop("j", columns) as j, s.loop("member", self.tiles.group) as member:
                a = substitute(p.a, {**tile.batch, **p.row(tile.row + i), **self._term(k, member)})
                s.store(sums[held + i, j], sums[held + i, j] + a * replace(p.b, self.b, tile.b(k, j, member)))
        try:
            if rows not in self.tiles.names:
                raise Mismatch("no intrinsic has that shape")
            s.add(*tensorize(tuple(nest), get(self.tiles.names[rows])))
            s.intrinsics[self.tiles.names[rows]] = None
        except Mismatch as reason:
            s.add(*nest)
            self.refusals[f"Tiles of {rows}x{columns} are not tensorized: {reason}."] = None

    def _clear(self, buffer: Buffer, start: Size, length: Size) -> None:
        j = Axis("j", length)
        sweep(self.s, Compute(buffer[(*[0] * (buffer.rank - 1), start + j)], (j,), const(0, buffer.dtype)))

    def _prefetch(self, start: Expr, turn: Size, step: Size, shape: Shape) -> None:
        """The tiles that use one slice of the weights take turns to fetch the next, a little in each step."""
        assert isinstance(start, Load)
        across, depth = self.tiles.columns * self.tiles.group, product(shape)
        rows = typical(self.p.height) if self._shares_panel else min(typical(self.p.height), self.blocks.rows)
        each = min(-(-across // max(rows // self.tiles.rows, 1)), _LINE_BYTES // start.dtype.bytes)
        ahead = depth * across + (turn * depth + step) * each
        self.s.add(Prefetch(start.buffer[(*start.indices[:-1], start.indices[-1] + ahead)]))

    def _prefetch_epilogue(self, batch: Values, row: Size, panel: Size) -> None:
        """A tile's rows lie too far apart for the hardware to foresee them. They can arrive while it is summed."""
        s, p, columns = self.s, self.p, self.tiles.columns
        operands = find(replace(p.compute.value, p.total, const(0, p.total.dtype)), Load)
        for place in dict.fromkeys([p.compute.target, *operands]):
            is_far = typical(place.buffer.size) * place.dtype.bytes > s.target.attrs.l2_bytes // 2
            if is_far and not children(place) and sizes.stride(place.offset, p.column) == 1:
                with s.loop("i", self.tiles.rows) as i:
                    for j in range(0, columns, _LINE_BYTES // place.dtype.bytes):
                        ahead = substitute(place, {**batch, **p.row(row + i), p.column: panel * columns + j})
                        assert isinstance(ahead, Load)
                        s.add(Prefetch(ahead))

    def _finish(self, batch: Values, row: Size, panel: Size, sums: Buffer, held: Size) -> None:
        """A whole tile has loops of fixed length, which the C compiler unrolls."""
        p, start, tiles = self.p, panel * self.tiles.columns, self.tiles
        height, width = part(p.height, row, tiles.rows), part(p.column.extent, start, tiles.columns)

        def over(columns: Size) -> None:
            i, j = Axis("i", height), Axis("j", columns)
            epilogue = Compute(p.compute.target, (), replace(p.compute.value, p.total, sums[held + i, j]))
            sweep(self.s, epilogue.over((i, j), {**batch, **p.row(row + i), p.column: start + j}))

        rest = p.column.extent % tiles.columns
        is_whole = non_negative(width - tiles.columns)
        self.s.choose(
            (is_whole, partial(over, tiles.columns)), (TRUE, partial(over, rest if isinstance(rest, int) else width))
        )
