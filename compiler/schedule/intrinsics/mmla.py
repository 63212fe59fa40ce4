"""Register tiles of Arm's matrix instructions, `smmla` and `bfmmla`, which do twice the work of `sdot` and `bfdot`:

    c[i, j] += a[i, k, g] * b[k, j, g]        for each g of a group of eight bytes

One instruction takes a group from each of two rows of `a` and of two columns of `b`, and adds to a 2 x 2 square:

    a     row i                   | row i + 1
    b     column j                | column j + 1
    sums  c[i, j], c[i, j + 1]    | c[i + 1, j], c[i + 1, j + 1]

The accumulators are rearranged into squares before the loop, and back into rows after it. A tile of 8 x 12 takes 24 of
the 32 registers for them, 6 for `b` and 1 for `a`. An odd last row is paired with itself.
"""

from functools import partial

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr
from compiler.ir.loops import LoopFunction
from compiler.ir.vector import Half, Joined, MatrixDot, VectorLoad
from compiler.schedule.intrinsics.registry import TensorIntrin
from compiler.schedule.intrinsics.tiles import DEPTH, register_family, step_cycles, widened

_FAMILIES = {("i8mm", "i8i8"): (DType.INT8, DType.INT32), ("bf16", "mmla"): (DType.UINT16, DType.FLOAT32)}
_LANES = 4
_MOST_ROWS = {3: 8, 2: 8}  # They go by the number of vectors across.


def register_mmla_tiles() -> None:
    for (key, name), (operand, total) in _FAMILIES.items():
        register_family(key, name, _LANES, _MOST_ROWS, partial(_tile, key, operand, total))


def _tile(key: str, operand: DType, total: DType, rows: int, vectors: int) -> TensorIntrin:
    group, columns = 8 // operand.bytes, vectors * _LANES
    a, b = Buffer("a", operand, (rows, DEPTH, group)), Buffer("b", operand, (DEPTH, columns, group))
    c, plain = Buffer("c", total, (rows, columns)), Builder()
    with plain.loop("k", DEPTH) as k, plain.loops("i", [rows, columns, group]) as (i, j, g):
        plain.store(c[i, j], c[i, j] + widened(a[i, k, g], total) * widened(b[k, j, g], total))

    fast, pairs = Builder(), [(i, min(i + 1, rows - 1)) for i in range(0, rows, 2)]
    sums = {}
    for i, below in pairs:
        for j in range(0, columns, _LANES):
            left, right = _transposed(VectorLoad(c[i, j], _LANES), VectorLoad(c[below, j], _LANES))
            sums[i, j], sums[i, j + 2] = fast.local(f"c{i}_{j}", left), fast.local(f"c{i}_{j + 2}", right)
    with fast.loop("k", DEPTH) as k:
        across = {j: fast.local(f"b{j}", VectorLoad(b[k, j, 0], 2 * group)) for j in range(0, columns, 2)}
        for i, below in pairs:
            down = fast.local(f"a{i}", Joined(VectorLoad(a[i, k, 0], group), VectorLoad(a[below, k, 0], group)))
            for j, both in across.items():
                fast.assign(sums[i, j], MatrixDot(sums[i, j], down, both))
    for i, _ in pairs:
        for j in range(0, columns, _LANES):
            for row, vector in zip(range(i, rows), _transposed(sums[i, j], sums[i, j + 2])):
                fast.store(c[row, j], vector)

    # Joining two rows takes a vector unit for as long as a multiplication does.
    cycles = step_cycles(len(pairs), columns // 2) + len(pairs) / 2
    return TensorIntrin(LoopFunction("tile", (c,), plain.body), LoopFunction("tile", (c,), fast.body), key, cycles)


def _transposed(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Turns four columns of two rows into two squares, or the squares back into the rows."""
    return Joined(Half(x, 0), Half(y, 0)), Joined(Half(x, 1), Half(y, 1))
