"""Register tiles of float32 for products with fewer columns than a vector has lanes, such as an image's three colours.

    c[i, j] += a[i, k, g] * b[k, j, g]        for each g of the group

Each column gets a lane for each of a group of neighbouring terms, so that no lane idles:

    a    g0 g1 g2 g3 | g0 g1 g2 g3 | ...      one load, repeated
    b    column 0    | column 1    | ...

The lanes of each column are added up once, after the last step.
"""

from functools import partial

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, const
from compiler.ir.loops import LoopFunction
from compiler.ir.vector import Joined, PairSums, Splat, VectorLoad
from compiler.schedule.intrinsics.registry import Deferred, TensorIntrin, register
from compiler.schedule.intrinsics.tiles import DEPTH, step_cycles

# For each target key: the lanes of a vector, and the numbers of rows for each number of vectors across.
_TILES = {
    "avx512": (16, {1: (2, 8), 2: (2, 8)}),
    "avx2": (8, {1: (2, 8), 2: (2, 6)}),
    "neon": (4, {2: (2, 8)}),
}
MOST_NARROW_COLUMNS = 8
_CYCLES_TO_ADD_LANES = 4  # For each vector of sums, with the narrow stores that follow.


def register_narrow_tiles() -> None:
    for key, (lanes, heights) in _TILES.items():
        for columns in (each for each in (2, 4, MOST_NARROW_COLUMNS) if each < lanes):
            for vectors, rows in ((vectors, rows) for vectors, each in heights.items() for rows in each):
                group = vectors * lanes // columns
                build = partial(_narrow_tile, rows, columns, group, lanes, key)
                register(f"{key}.f32x{group}.{rows}x{columns}", Deferred(key, build))


def _narrow_tile(rows: int, columns: int, group: int, lanes: int, key: str) -> TensorIntrin:
    a, b = Buffer("a", DType.FLOAT32, (rows, DEPTH, group)), Buffer("b", DType.FLOAT32, (DEPTH, columns, group))
    c, plain = Buffer("c", DType.FLOAT32, (rows, columns)), Builder()
    with plain.loop("k", DEPTH) as k, plain.loops("i", [rows, columns, group]) as (i, j, g):
        plain.store(c[i, j], c[i, j] + a[i, k, g] * b[k, j, g])

    fast, starts = Builder(), range(0, columns, lanes // group)
    zero = Splat(const(0, c.dtype), lanes)
    sums = {(i, j): fast.local(f"c{i}_{j}", zero) for i in range(rows) for j in starts}
    with fast.loop("k", DEPTH) as k:
        across = {j: fast.local(f"b{j}", VectorLoad(b[k, j, 0], lanes)) for j in starts}
        for i in range(rows):
            members: Expr = VectorLoad(a[i, k, 0], group)
            while members.lanes < lanes:
                members = Joined(members, members)
            members = fast.local(f"a{i}", members)
            for j in starts:
                fast.assign(sums[i, j], sums[i, j] + members * across[j])
    for i in range(rows):
        total: Expr = sums[i, 0] if len(starts) == 1 else Joined(*(sums[i, j] for j in starts))
        while total.lanes > columns:
            total = PairSums(total)
        fast.store(c[i, 0], VectorLoad(c[i, 0], columns) + total)

    description, implementation = (LoopFunction("tile", (c,), each.body) for each in (plain, fast))
    setup = _CYCLES_TO_ADD_LANES * len(sums)
    return TensorIntrin(description, implementation, key, step_cycles(rows, len(starts)), setup_cycles=setup)
