"""Hardmax, which joins the rows of Softmax to the choice of ArgMax."""

from compiler.ir.expr import Buffer, cast, equal
from compiler.ir.reductions import ARG_MAX
from compiler.ir.tensor import compute
from compiler.ops.common import broadcast
from compiler.ops.normalization import softmax_axes
from compiler.ops.reductions import position_among, position_of
from compiler.ops.registry import operator


@operator("Hardmax")
def hardmax(x: Buffer, *, opset: int, axis: int | None = None) -> Buffer:
    axes = softmax_axes(x.rank, axis, opset)
    first = position_of(ARG_MAX, x, axes)
    return compute(x.shape, lambda i: cast(equal(broadcast(first, i), position_among(x.shape, axes, i)), x.dtype))
