"""Operators that read an image at coordinates that are data, and the grids that give such coordinates."""

from collections.abc import Sequence

from compiler.ir.expr import Buffer, Expr, apply, as_expr, cast, guard, minimum, same, trusted_index
from compiler.ir.guards import all_of
from compiler.ir.offsets import flatten
from compiler.ir.sizes import Shape, Size, greatest, product
from compiler.ir.tensor import Unsupported, compute, converted, require
from compiler.ops.common import elementwise, fixed, listed, one_of, require_shape, show, working_type
from compiler.ops.convolution import ConvOptions, conv
from compiler.ops.interpolation import LINEAR, Taps, cubic, index_of, interpolate, require_samples, taps_at
from compiler.ops.registry import operator


@operator("AffineGrid")
def affine_grid(theta: Buffer, *, size: Sequence[Size], align_corners: int = 0) -> Buffer:
    """The grid lists each point's coordinates from the last axis to the first, as GridSample expects."""
    require(len(listed(size)) in (4, 5), f"size {show(listed(size))} must have 4 or 5 entries")
    batch, _, *image = size
    rank = len(image)
    require_shape(theta, [batch, rank, rank + 1], "theta")

    def centre(at: Size, extent: Size) -> Expr:
        if align_corners:  # ONNX leaves open where a lone pixel lies. onnxruntime puts it at the far corner.
            return 1 - as_expr(2 * (extent - 1 - at), theta.dtype) / greatest(extent - 1, 1)
        return as_expr(2 * at + 1, theta.dtype) / extent - 1

    def element(i: Shape) -> Expr:
        n, *at, row = i
        point = reversed(list(map(centre, at, image)))
        return sum((theta[n, row, column] * value for column, value in enumerate(point)), theta[n, row, rank])

    return compute([batch, *image, rank], element)


@operator("GridSample", moves_data=True)
def grid_sample(
    x: Buffer, grid: Buffer, *, opset: int, align_corners: int = 0, mode: str | None = None, padding_mode: str = "zeros"
) -> Buffer:
    """From -1 to 1, the grid spans the image's outer edges or, with `align_corners`, its outer pixels' centres."""
    prefix = "bi" if opset < 20 else ""
    mode = one_of("mode", mode or f"{prefix}linear", ["nearest", f"{prefix}linear", f"{prefix}cubic"])
    zeros = one_of("padding_mode", padding_mode, ["zeros", "border", "reflection"]) == "zeros"
    image, points = x.shape[2:], (*x.shape[:1], *grid.shape[1:-1])
    require(grid.rank == x.rank > 2, f"a grid of shape {show(grid.shape)} does not fit an image of {show(x.shape)}")
    require_shape(grid, [*points, len(image)], "the grid")
    shape = [*x.shape[:2], *points[1:]]

    def coordinates(axis: int) -> Buffer:
        def element(i: Shape) -> Expr:
            along = cast(grid[(*i, len(image) - 1 - axis)], working_type(grid.dtype)) + 1
            return along / 2 * (image[axis] - 1) if align_corners else (along * image[axis] - 1) / 2

        return compute(points, element)

    def folded(position: Expr, extent: Size) -> Expr:
        return _reflected(position, extent, bool(align_corners)) if padding_mode == "reflection" else position

    def nearest(axis: int) -> Buffer:
        extent = image[axis]
        require_samples(product(points), extent)
        table = coordinates(axis)
        return elementwise(lambda at: index_of(folded(apply("rint", at), extent), extent, zeros=zeros), table)

    def picked(i: Shape) -> Expr:
        at = [table[(i[0], *i[2:])] for table in places]
        value = x[(*i[:2], *map(trusted_index, at, image))]
        return guard(all_of(place >= 0 for place in at), value, 0) if zeros else value

    if mode == "nearest":
        places = list(map(nearest, range(len(image))))
        return compute(shape, picked)
    if not x.dtype.is_float:
        raise Unsupported(f"mode is {mode!r}; an image of {x.dtype} takes only 'nearest'")
    if len(image) > (most := 8 if mode.endswith("linear") else 4):  # One expression holds a point's up to 256 taps.
        raise Unsupported(f"mode is {mode!r}, which takes an image of at most {most} axes, but it has {len(image)}")
    kernel = LINEAR if mode.endswith("linear") else cubic(-0.75)
    data = converted(x, working_type(x.dtype))

    def taps(axis: int) -> Taps:
        return taps_at(coordinates(axis), image[axis], kernel, zeros=zeros, fold=lambda at: folded(at, image[axis]))

    axes = list(map(taps, range(len(image))))
    return compute(shape, lambda i: cast(interpolate(axes, (i[0], *i[2:]), lambda at: data[i[:2] + at]), x.dtype))


def _reflected(position: Expr, extent: Size, align_corners: bool) -> Expr:
    """Reflects `position` back into the axis. The mirrors stand where the grid's coordinates are -1 and 1."""
    margin, period = (0, greatest(2 * extent - 2, 1)) if align_corners else (0.5, 2 * extent)
    phase = apply("rem", abs(position + margin), period)
    return minimum(phase, as_expr(period, phase.dtype) - phase) - margin


@operator("DeformConv")
def deform_conv(
    x: Buffer,
    w: Buffer,
    offset: Buffer,
    b: Buffer | None = None,
    mask: Buffer | None = None,
    *,
    options: ConvOptions,
    offset_group: int = 1,
) -> Buffer:
    """The windows are sampled and laid side by side as an image, over which a plain convolution strides."""
    window = options.window(x, w)
    kernel = [fixed(length, "the size of a filter") for length in window.kernel]
    batch, channels, *image = x.shape
    require(offset_group > 0, f"offset_group is {offset_group}; it must be positive")
    require(same(channels % offset_group, 0), f"{channels} channels do not divide into {offset_group} offset groups")
    require_shape(offset, [batch, offset_group * product(kernel) * len(kernel), *window.output], "the offsets")
    if mask:
        require_shape(mask, [batch, offset_group * product(kernel), *window.output], "the mask")
    tiled = [count * length for count, length in zip(window.output, kernel)]

    def locate(g: Size, place: Sequence[Size]) -> tuple[Shape, Shape, Size]:
        """Returns the window and the tap at `place` in the tiled image, and their channel of the mask."""
        at, tap = zip(*((p // length, p % length) for p, length in zip(place, kernel)))
        return at, tap, flatten((g, *tap), [offset_group, *kernel])

    def taps(axis: int) -> Taps:
        def coordinate(i: Shape) -> Expr:
            at, tap, channel = locate(i[1], i[2:])
            return offset[(i[0], channel * len(kernel) + axis, *at)] + window.position(at, tap)[axis]

        return taps_at(compute([batch, offset_group, *tiled], coordinate), image[axis], LINEAR, zeros=True)

    def sample(i: Shape) -> Expr:
        g = i[1] // (channels // offset_group)
        at, _, channel = locate(g, i[2:])
        value = interpolate(axes, (i[0], g, *i[2:]), lambda place: x[i[:2] + place])
        return value * mask[(i[0], channel, *at)] if mask else value

    axes = list(map(taps, range(len(kernel))))
    windows = compute([batch, channels, *tiled], sample)
    return conv(windows, w, b, options=ConvOptions(group=options.group, strides=kernel))
