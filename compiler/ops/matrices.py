"""Operators that see the last two axes as a matrix: its diagonals and its determinant."""

from compiler.ir.expr import Buffer, Expr, cast, const, equal, index, same, select, trusted_index
from compiler.ir.sizes import Shape
from compiler.ir.tensor import compute, declare, procedure, require
from compiler.ops.common import dtype_of, require_equal, scalar_or, show
from compiler.ops.registry import operator


def _require_matrices(x: Buffer) -> None:
    require(x.rank >= 2, f"the operand must have at least two axes, but has shape {show(x.shape)}")


@operator("EyeLike", moves_data=True)
def eye_like(x: Buffer, *, dtype: int | None = None, k: int = 0) -> Buffer:
    require(x.rank == 2, f"the operand must be a matrix, but has shape {show(x.shape)}")
    return compute(x.shape, lambda i: cast(same(i[1] - i[0], k), x.dtype if dtype is None else dtype_of(dtype)))


@operator("Trilu", moves_data=True)
def triangle(x: Buffer, k: Buffer | None = None, *, upper: int = 1) -> Buffer:
    _require_matrices(x)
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
            best = b.local("best", index(k))
            best_row, remaining = trusted_index(best, order), order - 1 - k
            with b.loop("down", remaining) as down, b.when(abs(a[k + 1 + down, k]) > abs(a[best_row, k])):
                b.assign(best, k + 1 + down)
            with b.loop("column", order) as column:
                held = b.local("held", a[k, column])
                b.store(a[k, column], a[best_row, column])
                b.store(a[best_row, column], held)
            pivot = b.local("pivot", a[k, k])
            b.assign(product, product * select(equal(best, k), pivot, -pivot))
            with b.loop("down", remaining) as down:
                row = k + 1 + down
                factor = b.local("factor", a[row, k] / select(equal(pivot, 0), 1, pivot))
                with b.loop("across", remaining) as across:
                    b.store(a[row, k + 1 + across], a[row, k + 1 + across] - factor * a[k, k + 1 + across])
        b.store(y[matrix], product)
    return y
