"""Matrix products."""

from collections.abc import Callable
from dataclasses import dataclass

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, cast
from compiler.ir.sizes import Shape
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import broadcast, broadcast_index, broadcast_shape, require_broadcast, require_equal
from compiler.ops.registry import operator

Factor = Callable[[Shape], Expr]
"""Reads the element at an index of one side of a contraction."""


@dataclass(frozen=True, kw_only=True)
class GemmOptions:
    alpha: float = 1.0
    transA: int = 0
    transB: int = 0


def matrix_product(a: Shape, b: Shape, left: Factor, right: Factor) -> Buffer:
    """Multiplies factors of shapes `a` and `b`. As in numpy, leading axes broadcast, and a vector's axis vanishes."""
    require(len(a) > 0 and len(b) > 0, "an operand of a matrix product cannot be a scalar")
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    depth = a[-1]
    require_equal(depth, b[-2] if columns else b[0], "the inner sizes of a matrix product")
    batch = broadcast_shape(a[:-2], b[:-2])

    def element(i: Shape) -> Expr:
        outer, row, column = i[: len(batch)], i[len(batch) : len(batch) + len(rows)], i[len(batch) + len(rows) :]
        in_a, in_b = broadcast_index(a[:-2], outer), broadcast_index(b[:-2], outer)
        return reduce("add", [depth], lambda k: left(in_a + row + k) * right(in_b + k + column))

    return compute(batch + rows + columns, element)


@operator("MatMul")
def matmul(a: Buffer, b: Buffer) -> Buffer:
    return matrix_product(a.shape, b.shape, lambda i: a[i], lambda i: b[i])


@operator("Gemm")
def gemm(
    a: Buffer, b: Buffer, c: Buffer | None = None, *, opset: int = 13, options: GemmOptions, beta: float = 1.0
) -> Buffer:
    """Since opset 29, `a` may be a vector or a stack of matrices."""
    fits = b.rank == 2 and (a.rank == 2 or (a.rank > 0 and opset >= 29))
    require(fits, f"both factors must be matrices, but have ranks {a.rank} and {b.rank}")

    def of_a(i: Shape) -> Shape:
        return (*i[:-2], *reversed(i[-2:])) if options.transA else i

    def of_b(i: Shape) -> Shape:
        return i[::-1] if options.transB else i

    (*rows, depth), (b_depth, columns) = of_a(a.shape), of_b(b.shape)
    require_equal(depth, b_depth, "the inner sizes of a matrix product")
    if c:
        require_broadcast(c, [*rows, columns], "C")

    def scaled(value: Expr, factor: float) -> Expr:
        return value * factor if value.dtype.is_float or factor == 1 else cast(value, DType.FLOAT64) * factor

    def element(i: Shape) -> Expr:
        total = reduce("add", [depth], lambda k: a[of_a(i[:-1] + k)] * b[of_b(k + i[-1:])])
        product = cast(scaled(total, options.alpha), a.dtype)
        return product + cast(scaled(broadcast(c, i), beta), a.dtype) if c and beta != 0 else product

    return compute([*rows, columns], element)
