"""The two parts of a contraction's config: its register tile, and the blocks in which tasks go through it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from compiler.ir import sizes
from compiler.ir.expr import Check, Load
from compiler.ir.traverse import find
from compiler.lower.contraction import Contraction
from compiler.schedule.common.builder import is_constant
from compiler.schedule.intrinsics import get

FEWEST_ROWS_TO_PACK = 4


class Tile(NamedTuple):
    """A register tile, each step of which sums `group` terms. `intrinsics` has a name or None for each row count.

    A count may have a taller intrinsic, which then computes the last row several times over. If the last panel has few
    columns, a narrower tile may take it."""

    rows: int
    columns: int
    group: int
    intrinsics: tuple[str | None, ...]
    for_last_panel: Tile | None = None

    @property
    def terms(self) -> int:
        """How many terms must stay together when K is cut up. A matrix instruction takes several groups at once."""
        return max((get(name).terms for name in self.intrinsics if name), default=self.group)

    def height(self, rows: int) -> int:
        """How many rows are computed when so many are wanted."""
        name = self.intrinsics[rows]
        return min(sizes.largest(get(name).result.shape[0]), self.rows) if name else rows

    def __repr__(self) -> str:
        return self.intrinsics[-1] or f"{self.rows}x{self.columns}"


@dataclass(frozen=True)
class Blocks:
    """A task computes this many `rows` of one panel, and goes through K in `splits`.

    If `b` `is_packed`, it is stored in panels before the kernel runs. If it `is_staged`, each task first copies its
    panel into scratch memory, and widens it on the way. With neither, `b` is read where it lies.

    With `panels_outermost`, the tasks take a `band` of blocks through every panel before they start on the next band,
    so that its rows stay in the cache. Without a band, they take all the blocks.

    With `batches_inside`, a task takes its rows through the whole of the last batch axis, as through the narrow groups
    of a convolution."""

    rows: int
    splits: int
    panels_outermost: bool
    is_packed: bool
    is_staged: bool
    band: int | None = None
    batches_inside: bool = False


def is_widened(c: Contraction, tile: Tile) -> bool:
    """Whether `b` is computed from narrow weights, which are packed as they are and widened by the kernel."""
    is_narrow = any(load.dtype.bytes < c.b.dtype.bytes for load in find(c.b, Load)) or bool(find(c.b, Check))
    return tile.group == 1 and c.b.dtype.is_float and is_constant(c.b) and is_narrow
