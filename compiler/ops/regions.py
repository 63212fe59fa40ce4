"""Pools over regions of interest. How much of the image a bin covers is data, so these are plain loops.

They work on a channels-last copy: the loop over channels is then innermost and contiguous, and shares its coordinates.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, cast, const, index, maximum, same, select, trusted_index
from compiler.ir.guards import checked_index
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import declare, procedure, require
from compiler.ops.common import clamped, fixed, listed, one_of, require_dtype, require_integers, require_shape, show
from compiler.ops.interpolation import index_of, is_inside, require_samples
from compiler.ops.registry import operator
from compiler.ops.shaping import transpose


def _image_and_result(x: Buffer, rois: Buffer, columns: int, bins: Sequence[int]) -> tuple[Buffer, Buffer]:
    """Checks the operands, and returns the image with its channels last, and an unwritten result to match."""
    require(x.rank == 4, f"the image must have rank 4, but has shape {show(x.shape)}")
    require(len(bins) == 2 and min(bins) > 0, f"the bins {show(bins)} must be two positive numbers")
    require_shape(rois, [*(rois.shape[:1] or [1]), columns], "the regions")
    return transpose(x, perm=[0, 2, 3, 1]), declare(x.dtype, [rois.shape[0], *bins, x.shape[1]])


def _image_number(b: Builder, value: Expr, x: Buffer) -> Size:
    """Returns the region's checked batch index. A local forces the check even if the region covers nothing."""
    return trusted_index(b.local("n", index(checked_index(value, x.shape[0]))), x.shape[0])


def _fill(b: Builder, y: Buffer, at: Shape, value: Expr) -> None:
    with b.loop("c", y.shape[-1]) as c:
        b.store(y[(*at, c)], value)


def _held_index(b: Builder, name: str, value: Expr, limit: Size) -> Size:
    """Converts a whole float to an index or a loop's extent, clamped below `limit`, and holds it in a local."""
    return trusted_index(b.local(name, index_of(value, limit)), limit)


@dataclass(frozen=True)
class _Samples:
    """Along one axis, a bin has `count` samples, `step` apart. Only `visited` of them, from `first`, can matter."""

    start: Expr
    step: Expr
    count: Expr
    first: Expr
    visited: Size
    extent: Size

    @contextmanager
    def each(self, b: Builder) -> Iterator[list[tuple[Size, Expr]]]:
        """Loops over the samples and yields both neighbours with their weights, which are 0 far outside the image."""
        with b.loop("sample", self.visited) as n:
            at = b.local("at", self.start + (self.first + n + 0.5) * self.step)
            near = cast((at >= -1) & (at <= self.extent), at.dtype)
            within = clamped(at, 0, self.extent - 1)
            low = apply("floor", within)
            neighbours = (low, 1 - (within - low)), (low + 1, within - low)
            yield [(_held_index(b, "place", p, self.extent), b.local("weight", w * near)) for p, w in neighbours]


def _samples(b: Builder, start: Expr, length: Expr, ratio: int, extent: Size) -> _Samples:
    count = b.local("samples", const(ratio, length.dtype) if ratio else maximum(apply("ceil", length), 0))
    start, step = b.local("start", start), b.local("step", length / count)
    if ratio:
        return _Samples(start, step, count, const(0, length.dtype), ratio, extent)
    # These samples are over half a pixel apart, so however large the region, few can lie near the image.
    first = b.local("first", clamped(apply("floor", (-1 - start) / step) - 1, 0, count))
    return _Samples(start, step, count, first, _held_index(b, "count", count - first, 2 * extent + 9), extent)


@operator("RoiAlign")
def roi_align(
    x: Buffer,
    rois: Buffer,
    batch_indices: Buffer,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Buffer:
    """As ONNX has it, `max` is the largest weighted neighbour of any sample, and not the largest sample."""
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, ["half_pixel", "output_half_pixel"])
    half_pixel = coordinate_transformation_mode == "half_pixel" and opset >= 16
    is_mean = one_of("mode", mode, ["avg", "max"]) == "avg"
    require(sampling_ratio >= 0, f"sampling_ratio is {sampling_ratio}; it cannot be negative")
    bins = output_height, output_width
    image, y = _image_and_result(x, rois, 4, bins)
    require_shape(batch_indices, rois.shape[:1], "the batch indices")
    for extent in x.shape[2:]:
        require_samples(y.size, extent)

    with procedure(y) as b, b.tasks("bin", y.shape[:3]) as at:
        n = _image_number(b, batch_indices[at[0]], x)

        def along(axis: int) -> _Samples:
            start, end = (rois[at[0], corner - axis] * spatial_scale - (0.5 if half_pixel else 0) for corner in (1, 3))
            length = (end - start if half_pixel else maximum(end - start, 1)) / bins[axis]
            return _samples(b, start + length * at[1 + axis], length, sampling_ratio, x.shape[2 + axis])

        rows, columns = along(0), along(1)
        some = (rows.first < rows.count) & (columns.first < columns.count)
        _fill(b, y, at, const(0, x.dtype) if is_mean else select(some, const(x.dtype.lowest, x.dtype), 0))
        share = b.local("share", 1 / maximum(rows.count * columns.count, 1))
        with rows.each(b) as heights, columns.each(b) as widths, b.loop("c", x.shape[1]) as c:
            terms = [image[n, row, column, c] * (u * v) for row, u in heights for column, v in widths]
            total = y[(*at, c)]
            new = total + reduce(Expr.__add__, terms) * share if is_mean else reduce(maximum, [total, *terms])
            b.store(total, new)
    return transpose(y, perm=[0, 3, 1, 2])


@operator("MaxRoiPool")
def max_roi_pool(x: Buffer, rois: Buffer, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Buffer:
    """A region is a batch index and two inclusive corners. A bin outside the image gives 0."""
    image, y = _image_and_result(x, rois, 5, pooled_shape)

    def rounded(value: Expr) -> Expr:
        return select(value < 0, apply("ceil", value - 0.5), apply("floor", value + 0.5))

    with procedure(y) as b, b.tasks("bin", y.shape[:3]) as at:
        n = _image_number(b, rois[at[0], 0], x)

        def along(axis: int) -> tuple[Expr, Expr]:
            start, end = (rounded(rois[at[0], corner - axis] * spatial_scale) for corner in (2, 4))
            length, bin = maximum(end - start + 1, 1) / pooled_shape[axis], at[1 + axis]
            low, high = apply("floor", length * bin) + start, apply("ceil", length * (bin + 1)) + start
            first = b.local("first", index_of(low, x.shape[2 + axis] + 1))
            return first, b.local("count", maximum(index_of(high, x.shape[2 + axis] + 1) - first, 0))

        (top, height), (left, width) = along(0), along(1)
        _fill(b, y, at, select((height > 0) & (width > 0), const(x.dtype.lowest, x.dtype), 0))
        extents = [trusted_index(count, extent + 1) for count, extent in zip((height, width), x.shape[2:])]
        with b.loops("pixel", extents) as (down, across), b.loop("c", x.shape[1]) as c:
            pixel = image[n, trusted_index(top + down, x.shape[2]), trusted_index(left + across, x.shape[3]), c]
            b.store(y[(*at, c)], maximum(y[(*at, c)], pixel))
    return transpose(y, perm=[0, 3, 1, 2])


@operator("com.microsoft.CropAndResize", inputs=("x", "rois", "batch_indices", "crop_size"))
def crop_and_resize(
    x: Buffer,
    rois: Buffer,
    batch_indices: Buffer,
    *,
    crop_size: Sequence[Size],
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
    dtypes: Sequence[DType | None],
) -> Buffer:
    """A region is `[top, left, bottom, right]`, where 0 and 1 are the centres of the image's outer pixels."""
    require_dtype("the image and the regions", [DType.FLOAT32], x, rois)
    require_integers("the batch indices and crop_size", *dtypes[2:])
    bins = [fixed(count, "crop_size") for count in listed(crop_size)]
    image, y = _image_and_result(x, rois, 4, bins)
    require_shape(batch_indices, rois.shape[:1], "the batch indices")
    is_nearest = one_of("mode", mode, ["bilinear", "nearest"]) == "nearest"

    with procedure(y) as b, b.tasks("bin", y.shape[:3]) as at:
        n = _image_number(b, batch_indices[at[0]], x)

        def coordinate(axis: int) -> Expr:
            """The last point is computed from the region's end, so that rounding cannot push it out of the image."""
            start, end, last, steps = rois[at[0], axis], rois[at[0], axis + 2], x.shape[2 + axis] - 1, bins[axis] - 1
            if not steps:
                return (start + end) * 0.5 * last
            return select(
                same(at[1 + axis], steps), end * last, start * last + (end - start) * last / steps * at[1 + axis]
            )

        row, column = b.local("row", coordinate(0)), b.local("column", coordinate(1))
        _fill(b, y, at, const(extrapolation_value, x.dtype))
        with b.when(is_inside(row, x.shape[2]) & is_inside(column, x.shape[3])), b.loop("c", x.shape[1]) as c:

            def between(position: Expr, extent: Size, read: Callable[[Size], Expr]) -> Expr:
                def pixel(whole: Expr) -> Expr:
                    return read(trusted_index(index_of(whole, extent), extent))

                if is_nearest:
                    return pixel(apply("floor", position + 0.5))
                low = apply("floor", position)
                return pixel(low) + (pixel(apply("ceil", position)) - pixel(low)) * (position - low)

            value = between(row, x.shape[2], lambda h: between(column, x.shape[3], lambda w: image[n, h, w, c]))
            b.store(y[(*at, c)], value)
    return transpose(y, perm=[0, 3, 1, 2])
