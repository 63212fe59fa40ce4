"""The configs of a CPU's contractions: a register tile, the blocks that fit the caches, and where `b` is read from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from compiler.ir import sizes
from compiler.ir.expr import Check, Guard, Load
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import largest, typical
from compiler.ir.state import BLOCK
from compiler.ir.traverse import find
from compiler.lower.algorithms.spills import Spills
from compiler.lower.algorithms.transforms import Entry
from compiler.lower.blocking import Split
from compiler.lower.contraction import Contraction, contraction_of, stored
from compiler.schedule.common.builder import is_constant
from compiler.schedule.common.config import Config, Declined, Offers
from compiler.schedule.common.summation import PRODUCT_RUN
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.contraction.config import FEWEST_ROWS_TO_PACK, Blocks, Tile, is_widened
from compiler.schedule.cpu.contraction.row_starts import is_uneven
from compiler.schedule.cpu.contraction.writer import ContractionWriter
from compiler.schedule.intrinsics import TensorIntrin, available
from compiler.schedule.intrinsics.narrow import MOST_NARROW_COLUMNS
from compiler.spec import Precision
from compiler.target import Target

_BLOCK_ROWS = 48  # A task has few rows, so that there are many tasks to share out.
_DEEP_BLOCK_ROWS = 256  # A task that must bring its panel into L2 itself needs more rows to pay for that.
_MOST_UNEVEN_ROWS = 8  # Each such row takes a general register, and ranged rows take a tile for each remainder.
_LEAST_SPLIT_DEPTH = 64
_MOST_SPLITS_FOR_L1 = 4
_SLOWEST_TILE = 1.5  # A tile that is estimated this much slower than the best is not worth trying.
_COPYING_STATE = 2  # A tile that cannot read a cache in place copies it for every token, which takes this much longer.
_LEAST_SAVING = 0.02  # This is a share of the columns.
_LIKE_ANOTHER = 1.1  # Each better tile of the same width makes a tile this much less worth a tuner's time.
_OFF_MODEL = 1.05  # Blocks other than those which the cache sizes suggest are taken to be this much slower.


@dataclass(frozen=True)
class Tiling(Config[CpuBuilder]):
    tile: Tile
    blocks: Blocks

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        contraction = contraction_of(stage)
        assert contraction
        ContractionWriter(s, contraction, self.tile, self.blocks).in_tasks()

    def describe(self, stage: LoopFunction) -> str:
        return f"A {contraction_of(stage)}, {self}."

    def __str__(self) -> str:
        tile, blocks = self.tile, self.blocks
        if blocks.is_staged:
            panels = "packed ahead and widened by each task" if blocks.is_packed else "packed by each task"
        else:
            panels = "packed ahead" if blocks.is_packed else "read in place"
        return f"in tiles of {tile.rows}x{tile.columns} and tasks of {blocks.rows} rows, with panels {panels}"


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[Tiling]:
    if not (c := contraction_of(stage)) or find(c.compute.value, Entry):
        return
    if not c.columns:
        raise Declined("no factor is shared between neighbouring results, so a register tile would save no loads")
    if largest(c.m) < FEWEST_ROWS_TO_PACK and not (_is_weight(c) or _is_contiguous(c) or c.reads_state):
        raise Declined("there are too few rows to pay for packing the other factor in each run")
    found = sorted(tiles(c, target), key=lambda offer: offer[0])
    for number, (cycles, tile) in enumerate(found):
        cycles *= _LIKE_ANOTHER ** sum(other.columns == tile.columns for _, other in found[:number])
        best = _blocks(c, tile, target)
        yield cycles, Tiling(tile, best)
        yield from ((cycles * _OFF_MODEL, Tiling(tile, other)) for other in _variations(c, tile, best))


def intrinsics_for(c: Contraction, target: Target) -> dict[str, TensorIntrin]:
    """The intrinsics that take the factors as they are stored, or else those that take them as they are summed."""
    widths = [spills.width for spills in find(c.compute.value, Spills)]
    for operands in (stored(c.a).dtype, stored(c.b).dtype), (c.a.dtype, c.b.dtype):
        if found := {
            name: each
            for name, each in available(target).items()
            if (each.result.dtype, each.operands) == (c.reduction.dtype, operands)
            and each.result.rank == 2
            and each.result.shape[0] in range(largest(c.m) + 1)
            and c.reduction.axes[-1].extent % each.terms == 0
            and (not each.needs_even_rows or _has_even_rows(c))
            and (each.group > 1 if operands[1] != c.b.dtype else each.group == 1 or _suits_narrow_tiles(c))
            and not each.unpacks
            and each.promise in (None, type(c.b))
            and all(each.result.shape[1] % width == 0 for width in widths)
        }:
            return found
    return {}


def tiles(c: Contraction, target: Target) -> Offers[Tile]:
    """Each tile with the cycles that it takes to cover the result. The last panel is padded, but the last rows are not.

    Between equally fast intrinsics, the order of the target's keys decides."""
    if not (family := intrinsics_for(c, target)):
        raise Declined(f"no intrinsic for {c.reduction.dtype} is registered for this target")
    shapes = {name: tuple(map(largest, each.result.shape)) for name, each in family.items()}
    cost = {name: each.cycles_per_term(typical(c.k)) for name, each in family.items()}
    most_rows = max(_most_tile_rows(c), min(rows for rows, _ in shapes.values()))
    by_width: dict[tuple[int, int], dict[int, str]] = {}
    for name in sorted(family, key=lambda name: -cost[name]):
        if (rows := shapes[name][0]) <= most_rows or family[name].matrices:
            names = by_width.setdefault((shapes[name][1], family[name].group), {})
            names[rows] = min(names.get(rows, name), name, key=cost.__getitem__)

    def taller(rows: int, tallest: str) -> str | None:
        """The intrinsic for a number of rows that has none of its own. It must be able to read one row repeatedly."""
        (most, columns), group = shapes[tallest], family[tallest].group
        fitting = (name for name, (height, width) in shapes.items() if 0 < rows < height <= most and width == columns)
        able = (name for name in fitting if family[name].group == group and not family[name].needs_even_rows)
        return min(able, key=cost.__getitem__, default=None)

    per_panel: dict[Tile, float] = {}
    for (columns, group), names in by_width.items():
        for rows in sorted(names, reverse=True):
            whole, rest = divmod(max(c.planned_m, 1), rows)
            tile = Tile(rows, columns, group, tuple(names.get(n) or taller(n, names[rows]) for n in range(rows + 1)))
            # Rows that have no intrinsic stay plain loops, at about an element a cycle.
            last = cost[for_rest] if (for_rest := tile.intrinsics[rest]) else rest * columns / group
            per_panel[tile] = whole * cost[names[rows]] + last

    found = []
    for tile, each in per_panel.items():
        narrower = min((x for x in per_panel if _takes_last_panel(c, x, tile)), key=per_panel.__getitem__, default=None)
        cycles = (-(-max(typical(c.n), 1) // tile.columns) - 1) * each + per_panel[narrower or tile]
        is_copied = c.reads_state and not reads_state_in_place(c, tile)
        found.append((cycles * _COPYING_STATE if is_copied else cycles, tile._replace(for_last_panel=narrower)))
    least = min(cycles for cycles, _ in found)
    return (offer for offer in found if offer[0] <= least * _SLOWEST_TILE)


def _takes_last_panel(c: Contraction, narrow: Tile, wide: Tile) -> bool:
    """Whether the narrow tile covers the columns that the wide one leaves over. A second tile doubles the code, so
    that must save more than a little."""
    if not (isinstance(c.n, int) and narrow.rows == wide.rows and narrow.group == wide.group == 1):
        return False
    saved = wide.columns - narrow.columns
    return c.n > wide.columns and 0 < c.n % wide.columns <= narrow.columns and saved >= c.n * _LEAST_SAVING


def _suits_narrow_tiles(c: Contraction) -> bool:
    """Whether there are few columns, and neighbouring terms of `a` can be loaded together, and those of `b` packed."""
    is_plain = isinstance(c.b, Load) and _is_weight(c) and typical(c.n) <= MOST_NARROW_COLUMNS
    return is_plain and isinstance(c.a, Load) and sizes.stride(c.a.offset, c.reduction.axes[-1]) == 1


def _has_even_rows(c: Contraction) -> bool:
    return not any(is_uneven(c, load) for load in find(c.a, Load))


def _most_tile_rows(c: Contraction) -> int:
    """The limit for tiles in vector registers."""
    return c.m if _has_even_rows(c) and isinstance(c.m, int) else min(_MOST_UNEVEN_ROWS, largest(c.m))


def _blocks(c: Contraction, tile: Tile, target: Target) -> Blocks:
    """The blocks that the cache sizes suggest.

    A split of a panel stays in L2 while the rows pass it, beside the next split, which is being prefetched. If all the
    panels fit in L2, it is a task's rows that stay near for all of them. So they do if the rows are the larger
    operand, which then comes from memory only once."""
    m, n, l2_words = c.planned_m, typical(c.n), target.attrs.l2_bytes // 4
    depth = typical(c.k) * (stored(c.b) if tile.group > 1 else c.b).dtype.bytes // 4  # It counts words of 4 bytes.
    is_packed = _is_weight(c)
    if is_packed:  # To widen a panel once pays as soon as a few tiles share it.
        is_staged = is_widened(c, tile) and m > 2 * tile.rows
    elif reads_state_in_place(c, tile):
        is_staged = False
    else:  # Packing spares a large `b` its cache misses. One that fits in L1 has none.
        is_small = 4 * depth * n <= target.attrs.l1_bytes // 2
        is_staged = not (_can_read_in_place(c, tile) and (is_small or largest(c.m) < FEWEST_ROWS_TO_PACK))

    possible = _possible_splits(c, tile)
    splits = next((each for each in possible if depth // each * tile.columns <= l2_words // 4), possible[-1])
    splits = splits if depth // splits >= _LEAST_SPLIT_DEPTH else 1
    is_ready = is_packed and not is_staged
    wanted = _BLOCK_ROWS if is_ready and splits == 1 else _DEEP_BLOCK_ROWS
    panels_outermost, rows_in_l2 = depth * n > l2_words // 2, l2_words // 2 // max(depth, 1)
    if is_ready and panels_outermost and m > n and rows_in_l2 >= tile.columns:
        wanted, panels_outermost = min(rows_in_l2, _DEEP_BLOCK_ROWS), False
    elif is_ready and not panels_outermost and splits == tile.group == 1 and m > 2 * tile.rows and depth > PRODUCT_RUN:
        # The panel is in L2 already. A few splits keep it in L1, and a sum this long is stored between its runs anyway.
        in_l1 = (each for each in possible if 4 * depth // each * tile.columns <= target.attrs.l1_bytes * 4 // 5)
        splits = next((each for each in in_l1 if each <= _MOST_SPLITS_FOR_L1), 1)
    tile_count, block_count = -(-max(m, 1) // tile.rows), max(round(m / wanted), 1)
    rows = -(-tile_count // block_count) * tile.rows
    # Rows that overflow the cache would come from memory for every panel. An open number of them always may.
    overflows = m > 2 * rows_in_l2 >= _DEEP_BLOCK_ROWS
    has_bands = is_ready and panels_outermost and (sizes.is_open(c.m) or overflows)
    band = max(min(rows_in_l2, _DEEP_BLOCK_ROWS) // rows, 1) if has_bands else None
    return Blocks(rows, splits, panels_outermost, is_packed, is_staged, band, _shares_lines(c, target))


def _shares_lines(c: Contraction, target: Target) -> bool:
    """Whether one batch's row of the result is so short that a cache line holds those of its neighbours too."""
    row_bytes = typical(c.n) * c.compute.output.dtype.bytes
    is_beside = bool(c.batch and c.rows) and sizes.stride(c.compute.target.offset, c.batch[-1]) == c.n
    return is_beside and row_bytes <= target.cache_line_bytes


def _variations(c: Contraction, tile: Tile, best: Blocks) -> Iterator[Blocks]:
    """Blocks that differ from the suggested ones in a single choice."""
    yield replace(best, panels_outermost=not best.panels_outermost)
    if best.rows < c.planned_m:
        yield replace(best, rows=best.rows * 3, band=None)
    if best.rows > tile.rows:
        yield replace(best, rows=best.rows // tile.rows // 2 * tile.rows)
    yield from (replace(best, splits=each) for each in _possible_splits(c, tile)[:2] if each != best.splits)
    if is_widened(c, tile) if best.is_packed else _can_read_in_place(c, tile):
        yield replace(best, is_staged=not best.is_staged)


def _possible_splits(c: Contraction, tile: Tile) -> list[int]:
    """K is split along its outermost loop, into equal parts."""
    first, *inner = c.reduction.shape
    steps = first if inner else first // tile.terms
    small = [n for n in range(1, int(steps**0.5) + 1) if steps % n == 0] if isinstance(steps, int) else []
    return sorted({1, *small, *(largest(steps) // n for n in small)})


def _is_weight(c: Contraction) -> bool:
    """Whether `b` can be packed at compile time. A check in it could fail, and so is left for the run."""
    return is_constant(c.b) and isinstance(c.n * c.k, int) and (c.b.dtype.is_float or not find(c.b, Check))


def _is_contiguous(c: Contraction) -> bool:
    return isinstance(c.b, Load) and sizes.stride(c.b.offset, c.column) == 1


def _can_read_in_place(c: Contraction, tile: Tile) -> bool:
    return _is_contiguous(c) and c.n % tile.columns == 0


def reads_state_in_place(c: Contraction, tile: Tile) -> bool:
    """Whether `b` is a growing state in which each panel's columns lie together. The last panel may be read whole."""
    if not c.reads_state or tile.columns > BLOCK or tile.group > 1 or find(c.b, Guard):
        return False
    panels = Split.of(c.columns, tile.columns, "panel", "lane")
    return sizes.stride(sizes.substitute(find(c.b, Load)[0].offset, {c.column: panels.position}), panels.inner) == 1
