"""Convolutions. The transposed, deformable and integer kinds all reach the backend as `convolved`."""

from dataclasses import dataclass

from compiler.ir.expr import Buffer, Expr
from compiler.ir.sizes import Shape
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import fixed, require_equal, require_shape, show
from compiler.ops.products import Factor
from compiler.ops.registry import operator
from compiler.ops.window import PerAxis, Window, make_window


@dataclass(frozen=True, kw_only=True)
class ConvOptions:
    auto_pad: str = "NOTSET"
    dilations: PerAxis = None
    group: int = 1
    kernel_shape: PerAxis = None
    pads: PerAxis = None
    strides: PerAxis = None

    def kernel(self, w: Buffer) -> Shape:
        if self.kernel_shape:
            require_shape(w, [*w.shape[:2], *self.kernel_shape], f"by kernel_shape {show(self.kernel_shape)}, W")
        return w.shape[2:]

    def window(self, x: Buffer, w: Buffer) -> Window:
        return make_window(x, self.kernel(w), self.strides, self.dilations, self.pads, self.auto_pad)


def convolved(
    x: Shape, w: Shape, window: Window, group: int, padded: Factor, weight: Factor, b: Buffer | None
) -> Buffer:
    """Convolves an image of shape `x` with filters of shape `w`. `padded` reads the image, including its padding."""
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


@operator("Conv")
def conv(x: Buffer, w: Buffer, b: Buffer | None = None, *, options: ConvOptions) -> Buffer:
    window = options.window(x, w)
    padded = window.padded(x)
    return convolved(x.shape, w.shape, window, options.group, lambda i: padded[i], lambda i: w[i], b)
