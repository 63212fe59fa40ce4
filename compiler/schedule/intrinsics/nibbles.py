"""Register tiles of int8 activations times weights of 4 bits, which are unpacked in registers:

    c[i, j] += a[i, k, slot, step, g] * (b[k, step, j, g] >> 4 * slot & 15)

One `k` is 32 terms. A step loads four bytes of each column, and feeds their low and high halves to a dot product each.

x86 without VNNI has only an instruction that sums pairs into 16 bits. That is exact here, since a lane gets 16 products
for each `k`, and 16 * 15 * 128 is below 32,768. The lanes are widened once for each `k`.
"""

from functools import partial
from typing import NamedTuple

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Buffer, Expr, cast, const
from compiler.ir.fields import Field
from compiler.ir.loops import LoopFunction
from compiler.ir.vector import Dot, Repeated, Splat, VectorLoad
from compiler.schedule.intrinsics.registry import TensorIntrin
from compiler.schedule.intrinsics.tiles import DEPTH, register_family

STEPS, SLOTS, GROUP = 4, 2, 4


class Family(NamedTuple):
    """Its instruction takes the weights as `operand`, and adds to lanes of the type `total`."""

    key: str
    lanes: int
    vectors: int
    most_rows: int
    operand: DType
    total: DType


FAMILIES = (
    Family("avx512vnni", 16, 2, 8, DType.UINT8, DType.INT32),
    Family("avxvnni", 8, 2, 4, DType.UINT8, DType.INT32),
    Family("dotprod", 4, 4, 4, DType.INT8, DType.INT32),
    Family("avx512", 16, 2, 8, DType.UINT8, DType.INT16),
    Family("avx2", 8, 2, 4, DType.UINT8, DType.INT16),
)


def register_nibble_tiles() -> None:
    for family in FAMILIES:
        most_rows = {family.vectors: family.most_rows}
        register_family(family.key, "i8u4", family.lanes, most_rows, partial(_tile, family))


def _tile(family: Family, rows: int, vectors: int) -> TensorIntrin:
    lanes, columns, in_halves = family.lanes, vectors * family.lanes, family.total == DType.INT16
    a = Buffer("a", DType.INT8, (rows, DEPTH, SLOTS, STEPS, GROUP))
    b = Buffer("b", DType.UINT8, (DEPTH, STEPS, columns, GROUP))
    c, plain = Buffer("c", DType.INT32, (rows, columns)), Builder()
    with plain.loop("k", DEPTH) as k, plain.loops("i", [STEPS, rows, columns, SLOTS, GROUP]) as (step, i, j, slot, g):
        weight = Field(b[k, step, j, g], slot, 4).value
        plain.store(c[i, j], c[i, j] + cast(a[i, k, slot, step, g], c.dtype) * cast(weight, c.dtype))

    def halves(number: int) -> Expr:
        return Splat(const(number, DType.INT16), 2 * lanes)

    fast, starts = Builder(), range(0, columns, lanes)
    with fast.loop("k", DEPTH) as k:
        held = {(i, j): VectorLoad(c[i, j], lanes) for i in range(rows) for j in starts}
        sums = {(i, j): fast.local(f"c{i}_{j}", halves(0) if in_halves else old) for (i, j), old in held.items()}
        with fast.loop("step", STEPS) as step:
            for slot in range(SLOTS):
                unpacked = {j: _unpacked(VectorLoad(b[k, step, j, 0], lanes * GROUP), slot) for j in starts}
                across = {j: fast.local(f"b{j}", cast(weights, family.operand)) for j, weights in unpacked.items()}
                for i in range(rows):
                    members = fast.local(f"a{i}", Repeated(VectorLoad(a[i, k, slot, step, 0], GROUP), lanes))
                    for j in starts:
                        fast.assign(sums[i, j], Dot(sums[i, j], across[j], members))
        for place, total in sums.items():
            fast.store(c[place], Dot(held[place], total, halves(1)) if in_halves else total)

    description, implementation = (LoopFunction("tile", (c,), each.body) for each in (plain, fast))
    instructions = STEPS * vectors * (3 + SLOTS * rows * (2 if in_halves else 1))  # Unpacking takes three.
    return TensorIntrin(description, implementation, family.key, instructions / 2)


def _unpacked(bytes_: Expr, slot: int) -> Expr:
    shift, mask = (Splat(const(number, DType.UINT8), bytes_.lanes) for number in (4 * slot, 15))
    return Apply("and", (Apply("shift_right", (bytes_, shift)) if slot else bytes_, mask))
