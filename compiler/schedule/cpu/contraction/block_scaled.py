"""The schedule of a product of int8 and 4-bit factors, in which each block of terms has scales of its own.

    sum over blocks and their terms of  (qa * sa) * ((qb - zero) * sb)
        =  sum over blocks of  (sum(qa * qb) - zero * sum(qa)) * sa * sb

The inner sums are exact integers, and go to an intrinsic. Only a block's total is converted and scaled. A panel of
weights is one run of memory, which a product of few rows streams through once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Buffer, Cast, Check, Expr, Load, cast, const
from compiler.ir.fields import Field
from compiler.ir.loops import LoopFunction, Outlined, Prefetch
from compiler.ir.offsets import point
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, Var, ceil_divide, largest
from compiler.ir.traverse import find, replace, substitute
from compiler.ir.vector import load_lanes
from compiler.lower.blocking import BlockedLayout, Split
from compiler.lower.contraction import Contraction, contraction_of, stored
from compiler.schedule.common.builder import is_constant
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.common.summation import part
from compiler.schedule.common.vectorize import vectorize
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.contraction.config import Tile
from compiler.schedule.cpu.contraction.prefetch import PREFETCH_BYTES, prefetch_after
from compiler.schedule.cpu.contraction.tile_loops import for_rows_left, write_epilogue
from compiler.schedule.intrinsics import available, get, tensorize
from compiler.schedule.intrinsics.nibbles import GROUP, SLOTS, STEPS
from compiler.spec import Precision
from compiler.target import Target

_TASK_ROWS = 64


class _Factors(NamedTuple):
    """The parts of the formula above. The reduction's last two axes are a block's bytes and a byte's slots."""

    qa: Load
    sa: Expr
    qb: Field
    zero: Expr
    sb: Expr

    @classmethod
    def of(cls, c: Contraction) -> "_Factors | None":
        match c.a, c.b:
            case (
                Apply("mul", (Cast(Load() as qa), sa)),
                Apply("mul", (Cast(Apply("sub", (Cast(code, DType.INT32), zero))), sb)),
            ) if qa.dtype == DType.INT8 and (qb := Field.of(code)) and qb.bits == 4 and c.reduction.axes[1:]:
                *_, byte, slot = c.reduction.axes
                is_by_block = all(x.variables.isdisjoint([byte, slot]) for x in (sa, zero, sb))
                fits = qb.slot is slot and slot not in qb.byte.variables and byte.extent % (STEPS * GROUP) == 0
                return cls(qa, sa, qb, zero, sb) if is_by_block and fits else None
        return None


@dataclass(frozen=True)
class BlockScaled(Config[CpuBuilder]):
    """A task takes so many `rows` through one panel."""

    tile: Tile
    rows: int

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        c = contraction_of(stage)
        factors = c and _Factors.of(c)
        assert c and factors
        writer, tile = _Writer(s, c, factors, self.tile), self.tile
        with s.tasks("at", [ceil_divide(c.m, self.rows), writer.panels.outer.extent]) as (block, panel):
            sums = s.allocate("sums", c.reduction.dtype, [tile.rows, tile.columns])
            with s.loop("tile", ceil_divide(part(c.m, block * self.rows, self.rows), tile.rows)) as number:
                row = s.let("row", block * self.rows + number * tile.rows, c.m)
                for_rows_left(s, c, tile, row, partial(writer.write_tile, row, panel, sums))
                write_epilogue(s, c, tile, {}, row, panel, sums[0, 0])

    def describe(self, stage: LoopFunction) -> str:
        tiles = f"in tiles of {self.tile.rows}x{self.tile.columns} and tasks of {self.rows} rows"
        return f"A {contraction_of(stage)} of int8 and 4 bits, summed as integers within each block, {tiles}."


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[BlockScaled]:
    c = contraction_of(stage)
    if not (c and c.columns and not c.batch and _Factors.of(c) and is_constant(c.b) and not find(c.b, Check)):
        return
    families: dict[tuple[str, Size], dict[Size, str]] = {}
    for name, intrin in available(target).items():
        if intrin.unpacks:
            rows, columns = intrin.result.shape
            families.setdefault((intrin.key, columns), {})[rows] = name
    for (_, columns), names in families.items():
        rows = min(len(names), max(largest(c.m), 1))
        tile = Tile(rows, largest(columns), GROUP, tuple(map(names.get, range(rows + 1))))
        yield get(names[rows]).cycles / (rows * tile.columns), BlockScaled(tile, _TASK_ROWS // rows * rows)


class _Writer:
    """It asks for the operands in the layouts that the tiles read. Its `factors` use the axes of those layouts."""

    def __init__(self, s: CpuBuilder, c: Contraction, given: _Factors, tile: Tile) -> None:
        self.s, self.c, self.tile = s, c, tile
        *self.blocks, self.byte, self.slot = c.reduction.axes
        self.panels = panels = Split.of(c.columns, tile.columns, "panel", "lane")
        self.groups = groups = Split.of((self.byte,), GROUP, "step", "member")
        by_block = BlockedLayout((panels.outer, *self.blocks, panels.inner), (panels,))
        by_byte = BlockedLayout(
            (panels.outer, *self.blocks, groups.outer, panels.inner, groups.inner), (panels, groups)
        )

        def packed(value: Expr) -> Expr:
            return replace(value, stored(value), s.pack(stored(value), by_block)) if value.variables else value

        # A vector of bytes is unpacked a slot at a time, so the terms of `a` that meet one slot must lie together.
        qa = s.pack(given.qa, BlockedLayout((*c.rows, *self.blocks, self.slot, self.byte)))
        qb = given.qb._replace(byte=s.pack(given.qb.byte, by_byte))
        self.factors = _Factors(qa, given.sa, qb, packed(given.zero), packed(given.sb))
        total, by_row = (
            Reduce("add", (self.byte, self.slot), cast(given.qa, DType.INT32)),
            BlockedLayout((*c.rows, *self.blocks)),
        )
        is_uniform = not given.zero.variables
        self.correction = (
            s.pack(-given.zero * total, by_row) if is_uniform else self.factors.zero * s.pack(-total, by_row)
        )

    def write_tile(self, row: Size, panel: Size, sums: Buffer, rows: int) -> None:
        s, lane = self.s, Axis("own_lane", self.s.lanes(self.tile.columns))
        places = [(i, j) for i in range(rows) for j in range(0, self.tile.columns, largest(lane.extent))]
        with s.capture() as body:
            for i, j in places:
                s.store(sums[i, j], vectorize(const(0, sums.dtype), lane))
            with s.over(self.blocks, "block") as block:
                at = {**block, self.panels.outer: panel}

                def vector(value: Expr, i: int, j: int) -> Expr:
                    own = {**at, **point(self.c.rows, row + i), self.panels.inner: j + lane}
                    return vectorize(substitute(value, own), lane)

                s.add(*self._prefetches(at))
                dots = s.allocate("dots", DType.INT32, [rows, self.tile.columns])
                for i, j in places:
                    s.store(dots[i, j], vector(self.correction, i, j))
                self._multiply(at, row, dots, rows)
                for i, j in places:
                    old, exact = (load_lanes(x[i, j], largest(lane.extent)) for x in (sums, dots))
                    s.store(sums[i, j], old + cast(exact, sums.dtype) * vector(self.factors.sa * self.factors.sb, i, j))
        s.add(Outlined(f"tile_{rows}x{self.tile.columns}", tuple(body)))

    def _multiply(self, at: dict[Var, Size], row: Size, dots: Buffer, rows: int) -> None:
        """Adds one block's products to `dots`."""
        s, name = self.s, self.tile.intrinsics[rows]
        shape = [self.groups.outer.extent // STEPS, STEPS, rows, self.tile.columns, SLOTS, GROUP]
        with s.capture() as nest, s.loops("k", shape) as (k, step, i, j, slot, member):
            group = k * STEPS + step
            term: dict[Var, Size] = {
                self.groups.outer: group,
                self.groups.inner: member,
                self.byte: group * GROUP + member,
            }
            own = {**at, **point(self.c.rows, row + i), **term, self.slot: slot, self.panels.inner: j}
            a, b = (cast(substitute(x, own), dots.dtype) for x in (self.factors.qa, self.factors.qb.value))
            s.store(dots[i, j], dots[i, j] + a * b)
        assert name
        s.add(*tensorize(tuple(nest), get(name)))
        s.intrinsics[name] = None

    def _prefetches(self, at: dict[Var, Size]) -> Iterator[Prefetch]:
        """Each block fetches one that lies further on in the stream of weights, with its scales."""
        block_bytes, line = self.tile.columns * largest(self.byte.extent), self.s.target.cache_line_bytes
        ahead = -(-PREFETCH_BYTES // block_bytes)
        first: dict[Var, Size] = {**at, self.groups.outer: 0, self.groups.inner: 0, self.panels.inner: 0}
        for value, length in (self.factors.qb.byte, block_bytes), (self.factors.sb, self.tile.columns):
            for load in find(substitute(value, first), Load):
                yield from (
                    prefetch_after(load, ahead * length + n) for n in range(0, length, line // load.dtype.bytes)
                )
