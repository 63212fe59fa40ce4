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

_MANY_TAPS = 32  # A shorter window keeps its fixed length over an image of varying size, and so can be unrolled.

PerAxis = Sequence[int] | None


@dataclass(frozen=True)
class Window:
    """`before` and `after` are the padding of each axis. With `ceil_mode`, the last window may reach beyond it."""

    kernel: Shape
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape
    output: Shape

    def padded_position(self, at: Sequence[Size], tap: Sequence[Size]) -> Shape:
        """Returns where `tap` of the window for output `at` lies, counted from the start of the padding."""
        return tuple(o * s + k * d for o, k, s, d in zip(at, tap, self.strides, self.dilations))

    def position(self, at: Sequence[Size], tap: Sequence[Size]) -> Shape:
        return tuple(p - pad for p, pad in zip(self.padded_position(at, tap), self.before))

    def read(self, x: Buffer, outer: Shape, at: Shape, tap: Shape, fill: Operand = 0) -> Expr:
        """Reads `tap` of the window for output `at`, in the batch and channel `outer`. The padding holds `fill`."""
        return _read(x, outer, self.position(at, tap), fill)

    def taps_within(self, x: Buffer) -> Shape:
        """The window without the last taps of each axis, as far as those lie beyond `x` for every output.

        PyTorch's exporters write some global pools as a window that is far larger than the image."""
        reaches = (sizes.ceil_divide(n + pad, step) for n, pad, step in zip(x.shape[2:], self.before, self.dilations))
        return tuple(
            sizes.least(taps, reach) if isinstance(reach, int) or sizes.largest(taps) > _MANY_TAPS else taps
            for taps, reach in zip(self.kernel, reaches)
        )

    def padded(self, x: Buffer, fill: Operand = 0) -> Buffer:
        if all(pad == 0 for pad in self.before + self.after):
            return x
        shape = [*x.shape[:2], *map(sizes.total, zip(x.shape[2:], self.before, self.after))]
        return compute(shape, lambda i: _read(x, i[:2], [p - q for p, q in zip(i[2:], self.before)], fill))


def _read(x: Buffer, outer: Shape, position: Sequence[Size], fill: Operand) -> Expr:
    return guard(inside(position, x.shape[2:]), x[(*outer, *position)], fill)


def per_axis(name: str, values: PerAxis, count: int, default: int) -> Sequence[int]:
    """Checks an attribute that has `count` entries, or supplies it. `default` is also the lowest value allowed."""
    values = values or [default] * count
    require(len(values) == count, f"{name} {show(values)} must have {count} entries")
    require(min(values) >= default, f"{name} {show(values)} must be at least {default}")
    return values


def make_window(
    x: Buffer, kernel: Sequence[Size], strides: PerAxis, dilations: PerAxis, pads: PerAxis, auto_pad: str, ceil: int = 0
) -> Window:
    rank = len(kernel)
    fits = x.rank == rank + 2 > 2
    require(fits, f"a window of shape {show(kernel)} does not fit an operand of shape {show(x.shape)}")
    require(all(sizes.bounds(taps)[1] > 0 for taps in kernel), f"the window {show(kernel)} is empty")
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    explicit = one_of("auto_pad", auto_pad or "NOTSET", AUTO_PADS) == "NOTSET"
    pads = per_axis("pads", pads if explicit else None, 2 * rank, 0)

    axes: list[tuple[Size, Size, Size]] = []
    for axis, (extent, taps, stride, dilation) in enumerate(zip(x.shape[2:], kernel, strides, dilations)):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = sizes.ceil_divide(extent, stride)
            padding = sizes.greatest((count - 1) * stride + span - extent, 0)
            low = padding // 2 if auto_pad == "SAME_UPPER" else (padding + 1) // 2
            axes.append((low, padding - low, count))
            continue
        low, high = pads[axis], pads[rank + axis]
        room = extent + low + high - span
        count = room // stride + 1
        if ceil:  # With `ceil_mode`, a window may hang over the end, but never start beyond the data.
            count = sizes.least(sizes.ceil_divide(room, stride) + 1, sizes.ceil_divide(extent + low, stride))
        require(non_negative(count), f"a window that spans {span} does not fit in {extent + low + high} elements")
        axes.append((low, high, count))
    before, after, output = zip(*axes)
    return Window(tuple(kernel), strides, dilations, before, after, output)


def channels_first(define: Callable[[Buffer], Buffer], x: Buffer) -> Buffer:
    """Applies `define`, which expects channels first, to a channels-last `x`, and returns a channels-last result."""
    require(x.rank > 2, f"an image needs at least 3 axes, but has shape {show(x.shape)}")
    y = define(transpose(x, perm=[0, x.rank - 1, *range(1, x.rank - 1)]))
    return transpose(y, perm=[0, *range(2, y.rank), 1])
