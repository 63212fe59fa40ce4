"""Matrix products."""

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, cast
from compiler.ir.sizes import Shape
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import broadcast, broadcast_index, broadcast_shape, require_broadcasts_to, require_equal
from compiler.ops.registry import operator


@operator("MatMul")
def matmul(a: Buffer, b: Buffer) -> Buffer:
    """As in numpy: leading axes broadcast, and a vector operand leaves no axis in the result."""
    require(a.rank > 0 and b.rank > 0, "an operand of a matrix product cannot be a scalar")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    depth = a.shape[-1]
    require_equal(depth, b.shape[-2] if columns else b.shape[0], "the inner sizes of a matrix product")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])

    def element(i: Shape) -> Expr:
        outer, row, column = i[: len(batch)], i[len(batch) : len(batch) + len(rows)], i[len(batch) + len(rows) :]
        in_a, in_b = broadcast_index(a.shape[:-2], outer), broadcast_index(b.shape[:-2], outer)
        return reduce("add", [depth], lambda k: a[in_a + row + k] * b[in_b + k + column])

    return compute(batch + rows + columns, element)


@operator("Gemm")
def gemm(
    a: Buffer,
    b: Buffer,
    c: Buffer | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Buffer:
    require(a.rank == b.rank == 2, f"both factors must be matrices, but have ranks {a.rank} and {b.rank}")
    a_order, b_order = -1 if transA else 1, -1 if transB else 1
    (rows, depth), (b_depth, columns) = a.shape[::a_order], b.shape[::b_order]
    require_equal(depth, b_depth, "the inner sizes of a matrix product")
    if c:
        require_broadcasts_to(c, [rows, columns], "C")

    def scaled(value: Expr, factor: float) -> Expr:
        return value * factor if value.dtype.is_float or factor == 1 else cast(value, DType.FLOAT64) * factor

    def element(i: Shape) -> Expr:
        total = reduce("add", [depth], lambda k: a[(i[0], k[0])[::a_order]] * b[(k[0], i[1])[::b_order]])
        product = cast(scaled(total, alpha), a.dtype)
        return product + cast(scaled(broadcast(c, i), beta), a.dtype) if c and beta != 0 else product

    return compute([rows, columns], element)
