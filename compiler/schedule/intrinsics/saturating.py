"""Register tiles of x86's dot product of bytes from before VNNI. It adds pairs of products in 16 bits, and saturates.

Their descriptions widen `b` by a cast that promises safe weights, so they match no other loops. `algorithms.spills`
makes that promise. A second instruction widens the pairs, and a third adds them to the accumulators:

    pairs     c += widen(a[0] * b[0])                      3 instructions for 4 terms
    quads     c += widen(a[0] * b[0] + a[1] * b[1])        5 instructions for 8 terms

Beside the accumulators and a row of `b`, pairs take three more registers, and quads four. Spills take the tile of
pairs that is one vector wide, so that must be as tall as any other.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, cast, const
from compiler.ir.loops import LoopFunction
from compiler.ir.vector import Dot, Repeated, VectorLoad, broadcast
from compiler.lower.algorithms.spills import GROUP, SAFE_CASTS
from compiler.schedule.intrinsics.registry import TensorIntrin
from compiler.schedule.intrinsics.tiles import DEPTH, in_registers, register_family, step_cycles


class _Family(NamedTuple):
    """`steps` are added in 16 bits. `most_rows` is by the number of vectors across. `instructions` is the time for one
    vector of sums, as a number of multiply-adds: AVX2 has three ports for these instructions, and AVX-512 two."""

    key: str
    name: str
    lanes: int
    steps: int
    most_rows: dict[int, int]
    instructions: float


_FAMILIES = (
    _Family("avx512", "pairs", 16, 1, {4: 6, 2: 6, 1: 6}, 3),
    _Family("avx512", "quads", 16, 2, {4: 5, 2: 6}, 5),
    _Family("avx2", "pairs", 8, 1, {2: 5, 1: 5}, 2),
    _Family("avx2", "quads", 8, 2, {2: 4, 1: 5}, 10 / 3),
)


def register_saturating_tiles() -> None:
    for family in _FAMILIES:
        register_family(family.key, family.name, family.lanes, family.most_rows, partial(_tile, family))


def _tile(family: _Family, rows: int, vectors: int) -> TensorIntrin:
    lanes, steps, columns = family.lanes, family.steps, vectors * family.lanes
    a = Buffer("a", DType.UINT8, (rows, DEPTH, steps, GROUP))
    b = Buffer("b", DType.INT8, (DEPTH, steps, columns, GROUP))
    c = Buffer("c", DType.INT32, (rows, columns))

    plain = Builder()
    with plain.loop("k", DEPTH) as k, plain.loops("i", [steps, rows, columns, GROUP]) as (step, i, j, g):
        plain.store(c[i, j], c[i, j] + cast(a[i, k, step, g], c.dtype) * SAFE_CASTS[steps](b[k, step, j, g], c.dtype))

    def add_products(total: Expr, groups: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        narrow, ones = (broadcast(const(number, DType.INT16), 2 * lanes) for number in (0, 1))
        for x, w in zip(groups, weights):
            narrow = Dot(narrow, x, w)
        return Dot(total, narrow, ones)

    implementation = in_registers(
        c,
        lanes,
        of_a=lambda i, k: [Repeated(VectorLoad(a[i, k, n, 0], GROUP), lanes) for n in range(steps)],
        of_b=lambda k, j: [VectorLoad(b[k, n, j, 0], lanes * GROUP) for n in range(steps)],
        step=add_products,
    )
    description = LoopFunction("tile", (c,), plain.body)
    return TensorIntrin(description, implementation, family.key, step_cycles(rows, vectors) * family.instructions)
