"""Convolutions."""

from collections.abc import Sequence

from compiler.ir.expr import Buffer, Expr
from compiler.ir.sizes import Shape
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import fixed, require_equal, require_shape, show
from compiler.ops.registry import operator
from compiler.ops.window import sliding


@operator("Conv")
def conv(
    x: Buffer,
    w: Buffer,
    b: Buffer | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Buffer:
    window = sliding(x, w.shape[2:], strides, dilations, pads, auto_pad)
    filters, depth = fixed(w.shape[0], "the number of filters"), w.shape[1]
    require(group > 0 and filters % group == 0, f"{filters} filters do not divide into {group} groups")
    require_equal(x.shape[1], depth * group, "the operand's channels and those that the filters take")
    require_shape(
        w, [filters, depth, *(kernel_shape or window.kernel)], f"by kernel_shape {show(kernel_shape or [])}, W"
    )
    if b:
        require_shape(b, [filters], "the bias")
    padded = window.padded(x)

    def element(i: Shape) -> Expr:
        n, f, *at = i
        first = f // max(filters // group, 1) * depth

        def term(k: Shape) -> Expr:
            *tap, c = k
            return padded[(n, first + c, *window.padded_position(at, tap))] * w[(f, c, *tap)]

        total = reduce("add", [*window.kernel, depth], term)
        return total + b[f] if b else total

    return compute([x.shape[0], filters, *window.output], element)
