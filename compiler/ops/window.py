"""The sliding window that convolutions and pools share. Its axes are those after the batch and the channel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Expr, Operand, guard, non_negative
from compiler.ir.guards import inside
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, require
from compiler.ops.common import one_of, show
from compiler.ops.shaping import transpose

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """`before` and `after` are the padding. With `ceil_mode`, the last window may reach further still."""

    kernel: Shape
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape
    output: Shape

    def padded_position(self, at: Sequence[Size], tap: Sequence[Size]) -> Shape:
        """Where a tap of the window for output `at` lies, counted from the start of the padding."""
        return tuple(o * stride + k * gap for o, k, stride, gap in zip(at, tap, self.strides, self.dilations))

    def position(self, at: Sequence[Size], tap: Sequence[Size]) -> Shape:
        return tuple(p - pad for p, pad in zip(self.padded_position(at, tap), self.before))

    def padded(self, x: Buffer, fill: Operand = 0) -> Buffer:
        """The operand with its border."""
        if all(pad == 0 for pad in self.before + self.after):
            return x
        shape = [extent + low + high for extent, low, high in zip(x.shape[2:], self.before, self.after)]
        return compute(
            [*x.shape[:2], *shape], lambda i: read(x, i[:2], [p - q for p, q in zip(i[2:], self.before)], fill)
        )


def read(x: Buffer, outer: Sequence[Size], position: Sequence[Size], outside: Operand) -> Expr:
    return guard(inside(position, x.shape[2:]), x[(*outer, *position)], outside)


def per_axis(name: str, values: Sequence[int] | None, count: int, default: int) -> Sequence[int]:
    """An attribute with one entry for each axis, none of them below the default."""
    values = values or [default] * count
    require(len(values) == count, f"{name} {show(values)} must have {count} entries")
    require(min(values) >= default, f"{name} {show(values)} must be at least {default}")
    return values


def sliding(
    x: Buffer,
    kernel: Sequence[Size],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> Window:
    rank = len(kernel)
    require(
        x.rank == rank + 2 > 2, f"a window of shape {show(kernel)} does not fit an operand of shape {show(x.shape)}"
    )
    require(all(sizes.bounds(taps)[1] > 0 for taps in kernel), f"the window {show(kernel)} is empty")
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    explicit = one_of("auto_pad", auto_pad or "NOTSET", AUTO_PADS) == "NOTSET"
    pads = per_axis("pads", pads if explicit else None, 2 * rank, 0)

    axes: list[tuple[Size, Size, Size]] = []
    for axis, (extent, taps, stride, gap) in enumerate(zip(x.shape[2:], kernel, strides, dilations)):
        span = (taps - 1) * gap + 1
        if auto_pad.startswith("SAME"):
            count = sizes.ceil_divide(extent, stride)
            padding = sizes.greatest((count - 1) * stride + span - extent, 0)
            low = padding // 2 if auto_pad == "SAME_UPPER" else (padding + 1) // 2
            axes.append((low, padding - low, count))
            continue
        low, high = pads[axis], pads[rank + axis]
        room = extent + low + high - span
        count = room // stride + 1
        if ceil_mode:  # A window may hang over the end, but never start beyond the data.
            count = sizes.least(sizes.ceil_divide(room, stride) + 1, sizes.ceil_divide(extent + low, stride))
        require(non_negative(count), f"a window that spans {span} does not fit in {extent + low + high} elements")
        axes.append((low, high, count))
    before, after, output = zip(*axes)
    return Window(tuple(kernel), strides, dilations, before, after, output)


def channels_first(define: Callable[[Buffer], Buffer], x: Buffer) -> Buffer:
    """Applies a definition to an operand whose channels are its last axis, as they then are in the result."""
    require(x.rank > 2, f"an image needs at least 3 axes, but has shape {show(x.shape)}")
    y = define(transpose(x, perm=[0, x.rank - 1, *range(1, x.rank - 1)]))
    return transpose(y, perm=[0, *range(2, y.rank), 1])
