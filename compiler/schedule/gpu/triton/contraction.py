"""Triton's schedule of matrix products and convolutions, in the terms of `lower.contraction`.

    for each block: a batch, a split of K, some rows and some columns
        for each step of K:   sums += tile of a * tile of b          <- tensorized
        y = epilogue(sums)

A factor is any expression, so a convolution's window and padding, or the unpacking of a quantised weight, are computed
as the tile is loaded. Weights are packed so that each step's tile is one aligned piece. Tensor cores want K
innermost. Without them K is outermost, or neighbouring threads would all read the same bank of shared memory.

Where there are too few blocks for the card, K is **split** among several. Each stores its sums, and a second kernel
adds those up in a fixed order and applies the epilogue, so results repeat.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from compiler.ir.dtypes import DType
from compiler.ir.expr import Expr, Load, Local, cast, const, select
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axes, Axis, Size, Var, ceil_divide, largest, least, stride, typical
from compiler.ir.traverse import cost, find, replace, substitute
from compiler.lower.blocking import BlockedLayout, Split
from compiler.lower.contraction import Contraction
from compiler.schedule.common.builder import is_constant, is_packable
from compiler.schedule.common.config import Config, Declined, Offers
from compiler.schedule.common.summation import LONGEST_CHAIN, PRODUCT_RUN
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.contraction.config import tiled_contraction
from compiler.schedule.gpu.triton.operands import as_operand, choose_dot, dot_named, unwidened
from compiler.schedule.gpu.triton.program import Span, Tiles, block_program, covering, padded, require_printable
from compiler.spec import Precision
from compiler.target import GpuTarget

# The rows and columns of a block, and its warps. `wgmma` takes 64 rows for each four warps.
_BLOCKS = [
    *((16, 16, 2), (16, 32, 2), (16, 64, 4), (16, 128, 4), (32, 16, 2), (32, 32, 2), (32, 64, 4), (32, 128, 4)),
    *((64, 16, 4), (64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 32, 4), (128, 64, 4), (128, 128, 8), (128, 256, 8)),
    *((64, 128, 8), (128, 64, 8)),
]
_SPLITS = (1, 2, 4, 8, 16)
_TENSOR_RUN = 64 * PRODUCT_RUN  # The operands of tensor cores are rounded more than a run of this length is.
_MOST_SUMS = 128  # A thread has 255 registers, and needs about half of them for operands, addresses and the epilogue.
_MOST_SUMS_BESIDE_EPILOGUE = 64  # With much to do in the epilogue, a kernel for tensor cores needs more of them.
_LIGHT_EPILOGUE = 8  # A bias, a scale and a Relu cost less than this, and any function costs more.
_LEAST_STEPS_IN_SPLIT = 4
_FREE_WORKSPACE_BYTES = 32 << 20

# These are fitted to the times of the zoo's products on the tensor cores of an H200.
_LOAD_CYCLES = 770  # A load from global memory takes this long, and each stage of the pipeline hides a part of that.
_START_CYCLES = 1500  # A block takes this long to fill its pipeline and to leave.
_TILE_BYTES_PER_CYCLE = 72  # A multiprocessor copies the tiles of its factors at this rate.
_GATHERING = 6  # A factor whose terms are not neighbours in memory takes this many times as long.
_EPILOGUE_CYCLES = 1 / 70  # This is for one result, and for each unit of the epilogue's `cost`.
_EXPOSED = 0.6  # This share of the shorter of two times is not hidden behind the longer.

_LAUNCH_CYCLES = 4000  # One more kernel in a graph takes about two microseconds.
_OVERLAPPED_LAUNCH_CYCLES = 2100  # It takes about half of that if it starts while the last one runs.
_SUMS_AT_HALF_SPEED = 16  # Without tensor cores, a thread with this many sums is taken to reach half of the peak.


@dataclass(frozen=True)
class TritonProduct(Config[GpuBuilder]):
    """A block of `warps` gives `rows` by `columns` results. It takes `depth` terms in a step, and has the loads of
    `stages` steps under way."""

    dot: str
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        c = tiled_contraction(stage)
        assert c
        _Writer(s, c, self).write()

    def describe(self, stage: LoopFunction) -> str:
        splits = f" K is split {self.splits} ways, and the next kernel adds the parts." if self.splits > 1 else ""
        rounding = " The operands are rounded to tf32." if dot_named(self.dot).format == "tf32" else ""
        return (
            f"A {tiled_contraction(stage)} in Triton, in blocks of {self.rows}x{self.columns} with {self.warps} warps. "
            f"A step takes {self.depth} terms, and up to {self.stages} steps are loaded at once.{splits}{rounding}"
        )

    def steps(self, c: Contraction) -> Size:
        """The steps of one split."""
        return ceil_divide(ceil_divide(c.k, self.depth), self.splits)

    @property
    def run(self) -> int:
        """The most steps that go into one chain of additions, as in `summation`."""
        return max((_TENSOR_RUN if dot_named(self.dot).uses_tensor_cores else PRODUCT_RUN) // self.depth, 1)

    def sets_of_sums(self, c: Contraction) -> int:
        """A long sum also keeps a total, and a very long one a carry."""
        runs = ceil_divide(largest(self.steps(c)), self.run)
        return 1 if largest(runs) <= 1 else 2 if largest(runs) <= LONGEST_CHAIN else 3


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[TritonProduct]:
    if not (c := tiled_contraction(stage)):
        return
    if c.reduction.dtype != DType.FLOAT32:
        raise Declined(f"our Triton kernels sum in float32, and this product sums in {c.reduction.dtype}")
    require_printable(stage)
    name = choose_dot(target, precision, unwidened(c.a).dtype, unwidened(c.b).dtype)
    dot, model = dot_named(name), _CostModel(c, name, target)
    depths = [length // dot.operand.bytes for length in (64, 128, 256)] if dot.uses_tensor_cores else [16]
    for (rows, columns, warps), depth, stages, splits in product(_BLOCKS, depths, (3, 4, 2), _SPLITS):
        if depth == depths[0] or depth <= covering(c.k):
            config = TritonProduct(name, rows, columns, min(depth, covering(c.k)), warps, stages, splits)
            if model.admits(config):
                yield model.cycles(config), config


class _CostModel:
    """Estimates the cycles of a config. `tune` replaces its choice by a measured one."""

    def __init__(self, c: Contraction, dot: str, target: GpuTarget) -> None:
        self._c, self._dot, self._target = c, dot_named(dot), target
        self._batches, self._m, self._n, self._k = (max(typical(x), 1) for x in (c.batches, c.planned_m, c.n, c.k))
        epilogue = replace(c.compute.value, c.reduction, Local("sum", c.reduction.dtype, 1))
        tiles = [x for x in find(epilogue, Load) if c.column in x.variables and not x.variables.isdisjoint(c.rows)]
        is_heavy = self._dot.uses_tensor_cores and (tiles or cost(epilogue) > _LIGHT_EPILOGUE)
        self._most_sums = _MOST_SUMS_BESIDE_EPILOGUE if is_heavy else _MOST_SUMS
        moved = sum(x.dtype.bytes for x in (c.compute.target, *tiles))
        self._cycles_per_result = moved / target.l2_bytes_per_cycle + cost(epilogue) * _EPILOGUE_CYCLES
        innermost = c.reduction.axes[-1]
        strides = (stride(x.offset, innermost) for x in find(c.a, Load) if not is_constant(x))
        self._is_gathered = any(step not in (0, 1) for step in strides)

    def admits(self, config: TritonProduct) -> bool:
        c, attrs, threads = self._c, self._target.attrs, config.warps * self._target.warp
        if config.splits > 1:
            # The parts take no more memory than the operand does, or else little at any size.
            is_modest = config.splits * largest(c.n) <= self._k or (
                config.splits * largest(c.batches * c.m * c.n) * 4 <= _FREE_WORKSPACE_BYTES
            )
            is_idle = self._blocks(config) // config.splits < attrs.multiprocessors
            if not (is_modest and is_idle and self._k >= _LEAST_STEPS_IN_SPLIT * config.splits * config.depth):
                return False
        sums = config.rows * config.columns * config.sets_of_sums(c) // threads
        fits = threads <= attrs.max_threads and self._shared_bytes(config, config.stages) <= attrs.shared_bytes
        is_needed = config.rows <= covering(c.m) and config.columns <= covering(c.n)
        return fits and is_needed and sums <= self._most_sums

    def cycles(self, config: TritonProduct) -> float:
        """A multiprocessor needs some time for the work of all its blocks, and each block some time by itself. Blocks
        that are resident together hide a part of the one behind the other."""
        target, area, threads = self._target, config.rows * config.columns, config.warps * self._target.warp
        steps = -(-self._k // (config.depth * config.splits))
        step = max(self._arithmetic_cycles(config), self._loading_cycles(config))
        storing = area * 4 / target.l2_bytes_per_cycle
        finishing = storing if config.splits > 1 else area * self._cycles_per_result
        shared = self._shared_bytes(config, min(config.stages, steps))
        registers = (area * config.sets_of_sums(self._c) + 64 * threads) * 1.25
        resident = max(min(target.attrs.shared_bytes // shared, target.registers // registers), 1)
        each, work = -(-self._blocks(config) // target.attrs.multiprocessors), steps * step + finishing
        # Without tensor cores, a block of few warps leaves some of the multiprocessor's arithmetic units idle.
        exposed = _EXPOSED if self._dot.uses_tensor_cores else max(target.warps_per_cycle / config.warps, 1)
        alone = _START_CYCLES + steps * _LOAD_CYCLES / (config.stages - 1) + exposed * work
        working, waiting = each * work, -(-each // resident) * alone
        launching = _OVERLAPPED_LAUNCH_CYCLES if target.overlaps_launches else _LAUNCH_CYCLES
        adding = launching + each * storing if config.splits > 1 else 0
        # A small block on a card that has `wgmma` falls back to the older instruction, which also loads less well.
        return (max(working, waiting) + _EXPOSED * min(working, waiting) + adding) * (1 + self._is_outdated(config))

    def _arithmetic_cycles(self, config: TritonProduct) -> float:
        """Without tensor cores, a thread that has few sums spends most of its time on reading their operands."""
        area = config.rows * config.columns
        cycles = area * config.depth * self._dot.cycles
        if self._dot.uses_tensor_cores:
            return cycles / self._target.tensor_speed(config.rows)
        return cycles * (1 + _SUMS_AT_HALF_SPEED * config.warps * self._target.warp / area)

    def _loading_cycles(self, config: TritonProduct) -> float:
        rows = config.rows * (_GATHERING if self._is_gathered else 1)
        return (rows + config.columns) * config.depth * self._dot.operand.bytes / _TILE_BYTES_PER_CYCLE

    def _is_outdated(self, config: TritonProduct) -> bool:
        speed = self._target.tensor_speed
        return self._dot.uses_tensor_cores and speed(config.rows) < speed(covering(self._m))

    def _blocks(self, config: TritonProduct) -> int:
        return self._batches * config.splits * -(-self._m // config.rows) * -(-self._n // config.columns)

    def _shared_bytes(self, config: TritonProduct, stages: int) -> int:
        """The sums pass through shared memory too, on their way to the order in which they are stored."""
        step = (config.rows + config.columns) * config.depth * self._dot.operand.bytes
        return max(stages * step, config.rows * config.columns * 4) + 1024


_Loader = Callable[[Mapping[Var, Size], Size, Size], Expr]
"""Gives a factor's tile for a batch, a block along the factor's own axes, and a step."""


class _Writer:
    def __init__(self, s: GpuBuilder, c: Contraction, config: TritonProduct) -> None:
        self.s, self.c, self.config, self.dot = s, c, config, dot_named(config.dot)
        self.i, self.j, self.k = Axis("m", config.rows), Axis("n", config.columns), Axis("k", config.depth)

    def write(self) -> None:
        s, c, config = self.s, self.c, self.config
        s.avoided |= {"m", "n", "k"}
        s.rounds_to = "tf32" if self.dot.format == "tf32" else None
        a, b = self._loader(c.a, c.rows, self.i), self._loader(c.b, c.columns, self.j)
        # Neighbouring blocks run together, so they share a part of the larger factor, which is then read only once.
        counts = [ceil_divide(c.m, config.rows), ceil_divide(c.n, config.columns)]
        order = 1 if c.planned_m >= typical(c.n) else -1
        grid = [*(axis.extent for axis in c.batch), config.splits, *counts[::order]]
        with s.tasks("at", grid) as (*indices, split, outer, inner), block_program(s, config.warps, config.stages) as t:
            batch, (down, across) = dict[Var, Size](zip(c.batch, indices)), (outer, inner)[::order]
            sums = t.new("sums", (self.i, self.j), const(0, DType.FLOAT32))
            with self._steps(t, sums, split) as step:
                left = t.new("a", (self.i, self.k), a(batch, down, step))
                t.add_product(sums, left, t.new("b", (self.k, self.j), b(batch, across, step)), config.dot)
            spans = Span(c.rows, self.i, down * config.rows), Span(c.columns, self.j, across * config.columns)
            if config.splits == 1:
                t.store(c.compute.target, replace(c.compute.value, c.reduction, sums), batch, *spans)
            else:
                part = Axis("part", config.splits)
                t.store(self._parts(part), sums, {**batch, part: split}, *spans)

    def _parts(self, part: Axis) -> Load:
        """Asks for the kernel that adds up the splits, and gives the element in which it expects one split's sum."""
        compute, size = self.c.compute, self.c.batches * self.c.m * self.c.n
        parts = self.s.workspace("parts", DType.FLOAT32, (part.extent * size,))
        element = parts[part * size + flatten([axis.index for axis in compute.axes], compute.shape)]
        value = replace(compute.value, self.c.reduction, Reduce("add", (part,), element))
        self.s.after.append(Compute(compute.target, compute.axes, value))
        return element

    @contextmanager
    def _steps(self, t: Tiles, sums: Load, split: Size) -> Iterator[Size]:
        """The loop over one split's steps. A long one goes in runs, and leaves its total in `sums`."""
        s, config, lanes, zero = self.s, self.config, (self.i, self.j), const(0, DType.FLOAT32)
        every, each = ceil_divide(self.c.k, config.depth), config.steps(self.c)
        first, count = split * each, each if each * config.splits == every else least(each, every - split * each)
        if (sets := config.sets_of_sums(self.c)) == 1:
            with s.loop("step", count) as step:
                yield first + step
            return
        total, carry = t.new("total", lanes, zero), t.new("carry", lanes, zero) if sets == 3 else None
        with s.loop("run", ceil_divide(count, config.run)) as run:
            with s.loop("step", least(count - run * config.run, config.run)) as step:
                yield first + run * config.run + step
            if carry is None:
                t.set(total, total + sums)
            else:
                addend = t.new("addend", lanes, sums + carry)
                new = t.new("new", lanes, total + addend)
                t.set(carry, select(abs(new) < float("inf"), addend - (new - total), 0))
                t.set(total, new)
            t.set(sums, zero)
        t.set(sums, total)

    def _loader(self, factor: Expr, own: Axes, lanes: Axis) -> _Loader:
        c, dot, length = self.c, self.dot, largest(lanes.extent)
        blocks, steps = Split.of(own, length, "block", "at"), Split.of(c.reduction.axes, self.config.depth, "step", "k")
        tile = (blocks.inner, steps.inner) if dot.uses_tensor_cores else (steps.inner, blocks.inner)
        layout = BlockedLayout((*c.batch, blocks.outer, steps.outer, *tile), (blocks, steps))

        def computed(batch: Mapping[Var, Size], block: Size, step: Size) -> Expr:
            spans = Span(own, lanes, block * length), Span(c.reduction.axes, self.k, step * self.config.depth)
            return as_operand(padded(factor, batch, *spans), dot)

        weight = unwidened(factor)
        if not (isinstance(weight, Load) and is_packable(weight, layout) and isinstance(c.k * c.batches, int)):
            return computed
        packed = self.s.pack(as_operand(weight, dot) if weight is factor else weight, layout)

        def from_packed(batch: Mapping[Var, Size], block: Size, step: Size) -> Expr:
            at = {**batch, blocks.outer: block, steps.outer: step, blocks.inner: lanes, steps.inner: self.k}
            return cast(substitute(packed, at), dot.operand)

        return from_packed
