"""Convolutions. The transposed, deformable and integer kinds all reach the backend as `convolved`."""

from collections.abc import Sequence

from compiler.ir.expr import Buffer, Expr
from compiler.ir.sizes import Shape
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import fixed, require_equal, require_shape, show
from compiler.ops.products import Factor
from compiler.ops.registry import operator
from compiler.ops.window import Window, sliding


def convolved(
    x: Shape, w: Shape, window: Window, group: int, padded: Factor, weight: Factor, b: Buffer | None
) -> Buffer:
    """Of an operand and filters with these shapes. `padded` reads the operand with the window's padding round it."""
    filters, depth = fixed(w[0], "the number of filters"), w[1]
    require(group > 0 and filters % group == 0, f"{filters} filters do not divide into {group} groups")
    require_equal(x[1], depth * group, "the operand's channels and those that the filters take")
    if b:
        require_shape(b, [filters], "the bias")

    def element(i: Shape) -> Expr:
        n, f, *at = i
        first = f // max(filters // group, 1) * depth

        def term(k: Shape) -> Expr:
            *tap, c = k
            return padded((n, first + c, *window.padded_position(at, tap))) * weight((f, c, *tap))

        total = reduce("add", [*window.kernel, depth], term)
        return total + b[f] if b else total

    return compute([x[0], filters, *window.output], element)


def kernel_of(w: Buffer, kernel_shape: Sequence[int] | None) -> Shape:
    if kernel_shape:
        require_shape(w, [*w.shape[:2], *kernel_shape], f"by kernel_shape {show(kernel_shape)}, W")
    return w.shape[2:]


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
    window = sliding(x, kernel_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    padded = window.padded(x)
    return convolved(x.shape, w.shape, window, group, lambda i: padded[i], lambda i: w[i], b)
