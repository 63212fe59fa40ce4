"""Register tiles: `c[i, j] += a[i, k] * b[k, j]`, with all of `c` held in vector registers while `k` runs.

A step loads a row of `b` as vectors, and multiplies it by each row's element of `a`, broadcast. So a tile of `rows`
by `vectors` takes `rows * vectors + vectors + 1` registers:

    AVX-512, 32 registers      6 x 4 takes 29     8 x 3 takes 28     14 x 2 takes 31     14 x 1
    AVX2, 16 registers         4 x 3 takes 16     6 x 2 takes 15     12 x 1
    NEON, 32 registers         6 x 4 takes 29     8 x 3 takes 28     12 x 2 takes 27     12 x 1
    128 bits, 16 registers     3 x 3 takes 14     5 x 2 takes 14      8 x 1     (one more, for the product, without FMA)

Each comes with every smaller number of rows too, for remainders.

On a device a tile belongs to one thread, and its registers are scalars. It may have 255, and 8 x 8 takes 80.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Bfloat, Buffer, Expr, cast
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim, Size, largest
from compiler.ir.vector import Splat, VectorLoad
from compiler.schedule.intrinsics.registry import Deferred, TensorIntrin, register

# For each target key: the bytes of a vector, and the most rows for each number of vectors.
_TILES = {
    "avx512": (64, {4: 6, 3: 8, 2: 14, 1: 14}),
    "avx2": (32, {3: 4, 2: 6, 1: 12}),
    "cpu": (16, {3: 3, 2: 5, 1: 8}),
    "neon": (16, {4: 6, 3: 8, 2: 12, 1: 12}),
}
_THREAD_TILES = [(1, 1), (1, 4), (2, 2), (2, 4), (4, 1), (4, 4), (8, 4), (8, 8)]

DEPTH = Dim("depth", 0, 1 << 30, 256)


def register_tiles() -> None:
    for key, (vector_bytes, most_rows) in _TILES.items():
        lanes = vector_bytes // DType.FLOAT32.bytes
        register_family(key, "f32", lanes, most_rows, partial(vector_tile, DType.FLOAT32, lanes=lanes, key=key))
    for rows, columns in _THREAD_TILES:
        register(f"gpu.f32.{rows}x{columns}", Deferred("gpu", partial(thread_tile, DType.FLOAT32, rows, columns)))


def register_family(
    key: str, name: str, lanes: int, most_rows: Mapping[int, int], build: Callable[[int, int], TensorIntrin]
) -> None:
    """Registers `build(rows, vectors)` for each number of vectors in `most_rows`, and each height up to its limit."""
    for vectors, most in most_rows.items():
        for rows in range(1, most + 1):
            register(f"{key}.{name}.{rows}x{vectors * lanes}", Deferred(key, partial(build, rows, vectors)))


def vector_tile(dtype: DType, rows: int, vectors: int, lanes: int, key: str) -> TensorIntrin:
    a, b, c, description = _described(dtype, rows, vectors * lanes)
    implementation = in_registers(
        c,
        lanes,
        of_a=lambda i, k: [Splat(a[i, k], lanes)],
        of_b=lambda k, j: [VectorLoad(b[k, j], lanes)],
        step=lambda total, xs, ys: total + xs[0] * ys[0],
    )
    return TensorIntrin(description, implementation, key, step_cycles(rows, vectors))


def in_registers(
    c: Buffer,
    lanes: int,
    of_a: Callable[[Size, Size], Sequence[Expr]],
    of_b: Callable[[Size, Size], Sequence[Expr]],
    step: Callable[[Expr, Sequence[Expr], Sequence[Expr]], Expr],
) -> LoopFunction:
    """The loop over `k` of a tile whose accumulators `c` stay in vector registers.

    `of_a(i, k)` gives the vectors that a step loads for a row, and `of_b(k, j)` those for the columns from `j` on.
    `step` adds the products of the two to a vector of accumulators."""
    rows, columns = map(largest, c.shape)
    fast, starts = Builder(), range(0, columns, lanes)
    sums = {(i, j): fast.local(f"c{i}_{j}", VectorLoad(c[i, j], lanes)) for i in range(rows) for j in starts}
    with fast.loop("k", DEPTH) as k:
        across = {j: [fast.local(f"b{j}", vector) for vector in of_b(k, j)] for j in starts}
        for i in range(rows):
            down = [fast.local(f"a{i}", vector) for vector in of_a(i, k)]
            for j in starts:
                fast.assign(sums[i, j], step(sums[i, j], down, across[j]))
    for place, total in sums.items():
        fast.store(c[place], total)
    return LoopFunction("tile", (c,), fast.body)


def step_cycles(rows: int, vectors: int) -> float:
    """Two multiply-adds a cycle, each with a latency of four; `b` comes from L2, at a vector in two cycles. A load
    takes three quarters of a cycle, since some of the rows of `a` come from L2 too."""
    return max(rows * vectors / 2, 4, 2 * vectors, (rows + vectors) * 3 / 4) + (rows + vectors) / 10


def widened(x: Expr, total: DType) -> Expr:
    """A narrow factor in the type of the accumulators. That of a float product holds the bits of a bfloat16."""
    return Bfloat(x, total) if total.is_float else cast(x, total)


def thread_tile(dtype: DType, rows: int, columns: int) -> TensorIntrin:
    """`c` is the thread's own memory, which is registers already."""
    a, b, c, description = _described(dtype, rows, columns)
    fast = Builder()
    with fast.loop("k", DEPTH) as k:
        down, across = fast.allocate("down", dtype, [rows]), fast.allocate("across", dtype, [columns])
        with fast.loop("i", rows) as i:
            fast.store(down[i], a[i, k])
        with fast.loop("j", columns) as j:
            fast.store(across[j], b[k, j])
        with fast.loop("i", rows) as i, fast.loop("j", columns) as j:
            fast.store(c[i, j], c[i, j] + down[i] * across[j])

    # A warp issues one instruction a cycle. A load takes up to four elements, and four warps share the memory's port.
    loads = [min(extent, 4) for extent in (rows, columns) for _ in range(0, extent, 4)]
    cycles = max(rows * columns + len(loads), sum(4 * -(-width // 2) for width in loads))
    return TensorIntrin(description, LoopFunction("tile", (c,), fast.body), "gpu", cycles)


def _described(dtype: DType, rows: int, columns: int) -> tuple[Buffer, Buffer, Buffer, LoopFunction]:
    a, b = Buffer("a", dtype, (rows, DEPTH)), Buffer("b", dtype, (DEPTH, columns))
    c, plain = Buffer("c", dtype, (rows, columns)), Builder()
    with plain.loop("k", DEPTH) as k, plain.loop("i", rows) as i, plain.loop("j", columns) as j:
        plain.store(c[i, j], c[i, j] + a[i, k] * b[k, j])
    return a, b, c, LoopFunction("tile", (c,), plain.body)
