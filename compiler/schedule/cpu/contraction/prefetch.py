"""Prefetches for the operands of a register tile that the hardware would fetch too late."""

from __future__ import annotations

from compiler.ir import sizes
from compiler.ir.expr import Expr, Load, Scope, const
from compiler.ir.loops import Prefetch
from compiler.ir.offsets import point
from compiler.ir.sizes import Size, typical
from compiler.ir.state import is_growing
from compiler.ir.traverse import find, replace, substitute
from compiler.lower.contraction import Contraction
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.contraction.config import Tile
from compiler.schedule.cpu.contraction.tile_loops import Batch

PREFETCH_BYTES = 2048  # Memory delivers about this much to one core while a load is under way.


def prefetch_after(load: Load, elements: Size) -> Prefetch:
    return Prefetch(load.buffer[(*load.indices[:-1], load.indices[-1] + elements)])


def prefetch_state(s: CpuBuilder, tile: Tile, start: Expr) -> None:
    """A cache that is read in place comes from memory, as one stream. `start` is the step's first element of `b`."""
    for load in (x for x in find(start, Load) if is_growing(x.buffer)):
        ahead, line = (size // load.dtype.bytes for size in (PREFETCH_BYTES, s.target.cache_line_bytes))
        s.add(*(prefetch_after(load, ahead + j) for j in range(0, tile.columns, line)))


def prefetch_epilogue(s: CpuBuilder, c: Contraction, tile: Tile, batch: Batch, row: Size, panel: Size) -> None:
    """A tile's rows lie too far apart for the hardware to foresee them. They arrive while the tile is summed."""
    operands = find(replace(c.compute.value, c.reduction, const(0, c.reduction.dtype)), Load)
    for place in dict.fromkeys([c.compute.target, *operands]):
        is_far = typical(place.buffer.size) * place.dtype.bytes > s.target.attrs.l2_bytes // 2
        is_in_order = not place.children and sizes.stride(place.offset, c.column) == 1
        if is_far and is_in_order and place.buffer.scope != Scope.LOCAL:
            with s.loop("i", tile.rows) as i:
                for j in range(0, tile.columns, s.target.cache_line_bytes // place.dtype.bytes):
                    ahead = substitute(place, {**batch, **point(c.rows, row + i), c.column: panel * tile.columns + j})
                    assert isinstance(ahead, Load)
                    s.add(Prefetch(ahead))
