"""Tiles for Intel's AMX, which has eight registers of 16 rows by 64 bytes, and multiplies two of them at once.

    c[i, j] += a[i, k, word, g] * b[k, word, j, g]        for 16 words of four bytes

`b` lies as it does for AVX-512's dot products, so their tiles can take the last few rows of the same panel. A tile of
32 x 32 uses all the registers, and each one that it loads serves two products:

              tmm6  tmm7      b
        tmm4  tmm0  tmm1
        tmm5  tmm2  tmm3
          a         c

A register is loaded from rows that are evenly spaced. Those of a convolution are not, so a **gathering** tile first
copies them side by side.

Each tile configures the registers as it starts, and releases them as it ends. So any thread may run it, beside any
other library that uses AMX, and no state is left for Linux to save. The runtime asks for Linux's permission.
"""

from functools import partial
from typing import NamedTuple

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Load, const
from compiler.ir.loops import Instruction, LoopFunction
from compiler.ir.vector import VectorLoad
from compiler.schedule.intrinsics.registry import Deferred, TensorIntrin, register
from compiler.schedule.intrinsics.tiles import DEPTH, widened

_SIDE = 16  # A register has this many rows, of this many words.
_COLUMNS = 2 * _SIDE
_C, _A, _B = 0, 4, 6  # Each operand's registers begin at these numbers.
_STATE_BYTES = 64 + 8 * 1024  # The plain C that stands in for the instructions keeps the registers in memory.

# AVX-512 takes 8 rows or fewer. Any other count that is missing here gets a taller gathering tile. That keeps the code
# for a ranged number of rows short.
_ROWS_IN_PLACE, _ROWS_GATHERED = (*range(9, 17), 32), (16, 32)

# These are cycles on Sapphire Rapids. The first five are from Intel's optimisation manual.
_CONFIGURE_AND_RELEASE = 204 + 13
_LOAD_AND_STORE = 8 + 16
_LOAD_LATENCY = 45
_PRODUCT_LATENCY = 52
_PRODUCT = 16
_COPY_ROW = 2
_FETCH_B = 64  # A step's 32 lines of `b` come from L2, at the rate that `step_cycles` assumes.
_MARGIN = 2  # No tile has been timed, so one is chosen only where those figures make it this much faster than AVX-512.


class _Format(NamedTuple):
    name: str
    instruction: str
    a: DType
    b: DType
    total: DType


_FORMATS = (
    _Format("u8i8", "tdpbusd", DType.UINT8, DType.INT8, DType.INT32),
    _Format("bf16", "tdpbf16ps", DType.UINT16, DType.UINT16, DType.FLOAT32),
)


def register_amx_tiles() -> None:
    for form in _FORMATS:
        for rows in _ROWS_IN_PLACE:
            register(f"amx.{form.name}.{rows}x{_COLUMNS}", Deferred("amx", partial(_tile, form, rows, gathers=False)))
        for rows in _ROWS_GATHERED:
            gathering = partial(_tile, form, rows, gathers=True)
            register(f"amx.{form.name}_gathering.{rows}x{_COLUMNS}", Deferred("amx", gathering))


def _tile(form: _Format, rows: int, *, gathers: bool) -> TensorIntrin:
    group = 4 // form.a.bytes
    a, b = Buffer("a", form.a, (rows, DEPTH, _SIDE, group)), Buffer("b", form.b, (DEPTH, _SIDE, _COLUMNS, group))
    c, plain = Buffer("c", form.total, (rows, _COLUMNS)), Builder()
    with plain.loop("k", DEPTH) as k, plain.loops("i", [_SIDE, rows, _COLUMNS, group]) as (word, i, j, g):
        plain.store(c[i, j], c[i, j] + widened(a[i, k, word, g], c.dtype) * widened(b[k, word, j, g], c.dtype))

    fast, upper, lower = Builder(), min(rows, _SIDE), max(rows - _SIDE, 0)
    tiles, halves = fast.allocate("tiles", DType.UINT8, [_STATE_BYTES])[0], range(2 if lower else 1)

    def issue(name: str, writes: tuple[Load, ...], reads: tuple[Load, ...], *numbers: int, width: int = 1) -> None:
        dtype = form.total if name == form.instruction else DType.UINT8
        fast.add(Instruction(name, dtype, writes, reads, tuple(const(n, DType.INT32) for n in numbers), width))

    def load(register: int, first: Load, second: Load) -> None:
        issue("tileloadd", (tiles,), (first, second), register, width=4 * _SIDE // first.dtype.bytes)

    sums = {_C + 2 * m + n: (c[m * _SIDE, n * _SIDE], c[m * _SIDE + 1, n * _SIDE]) for m in halves for n in (0, 1)}
    issue("ldtilecfg", (tiles,), (), upper, upper, lower, lower, upper, lower, _SIDE, _SIDE)
    for number, places in sums.items():
        load(number, *places)
    with fast.loop("k", DEPTH) as k:
        starts = [a[i, k, 0, 0] for i in range(rows)]
        if gathers:
            gathered = fast.allocate("gathered", form.a, [rows, _SIDE * group])
            for row, start in enumerate(starts):
                fast.store(gathered[row, 0], VectorLoad(start, _SIDE * group))
            starts = [gathered[row, 0] for row in range(rows)]
        for n in (0, 1):  # Each load comes just before its first product, so that it overlaps the product before.
            load(_B + n, b[k, 0, n * _SIDE, 0], b[k, 1, n * _SIDE, 0])
            for m in halves:
                if n == 0:
                    load(_A + m, starts[m * _SIDE], starts[m * _SIDE + 1])
                issue(form.instruction, (tiles,), (), _C + 2 * m + n, _A + m, _B + n)
    for number, places in sums.items():
        issue("tilestored", places, (tiles,), number, width=_SIDE)
    issue("tilerelease", (tiles,), ())

    # A load cannot take its rows from stores that are still under way, so the steps of a gathering tile do not overlap.
    latency = _LOAD_LATENCY + _PRODUCT_LATENCY
    step = rows * _COPY_ROW + latency + (len(sums) - 1) * _PRODUCT if gathers else max(len(sums) * _PRODUCT, _FETCH_B)
    setup = _CONFIGURE_AND_RELEASE + len(sums) * _LOAD_AND_STORE + latency
    description, implementation = (LoopFunction("tile", (c,), each.body) for each in (plain, fast))
    return TensorIntrin(description, implementation, "amx", _MARGIN * step, setup_cycles=_MARGIN * setup)
