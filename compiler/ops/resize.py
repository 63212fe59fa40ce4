"""Resize and Upsample.

Sizes and coordinates are worked out in float32, step by step as onnxruntime does. Exact fractions would choose another
nearest element for about one pair of sizes in fifty, and so give another image than the model was checked with.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold

from compiler.ir.dtypes import DType
from compiler.ir.expr import (
    Buffer,
    Const,
    Expr,
    Operand,
    apply,
    as_expr,
    cast,
    const,
    maximum,
    minimum,
    same,
    select,
    trusted_index,
)
from compiler.ir.guards import all_of
from compiler.ir.sizes import Shape, Size, bounds, ceil_divide, greatest, largest
from compiler.ir.tensor import Unsupported, compute, converted, new_dim, read_size, reduce, require
from compiler.ops.common import (
    axes_of,
    elementwise,
    listed,
    one_of,
    replaced,
    require_shape,
    show,
    working_type,
)
from compiler.ops.interpolation import (
    LINEAR,
    Kernel,
    Taps,
    blend,
    cubic,
    is_inside,
    place_of,
    require_samples,
    tap_position,
    taps_at,
)
from compiler.ops.registry import operator

_TIE = 1e-6  # A coordinate this near to halfway lies halfway, and was only rounded off it.

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "floor": lambda c: apply("floor", c),
    "ceil": lambda c: apply("ceil", c),
    "round_prefer_floor": lambda c: apply("floor", c) + cast(c - apply("floor", c) - 0.5 > _TIE, c.dtype),
    "round_prefer_ceil": lambda c: apply("floor", c) + cast(c - apply("floor", c) - 0.5 >= -_TIE, c.dtype),
}


def _float(value: Operand) -> Expr:
    return as_expr(value, DType.FLOAT32)


_ZERO, _ONE = _float(0), _float(1)


@dataclass(frozen=True)
class _Axis:
    """It goes from `old` elements to `new`. A scale that the model gives stands, even where that is not their ratio."""

    number: int
    old: Size
    new: Size
    scale: Expr
    start: Expr = _ZERO
    end: Expr = _ONE

    @property
    def repeats(self) -> int | None:
        """The scale, if it is a whole number."""
        times = self.new // self.old if self.old != 0 else None
        return times if isinstance(times, int) and times * self.old == self.new and times > 0 else None


def _half_pixel(at: Expr, axis: _Axis) -> Expr:
    return (at + 0.5) / axis.scale - 0.5


def _symmetric(at: Expr, axis: _Axis) -> Expr:
    offset = _float(axis.old) / 2 * (1 - _float(axis.new) / (axis.scale * axis.old))
    at, scale, offset = (cast(each, DType.FLOAT64) for each in (at, axis.scale, offset))
    return cast(offset + (at + 0.5) / scale - 0.5, DType.FLOAT32)


def _cropped(at: Expr, axis: _Axis) -> Expr:
    last = _float(axis.old - 1)
    along = axis.start * last + at * (axis.end - axis.start) * last / (axis.new - 1)
    return select(same(axis.new, 1), 0.5 * (axis.start + axis.end) * last, along)


_MAPPINGS: dict[str, Callable[[Expr, _Axis], Expr]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda at, axis: select(same(axis.new, 1), 0, _half_pixel(at, axis)),
    "align_corners": lambda at, axis: at * (axis.old - 1) / greatest(axis.new - 1, 1),
    "asymmetric": lambda at, axis: at / axis.scale,
    "tf_half_pixel_for_nn": lambda at, axis: (at + 0.5) / axis.scale,
    "tf_crop_and_resize": _cropped,
}

_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((f"{kind}half_pixel", f"round_prefer_{side}") for kind in ("", "pytorch_") for side in ("floor", "ceil")),
}
"""At a whole scale, these mappings and roundings repeat each element, and need no table."""


@operator("Upsample", moves_data=True)
def upsample(x: Buffer, *, scales: Sequence[float], mode: str = "nearest") -> Buffer:
    return resize(x, opset=10, scales=scales, mode=mode)


@operator("Resize", moves_data=True)
def resize(
    x: Buffer,
    roi: Buffer | None = None,
    *,
    opset: int,
    scales: Sequence[float] = (),
    sizes: Sequence[Size] = (),
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Buffer:
    """Before opset 11 the mapping was asymmetric, and the nearest element was rounded up only when shrinking."""
    mapping = one_of("coordinate_transformation_mode", coordinate_transformation_mode, _MAPPINGS)
    mapping = mapping if opset > 10 else "asymmetric"
    crops = mapping == "tf_crop_and_resize"
    along = axes_of(axes or range(x.rank), x.rank)
    resized = _axes(x, along, scales, sizes, keep_aspect_ratio_policy)
    if crops and roi and roi.size != 0:
        require_shape(roi, [2 * len(along)], "roi")
        ends = [cast(roi[n], DType.FLOAT32) for n in range(2 * len(along))]
        resized = [replace(axis, start=start, end=end) for axis, start, end in zip(resized, ends, ends[len(along) :])]
    else:
        resized = [axis for axis in resized if not (axis.scale is _ONE and axis.new == axis.old)]

    def coordinates(axis: _Axis) -> Buffer:
        return compute([axis.new], lambda i: _MAPPINGS[mapping](_float(i[0]), axis))

    def nearest(axis: _Axis) -> Callable[[Size], Size]:
        rounding = one_of("nearest_mode", nearest_mode, _ROUNDINGS) if opset > 10 else "floor"
        if opset <= 10 and scales[axis.number] < 1:
            rounding = "ceil"
        if (times := axis.repeats) and (mapping, rounding) in _REPEATING and (sizes or axis.scale is _float(times)):
            return lambda at: at // times
        require_samples(axis.new, axis.old)
        places = elementwise(lambda c: place_of(_ROUNDINGS[rounding](c), axis.old), coordinates(axis))
        return lambda at: trusted_index(places[at], axis.old)

    if one_of("mode", mode, ["nearest", "linear", "cubic"]) == "nearest":
        y = _picked(x, resized, list(map(nearest, resized)))
    elif x.dtype == DType.BOOL:
        raise Unsupported(f"mode is {mode!r}; booleans take only 'nearest'")
    else:
        kernel = LINEAR if mode == "linear" else cubic(cubic_coeff_a)
        y = converted(x, working_type(x.dtype) if x.dtype.is_float or x.dtype.bytes < 4 else DType.FLOAT64)
        # The innermost axis is the slowest to read by a table, so its turn comes while the tensor is small.
        for axis in sorted(resized, key=lambda axis: -axis.number):
            y = _blended(y, axis, _taps(coordinates(axis), axis, kernel, bool(antialias), bool(exclude_outside)))
        y = _narrowed(y, x.dtype, truncate=mode == "linear" and not antialias)
    if not crops:
        return y
    tables = [(axis, coordinates(axis)) for axis in resized]
    beyond = cast(_float(extrapolation_value), x.dtype)
    return compute(y.shape, lambda i: select(all_of(is_inside(c[i[a.number]], a.old) for a, c in tables), y[i], beyond))


def _axes(x: Buffer, along: Sequence[int], scales: Sequence[float], sizes: Sequence[Size], policy: str) -> list[_Axis]:
    require(isinstance(scales, Sequence), "scales must be a list")
    sizes = listed(sizes)
    require(bool(scales) != bool(sizes), "exactly one of scales and sizes must be given")
    require(len(scales or sizes) == len(along), f"{show(scales or sizes)} must have {len(along)} entries")
    require(all(0 < scale < 2**31 for scale in scales), f"the scales {show(scales)} must be positive and below 2**31")
    old = [x.shape[number] for number in along]
    if scales:
        new, factors = list(map(_scaled, old, scales)), list(map(_float, scales))
    else:
        new, factors = list(sizes), [_ONE if a == b else _float(b) / a for a, b in zip(old, sizes)]
        if one_of("keep_aspect_ratio_policy", policy, ["stretch", "not_larger", "not_smaller"]) != "stretch":
            scale = fold(minimum if policy == "not_larger" else maximum, factors)
            most = max(largest(b) / max(bounds(a)[0], 1) for a, b in zip(old, sizes))
            limits = sizes if policy == "not_larger" else [math.ceil(most * largest(a)) for a in old]
            new = [_whole(cast(scale * a, DType.FLOAT64) + 0.5, limit) for a, limit in zip(old, limits)]
            factors = [scale] * len(old)
    unchanged = all_of(map(same, old, new))  # Then onnxruntime and PyTorch copy, whatever the scales.
    return list(map(_Axis, along, old, new, (select(unchanged, 1, scale) for scale in factors)))


def _scaled(extent: Size, scale: float) -> Size:
    above, below = scale.as_integer_ratio()
    if largest(extent) * above < 1 << 24:  # The product is exact in float32, so a formula can stand for it.
        return extent * above // below
    return _whole(_float(scale) * extent, math.ceil(largest(extent) * scale))


def _whole(value: Expr, limit: Size) -> Size:
    """Rounded down, as a size."""
    if isinstance(value, Const):
        require(math.isfinite(value.value), "an axis without elements has no aspect ratio")
        return int(value.value)
    return read_size(value, new_dim(limit))


def _picked(x: Buffer, axes: Sequence[_Axis], sources: Sequence[Callable[[Size], Size]]) -> Buffer:
    new = {axis.number: axis.new for axis in axes}
    source = dict(zip(new, sources))
    shape = [new.get(number, extent) for number, extent in enumerate(x.shape)]
    return compute(shape, lambda i: x[[source[number](at) if number in source else at for number, at in enumerate(i)]])


def _blended(x: Buffer, axis: _Axis, taps: Taps) -> Buffer:
    def element(i: Shape) -> Expr:
        return blend([taps], (i[axis.number],), lambda place: x[replaced(i, axis.number, *place)])

    return compute(replaced(x.shape, axis.number, axis.new), element)


def _taps(coordinates: Buffer, axis: _Axis, kernel: Kernel, antialias: bool, exclude_outside: bool) -> Taps:
    """Either option changes the weights, which must then be made to add up to 1 again."""
    kernel = _stretched(kernel, axis) if antialias else kernel
    taps = taps_at(coordinates, axis.old, kernel)
    if not (antialias or exclude_outside):
        return taps

    def kept(i: Shape) -> Expr:
        within = is_inside(tap_position(coordinates[i[0]], kernel, i[1]), axis.old)
        return select(within, taps.weights[i], 0) if exclude_outside else taps.weights[i]

    totals = compute([axis.new], lambda i: reduce("add", [taps.count], lambda k: kept(i + k)))
    return replace(taps, weights=compute(taps.weights.shape, lambda i: kept(i) / totals[i[0]]))


def _stretched(kernel: Kernel, axis: _Axis) -> Kernel:
    """Shrinking widens the kernel as much, so that no element is skipped."""
    if isinstance(axis.scale, Const) and axis.scale.value > 0:
        reach: Size = math.ceil(largest(kernel.reach) / axis.scale.value)
    else:  # The scale is at least (new - 1/2) / old.
        reach = ceil_divide(2 * kernel.reach * axis.old, greatest(2 * axis.new - 1, 1))
    return Kernel(greatest(reach, kernel.reach), lambda distance: kernel.weight(distance * minimum(axis.scale, 1)))


def _narrowed(y: Buffer, dtype: DType, *, truncate: bool) -> Buffer:
    """onnxruntime truncates the integers of a plain linear Resize, and rounds any others."""
    if dtype.is_float:
        return converted(y, dtype)

    def whole(value: Expr) -> Expr:
        rounded = value if truncate else apply("floor", value + 0.5)
        return select(
            rounded >= dtype.highest, const(dtype.highest, dtype), cast(maximum(rounded, dtype.lowest), dtype)
        )

    return elementwise(whole, y)
