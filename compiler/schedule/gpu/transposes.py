"""Where operands run along one axis and the result along another, a block transposes a tile in shared memory.

    read along `across`        tile[along, across] = x[..]
    barrier
    write along `along`        y[..] = f(tile[along, across])

A row of the tile has one element too many, so that a column lies in different banks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.expr import Expr, Guard, Load, Scope
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.sizes import Axis, Size, Var, ceil_divide, typical
from compiler.ir.traverse import find, replace_all, substitute
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.spec import Precision
from compiler.target import GpuTarget


@dataclass(frozen=True)
class SharedTranspose(Config[GpuBuilder]):
    """`across` is the number of the result's axis along which the operands run."""

    across: int

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        assert stage.compute
        _through_tiles(s, s.pack_for_vectors(stage.compute, False), stage.compute.axes[self.across])

    def describe(self, stage: LoopFunction) -> str:
        return "Each block turns a square tile in shared memory, to read and to write in order."


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[SharedTranspose]:
    """An axis is the better the more operands run along it. Weights do not count, since they are packed instead."""
    compute, shortest = stage.compute, target.warp // 2
    if compute and compute.reduction is None and compute.axes and typical(compute.axes[-1].extent) >= shortest:
        value = GpuBuilder(target).pack_for_vectors(compute, False).value
        for number, axis in enumerate(compute.axes[:-1]):
            if typical(axis.extent) >= shortest and (parts := _turned(value, axis, compute.axes[-1])):
                yield -len(parts), SharedTranspose(number)


def _through_tiles(s: GpuBuilder, compute: Compute, across: Axis) -> None:
    *outer, along = (axis for axis in compute.axes if axis is not across)
    parts, side, threads = _turned(compute.value, across, along), s.target.warp, s.target.attrs.max_threads
    tile_bytes = side * (side + 1) * max(part.dtype.bytes for part in parts)
    parts = parts[: s.target.static_shared_bytes // tile_bytes]

    counts = [*(axis.extent for axis in outer), ceil_divide(across.extent, side), ceil_divide(along.extent, side)]
    with s.tasks("at", counts) as (*indices, tile_across, tile_along):
        tiles = {part: s.allocate("tile", part.dtype, [side, side + 1], Scope.SHARED) for part in parts}
        with s.threads(threads) as thread:
            at: dict[Var, Size] = dict(zip(outer, indices))
            with _each_in_tile(s, thread, threads) as (j, i):
                row = s.clamped("across", tile_across * side + i, across.extent)
                column = s.clamped("along", tile_along * side + j, along.extent)
                for part, tile in tiles.items():
                    s.store(tile[j, i], substitute(part, {**at, across: row, along: column}))
            s.barrier()
            with (
                _each_in_tile(s, thread, threads) as (i, j),
                s.if_below("across", tile_across * side + i, across.extent) as row,
                s.if_below("along", tile_along * side + j, along.extent) as column,
            ):
                value = replace_all(compute.value, {part: tile[j, i] for part, tile in tiles.items()})
                one = Compute(compute.target, (), value).over((), {**at, across: row, along: column})
                s.store(one.target, one.value)


def _turned(value: Expr, across: Axis, along: Axis) -> list[Expr]:
    """The largest parts of the value that have a load which runs `across`, and none which runs `along`."""

    def runs(node: Expr, axis: Axis, other: Axis) -> bool:
        strides = [(sizes.stride(x.offset, axis), sizes.stride(x.offset, other)) for x in find(node, Load)]
        return any(fine in (1, -1) and coarse not in (0, 1, -1) for fine, coarse in strides)

    parts: list[Expr] = []
    pending, seen = [value], set()
    while pending:
        node = pending.pop()
        if node not in seen and runs(node, across, along):
            seen.add(node)
            if not runs(node, along, across):
                parts.append(node)
            elif not isinstance(node, Guard):  # Its branches cannot be computed without it.
                pending += node.parts[0]
    return parts


@contextmanager
def _each_in_tile(s: GpuBuilder, thread: Size, threads: int) -> Iterator[tuple[Size, Size]]:
    """A thread's places in a tile. Neighbouring threads differ in the second index."""
    side = s.target.warp
    with s.loop("turn", side * side // threads) as turn:
        yield s.let("slow", turn * (threads // side) + thread // side, side), s.let("fast", thread % side, side)
