"""Operators that see the last two axes as a matrix: its diagonals, its determinant and its inverse."""

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, cast, const, equal, index, same, select, trusted_index
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, declare, procedure, require
from compiler.ops.common import FLOATS, dtype_of, require_dtype, require_equal, scalar_or, show
from compiler.ops.registry import operator


def _require_matrices(x: Buffer) -> None:
    require(x.rank >= 2, f"the operand must have at least two axes, but has shape {show(x.shape)}")


@operator("EyeLike", moves_data=True)
def eye_like(x: Buffer, *, dtype: int | None = None, k: int = 0) -> Buffer:
    require(x.rank == 2, f"the operand must be a matrix, but has shape {show(x.shape)}")
    return compute(x.shape, lambda i: cast(same(i[1] - i[0], k), x.dtype if dtype is None else dtype_of(dtype)))


@operator("Trilu", moves_data=True)
@operator("com.microsoft.Trilu", moves_data=True)
def triangle(x: Buffer, k: Buffer | None = None, *, upper: int = 1) -> Buffer:
    _require_matrices(x)
    require_dtype("k", [DType.INT64], k)
    last = scalar_or(k, index(0))

    def element(i: Shape) -> Expr:
        diagonal = index(i[-1] - i[-2])
        return select(diagonal >= last if upper else diagonal <= last, x[i], 0)

    return compute(x.shape, element)


@operator("Det")
def determinant(x: Buffer) -> Buffer:
    """Multiplies the pivots of Gaussian elimination with partial pivoting."""
    _require_matrices(x)
    *batch, rows, order = x.shape
    require_equal(rows, order, "the numbers of rows and columns")
    y = declare(x.dtype, batch)

    with procedure(y) as b, b.tasks("matrix", batch) as matrix:
        a, product = b.allocate("a", x.dtype, [order, order]), b.local("product", const(1, x.dtype))
        with b.loops("i", a.shape) as i:
            b.store(a[i], x[matrix + i])
        with b.loop("k", order) as k:
            best, remaining = _swap_in_pivot(b, a, k), order - 1 - k
            pivot = b.local("pivot", a[k, k])
            b.assign(product, product * select(equal(best, k), pivot, -pivot))
            with b.loop("down", remaining) as down:
                row = k + 1 + down
                factor = b.local("factor", a[row, k] / select(equal(pivot, 0), 1, pivot))
                with b.loop("across", remaining) as across:
                    b.store(a[row, k + 1 + across], a[row, k + 1 + across] - factor * a[k, k + 1 + across])
        b.store(y[matrix], product)
    return y


@operator("com.microsoft.Inverse")
def inverse(x: Buffer) -> Buffer:
    """Gauss-Jordan elimination turns `[x | I]` into `[I | y]`. A singular matrix gives infinities and NaN."""
    _require_matrices(x)
    require_dtype("the operand", FLOATS, x)
    *batch, rows, order = x.shape
    require_equal(rows, order, "the numbers of rows and columns")
    y = declare(x.dtype, x.shape)

    with procedure(y) as b, b.tasks("matrix", batch) as matrix:
        a = b.allocate("a", x.dtype, [order, 2 * order])
        with b.loops("i", [order, order]) as i:
            b.store(a[i], x[matrix + i])
            b.store(a[i[0], order + i[1]], cast(same(*i), x.dtype))
        with b.loop("k", order) as k:
            _swap_in_pivot(b, a, k)
            pivot = b.local("pivot", a[k, k])
            with b.loop("column", 2 * order) as column:
                b.store(a[k, column], a[k, column] / pivot)
            with b.loop("row", order) as row, b.when(~same(row, k)):
                factor = b.local("factor", a[row, k])
                with b.loop("column", 2 * order) as column:
                    b.store(a[row, column], a[row, column] - factor * a[k, column])
        with b.loops("i", [order, order]) as i:
            b.store(y[matrix + i], a[i[0], order + i[1]])
    return y


def _swap_in_pivot(b: Builder, a: Buffer, k: Size) -> Expr:
    """Swaps row `k` with the row, from `k` on, whose element in column `k` is largest. Returns that row's number."""
    rows, columns = a.shape
    best = b.local("best", index(k))
    best_row = trusted_index(best, rows)
    with b.loop("down", rows - 1 - k) as down, b.when(abs(a[k + 1 + down, k]) > abs(a[best_row, k])):
        b.assign(best, k + 1 + down)
    with b.loop("column", columns) as column:
        held = b.local("held", a[k, column])
        b.store(a[k, column], a[best_row, column])
        b.store(a[best_row, column], held)
    return best
