"""Tiles for NVIDIA's tensor cores, which the 32 lanes of a warp compute together by `mma.sync`.

One instruction adds a 16 x 8 product to float32 sums. Lane `4 g + t` gives it words of the factors, and holds 4 sums:

    a0  row g       word t          b0  column g    word t          c0, c1  row g       columns 2 t, 2 t + 1
    a1  row g + 8   word t          b1  column g    word t + 4      c2, c3  row g + 8   columns 2 t, 2 t + 1
    a2  row g       word t + 4
    a3  row g + 8   word t + 4      The depth is 8 words: 8 values of tf32, or 16 of float16 or bfloat16.

A sum does not care how its terms are numbered, so long as both factors agree. So a lane passes the words `2 t` and
`2 t + 1` as its `t` and `t + 4`. They are neighbours, and one load fetches both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, cast
from compiler.ir.loops import Instruction, LoopFunction, Threads
from compiler.ir.sizes import Axis, Size
from compiler.schedule.intrinsics.registry import Deferred, TensorIntrin, register
from compiler.schedule.intrinsics.tiles import DEPTH
from compiler.spec import Precision

_TILES = [(16, 8), (16, 16), (16, 32), (32, 32), (32, 64)]  # The last takes 64 registers of sums, and 24 of words.


@dataclass(frozen=True)
class Lanes:
    """A grid of threads that share a tile's sums. It is repeated over the tile, and a thread takes pairs of columns."""

    down: int
    across: int

    @property
    def count(self) -> int:
        return self.down * self.across

    def element(self, lane: Size, i: Size, j: Size) -> tuple[Size, Size]:
        """The row and column in the tile of a lane's own sum `[i, j]`."""
        return i * self.down + lane // self.across, (j // 2 * self.across + lane % self.across) * 2 + j % 2

    def slot(self, row: Size, column: Size) -> tuple[Size, Size]:
        """The inverse of `element`: where the lane that holds this row and column keeps it."""
        return row // self.down, column // (2 * self.across) * 2 + column % 2


WARP = Lanes(8, 4)


@dataclass(frozen=True)
class WarpIntrin(TensorIntrin):
    """Its implementation is one `Threads` over a warp, and each lane touches only the sums that `WARP` gives it."""

    operand: DType
    depth: int
    """The number of terms in one step of the symbolic reduction."""
    rounds_to: Precision | None


@dataclass(frozen=True)
class _Format:
    """`word` is the helper that makes a word of `per_word` operands."""

    name: str
    operand: DType
    word: str
    per_word: int
    rounds_to: Precision | None


_FORMATS = [
    _Format("f16", DType.FLOAT16, "pair", 2, None),
    _Format("bf16", DType.FLOAT32, "bf16x2", 2, "bfloat16"),
    _Format("tf32", DType.FLOAT32, "tf32", 1, "tf32"),
]


def register_warp_tiles() -> None:
    for form in _FORMATS:
        for rows, columns in _TILES:
            register(f"sm_80.{form.name}.{rows}x{columns}", Deferred("sm_80", partial(_warp_tile, form, rows, columns)))


def _warp_tile(form: _Format, rows: int, columns: int) -> WarpIntrin:
    depth = 8 * form.per_word
    a, b = Buffer("a", form.operand, (rows, DEPTH, depth)), Buffer("b", form.operand, (DEPTH, depth, columns))
    c, plain = Buffer("c", DType.FLOAT32, (rows, columns)), Builder()
    with plain.loops("k", [DEPTH, depth]) as (k, d), plain.loop("i", rows) as i, plain.loop("j", columns) as j:
        plain.store(c[i, j], c[i, j] + cast(a[i, k, d], c.dtype) * cast(b[k, d, j], c.dtype))

    fast, lane = Builder(), Axis("lane", WARP.count)

    def words(name: str, extent: int, element: Callable[[Size, Size], Expr]) -> Buffer:
        """The lane's two words of every eighth row or column."""
        held = fast.allocate(name, DType.UINT32, [extent // 8, 2])
        with fast.loop("n", extent // 8) as n, fast.loop("word", 2) as word:
            first = (lane % 4 * 2 + word) * form.per_word
            values = tuple(element(n * 8 + lane // 4, first + offset) for offset in range(form.per_word))
            fast.add(Instruction(form.word, form.operand, (held[n, word],), values=values))
        return held

    with fast.loop("k", DEPTH) as k:
        down = words("down", rows, lambda i, d: a[i, k, d])
        across = words("across", columns, lambda j, d: b[k, d, j])
        with fast.loop("m", rows // 16) as m, fast.loop("n", columns // 8) as n:
            sums = tuple(c[WARP.element(lane, 2 * m + i, 2 * n + j)] for i in (0, 1) for j in (0, 1))
            factors = (*(down[2 * m + i, word] for word in (0, 1) for i in (0, 1)), across[n, 0], across[n, 1])
            fast.add(Instruction(f"m16n8k{depth}_{form.name}", c.dtype, sums, values=factors))

    # On an A100 the instruction takes 8 cycles, and each of four warps gets 32 bytes of shared memory in one.
    cycles = rows // 16 * (columns // 8) * 8 + (rows + columns) * depth * form.operand.bytes / 32
    description = LoopFunction("tile", (c,), plain.body)
    implementation = LoopFunction("tile", (c,), (Threads(lane, fast.body),))
    return WarpIntrin(description, implementation, "sm_80", cycles, form.operand, depth, form.rounds_to)
