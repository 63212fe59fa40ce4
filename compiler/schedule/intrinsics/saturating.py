"""Register tiles of x86's dot product of bytes from before VNNI. It adds pairs of products in 16 bits, and saturates.

Their descriptions widen `b` by a cast that promises safe weights, so they match no other loops. `algorithms.spills`
makes that promise. A second instruction widens the pairs, and a third adds them to the accumulators:

    pairs     c += widen(a[0] * b[0])                      3 instructions for 4 terms
    quads     c += widen(a[0] * b[0] + a[1] * b[1])        5 instructions for 8 terms

Beside the accumulators and a row of `b`, pairs take three more registers, and quads four. Spills take the tile of
pairs that is one vector wide, so that must be as tall as any other.
"""

from typing import NamedTuple

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, cast, const
from compiler.ir.loops import LoopFunction
from compiler.ir.vector import Dot, Repeated, VectorLoad, broadcast
from compiler.lower.algorithms.spills import GROUP, SAFE_CASTS
from compiler.schedule.intrinsics.registry import TensorIntrin, register
from compiler.schedule.intrinsics.tiles import DEPTH, step_cycles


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
        for vectors, most in family.most_rows.items():
            for rows in range(1, most + 1):
                register(f"{family.key}.{family.name}.{rows}x{vectors * family.lanes}", _tile(family, rows, vectors))


def _tile(family: _Family, rows: int, vectors: int) -> TensorIntrin:
    lanes, steps, columns = family.lanes, family.steps, vectors * family.lanes
    a, b = (
        Buffer("a", DType.UINT8, (rows, DEPTH, steps, GROUP)),
        Buffer("b", DType.INT8, (DEPTH, steps, columns, GROUP)),
    )
    c = Buffer("c", DType.INT32, (rows, columns))

    plain = Builder()
    with plain.loop("k", DEPTH) as k, plain.loops("i", [steps, rows, columns, GROUP]) as (step, i, j, g):
        plain.store(c[i, j], c[i, j] + cast(a[i, k, step, g], c.dtype) * SAFE_CASTS[steps](b[k, step, j, g], c.dtype))

    fast, starts = Builder(), range(0, columns, lanes)
    zeros, ones = (broadcast(const(number, DType.INT16), 2 * lanes) for number in (0, 1))
    sums = {(i, j): fast.local(f"c{i}_{j}", VectorLoad(c[i, j], lanes)) for i in range(rows) for j in starts}
    with fast.loop("k", DEPTH) as k:
        across = {
            j: [fast.local(f"b{j}", VectorLoad(b[k, step, j, 0], lanes * GROUP)) for step in range(steps)]
            for j in starts
        }
        for i in range(rows):
            groups = [fast.local(f"a{i}", Repeated(VectorLoad(a[i, k, n, 0], GROUP), lanes)) for n in range(steps)]
            for j in starts:
                narrow = zeros
                for members, weights in zip(groups, across[j]):
                    narrow = Dot(narrow, members, weights)
                fast.assign(sums[i, j], Dot(sums[i, j], narrow, ones))
    for place, total in sums.items():
        fast.store(c[place], total)

    description, implementation = (LoopFunction("tile", (c,), each.body) for each in (plain, fast))
    return TensorIntrin(description, implementation, family.key, step_cycles(rows, vectors) * family.instructions)
