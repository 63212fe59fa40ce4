"""Chooses the register tile and the cache blocks of a contraction. Sizes here are typical ones: they steer speed,
and the loops are right for any other."""

from dataclasses import dataclass

from compiler.ir.dtypes import DType
from compiler.lower.intrinsics import available, get
from compiler.target import Target

_BLOCK_ROWS = 48  # Of a task. Few, so that there are many tasks to share out.
_DEEP_BLOCK_ROWS = 256  # Where a task must bring its panel into L2 itself, more rows pay for that.


@dataclass(frozen=True)
class Tiles:
    """The intrinsics of one width, by their number of rows. `rows` is that of a whole tile."""

    rows: int
    columns: int
    names: dict[int, str]


@dataclass(frozen=True)
class Blocks:
    """A task computes `rows` rows of one panel, and goes through the reduction in `slices`."""

    rows: int
    slices: int
    panels_outermost: bool


def choose_tiles(target: Target, dtype: DType, rows: int, columns: int, most_rows: int) -> Tiles | None:
    """The tile that covers the result in the fewest cycles. The last panel is padded, and the last rows are not."""
    families: dict[int, dict[int, str]] = {}
    for name, intrin in sorted(available(target).items(), key=lambda entry: -entry[1].cycles):
        match intrin.description.outputs[0].shape:
            case (int(height), int(width)) if intrin.description.outputs[0].dtype == dtype and height <= most_rows:
                families.setdefault(width, {})[height] = name

    def cycles(tiles: Tiles) -> float:
        whole, rest = divmod(max(rows, 1), tiles.rows)
        # Rows that have no intrinsic stay plain loops, at about an element a cycle.
        last = get(tiles.names[rest]).cycles if rest in tiles.names else rest * tiles.columns
        return -(-max(columns, 1) // tiles.columns) * (whole * get(tiles.names[tiles.rows]).cycles + last)

    candidates = [Tiles(height, width, names) for width, names in families.items() for height in sorted(names)[::-1]]
    return min(candidates, key=cycles, default=None)


def choose_blocks(
    target: Target, tiles: Tiles, rows: int, columns: int, depth: int, outer_depth: int, is_packed_ahead: bool
) -> Blocks:
    """`outer_depth` is the extent of the reduction's outermost loop, which is what can be sliced.

    A slice of a panel stays in L2 while the rows pass it, beside the next slice, which is being prefetched. Where all
    the panels fit in L2, a task's rows stay near for all of them instead."""
    l2_elements = target.attrs.l2_bytes // 4
    fitting = (
        n for n in range(1, outer_depth) if outer_depth % n == 0 and depth // n * tiles.columns <= l2_elements // 4
    )
    slices = next(fitting, outer_depth)
    if depth // slices < 64:
        slices = 1
    wanted = _BLOCK_ROWS if is_packed_ahead and slices == 1 else _DEEP_BLOCK_ROWS
    tile_count = -(-max(rows, 1) // tiles.rows)
    block_count = max(round(rows / wanted), 1)
    return Blocks(-(-tile_count // block_count) * tiles.rows, slices, depth * columns > l2_elements // 2)
