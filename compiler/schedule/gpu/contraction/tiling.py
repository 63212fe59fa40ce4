"""The ways to cut a contraction among blocks and threads, and what each would cost.

Every tiling that fits the target is costed by a rough model of an A100. Large tiles load the least for their
arithmetic, but leave processors idle if there are few of them, and then the wait for each step's loads counts most.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from compiler.ir.dtypes import DType
from compiler.ir.loops import expressions
from compiler.schedule.intrinsics import TensorIntrin, available
from compiler.schedule.intrinsics.block_dots import BlockDot
from compiler.schedule.intrinsics.mma import WARP, Lanes, WarpIntrin
from compiler.spec import Precision
from compiler.target import GpuTarget

_OTHER_REGISTERS = 40  # A thread needs about this many registers beside its accumulators and what it has fetched.
_CYCLES_TO_STAGE = 1 / 8  # An element takes this long, as the L2 cache gives a multiprocessor 32 bytes a cycle.
_CYCLES_TO_WAIT = 400  # A step waits this long for its loads and its two barriers.

_MOST_FETCHED = 24
_MOST_STEPS = 32  # A tile's steps within one step of its block are unrolled.
_MOST_SPLITS = 32  # One thread adds up the accumulators of all the splits.
_POWERS = [1 << n for n in range(10)]

_ALONE = Lanes(1, 1)
_PLAIN_TILES = [(1, 1), (2, 2), (4, 4)]


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Tile:
    """The accumulators of one thread, or of the lanes of a warp. One step adds `depth` terms, and takes `cycles`."""

    intrinsic: str | None
    rows: int
    columns: int
    operand: DType
    total: DType
    cycles: float
    depth: int = 1
    lanes: Lanes = _ALONE
    rounds_to: Precision | None = None

    @property
    def is_warp(self) -> bool:
        return self.lanes == WARP

    @property
    def held(self) -> tuple[int, int]:
        """The shape of one thread's accumulators."""
        return self.rows // self.lanes.down, self.columns // self.lanes.across


@dataclass(frozen=True)
class Tiling:
    """A block has `splits` grids of `down` by `across` tiles, and the splits take turns along the depth. In one step
    of the block, each tile takes `steps` of its own. The results leave in `passes`."""

    tile: Tile
    down: int
    across: int
    splits: int
    steps: int
    passes: int

    @property
    def threads(self) -> int:
        return self.splits * self.down * self.across * self.tile.lanes.count

    @property
    def rows(self) -> int:
        return self.down * self.tile.rows

    @property
    def columns(self) -> int:
        return self.across * self.tile.columns

    @property
    def depth(self) -> int:
        return self.steps * self.splits * self.tile.depth

    @property
    def sector(self) -> int:
        return GpuTarget.sector_bytes // self.tile.operand.bytes

    def staged_shape(self, extent: int) -> tuple[int, int]:
        """The shape of a factor's part in shared memory, where `extent` is the block's rows or columns.

        A thread reads along the extent, and four more elements in each line spread a transposing store over the
        banks. A warp reads `tile.depth` elements from several lines, which do not clash an odd number of those apart.
        """
        if self.tile.is_warp:
            return extent, (self.depth // self.tile.depth | 1) * self.tile.depth
        return self.depth, extent + 4 * (extent >= 16)

    @property
    def results_shape(self) -> tuple[int, int, int]:
        """The shape of one pass's accumulators in shared memory. It is padded so that a warp's stores do not clash."""
        return self.splits, self.rows // self.passes, self.columns | 8 * self.tile.is_warp

    @property
    def shared_bytes(self) -> int:
        staged = sum(lines * length for lines, length in map(self.staged_shape, (self.rows, self.columns)))
        splits, lines, length = self.results_shape
        return staged * self.tile.operand.bytes + splits * lines * length * self.tile.total.bytes

    @property
    def fetched(self) -> int:
        """The registers in which a thread holds the next step."""
        elements = sum(-(-extent * self.depth // self.threads) for extent in (self.rows, self.columns))
        return elements * max(self.tile.operand.bytes, 2) // 4

    def cycles(self, problem: Problem, target: GpuTarget) -> float:
        tile, (held_rows, held_columns) = self.tile, self.tile.held
        blocks = problem.batch * -(-problem.m // self.rows) * -(-problem.n // self.columns)
        steps = -(-problem.k // self.depth)
        arithmetic = max(self.threads // WARP.count / target.warps_per_cycle, 1) * self.steps * tile.cycles
        staging = (self.rows + max(self.columns, self.sector)) * self.depth * _CYCLES_TO_STAGE
        finishing = (self.splits + 1) * self.rows * self.columns * _CYCLES_TO_STAGE
        registers = held_rows * held_columns * -(-tile.total.bytes // 4) + self.fetched + _OTHER_REGISTERS
        each, resident = -(-blocks // target.attrs.multiprocessors), target.registers // (registers * self.threads)
        waits = -(-each // resident) * (steps + self.passes)
        return each * (steps * (arithmetic + staging) + finishing) + waits * _CYCLES_TO_WAIT


def warp_tiles(target: GpuTarget, precision: Precision, operand: DType, total: DType) -> list[Tile]:
    """The tensor cores' tiles for these types, apart from those that round more than the precision allows."""
    allowed = None, precision, "tf32" if precision == "float16" else None  # tf32 has float16's digits.
    return [
        Tile(name, *shape, operand, total, intrin.cycles, intrin.depth, WARP, intrin.rounds_to)
        for name, intrin, shape in _registered(target, total)
        if isinstance(intrin, WarpIntrin) and intrin.operand == operand and intrin.rounds_to in allowed
    ]


def thread_tiles(target: GpuTarget, total: DType) -> list[Tile]:
    found = _registered(target, total)
    return [Tile(name, *shape, total, total, x.cycles) for name, x, shape in found if not isinstance(x, WarpIntrin)]


def _registered(target: GpuTarget, total: DType) -> Iterator[tuple[str, TensorIntrin, tuple[int, int]]]:
    """The intrinsics whose accumulators are a matrix of this type. A thread has no vectors, so they must use none."""
    for name, intrin in available(target).items():
        has_vectors = any(value.lanes > 1 for value in expressions(intrin.implementation.body))
        match intrin.result.shape:
            case (int(rows), int(columns)) if intrin.result.dtype == total and not (
                has_vectors or isinstance(intrin, BlockDot)
            ):
                yield name, intrin, (rows, columns)


def plain_tiles(total: DType) -> list[Tile]:
    return [Tile(None, m, n, total, total, m * n + 2 * (m + n)) for m, n in _PLAIN_TILES]


def fitting(target: GpuTarget, tile: Tile) -> Iterator[Tiling]:
    """Every tiling with this tile that fits the threads, the registers and the shared memory of the target."""
    most = target.attrs.max_threads
    for threads, down, across in product(sorted({min(128, most), most}), _POWERS, _POWERS):
        splits, columns = threads // (down * across * tile.lanes.count), across * tile.columns
        if not 1 <= splits <= _MOST_SPLITS or threads % columns:
            continue
        for steps in _POWERS:
            tiling = Tiling(tile, down, across, splits, steps, 1)
            if steps > _MOST_STEPS or tiling.fetched > _MOST_FETCHED:
                break
            in_passes = (Tiling(tile, down, across, splits, steps, passes) for passes in _POWERS if passes <= down)
            if found := next((each for each in in_passes if each.shared_bytes <= target.static_shared_bytes), None):
                yield found
