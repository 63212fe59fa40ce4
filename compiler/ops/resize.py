"""Resize and Upsample.

Sizes and coordinates are worked out in float32, step by step as onnxruntime does. Exact fractions would choose another
nearest element for about one pair of sizes in fifty, and so change the image that the model was checked with.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from compiler.ir.dtypes import DType
from compiler.ir.expr import (
    FALSE,
    Buffer,
    Const,
    Expr,
    apply,
    as_expr,
    cast,
    maximum,
    minimum,
    non_negative,
    same,
    select,
    trusted_index,
)
from compiler.ir.guards import all_of
from compiler.ir.intervals import limit_of
from compiler.ir.sizes import Size, bounds, ceil_divide, greatest, is_open, largest
from compiler.ir.tensor import Unsupported, compute, converted, new_dim, read_size, require
from compiler.ops.common import axes_of, elementwise, listed, one_of, require_shape, show, working_type
from compiler.ops.interpolation import LINEAR, Kernel, cubic, index_of, is_inside, require_samples, resampled
from compiler.ops.registry import operator

_TIE = 1e-6  # A coordinate this near to halfway counts as halfway, since the difference is only rounding error.
_EXACT = 1 << 24  # float32 holds every whole number up to this one.
_SIMPLE_SCALE = 1 << 10

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "floor": lambda c: apply("floor", c),
    "ceil": lambda c: apply("ceil", c),
    "round_prefer_floor": lambda c: apply("floor", c) + cast(c - apply("floor", c) - 0.5 > _TIE, c.dtype),
    "round_prefer_ceil": lambda c: apply("floor", c) + cast(c - apply("floor", c) - 0.5 >= -_TIE, c.dtype),
}

Scale = float | Expr
"""A scale is an expression if it follows from sizes or from data."""

_float = partial(as_expr, dtype=DType.FLOAT32)
_ZERO, _ONE = _float(0), _float(1)


@dataclass(frozen=True)
class _Axis:
    """An axis goes from `old` elements to `new`. A `scale` that the model gives holds even if it is not their ratio."""

    number: int
    old: Size
    new: Size
    scale: Expr
    start: Expr = _ZERO
    end: Expr = _ONE

    @property
    def repeats(self) -> int | None:
        """The ratio of `new` to `old` if that is a fixed whole number, or else None."""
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
def upsample(x: Buffer, *, scales: Sequence[Scale], mode: str = "nearest") -> Buffer:
    return resize(x, opset=10, scales=scales, mode=mode)


@operator("Resize", moves_data=True)
def resize(
    x: Buffer,
    roi: Buffer | None = None,
    *,
    opset: int,
    scales: Sequence[Scale] = (),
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
        if opset <= 10 and (shrinks := _float(scales[axis.number]) < 1) is not FALSE:
            rounding = "ceil"
        if (times := axis.repeats) and (mapping, rounding) in _REPEATING and (sizes or axis.scale is _float(times)):
            return lambda at: at // times
        require_samples(axis.new, axis.old)

        def rounded(c: Expr) -> Expr:
            return _ROUNDINGS[rounding](c) if opset > 10 else select(shrinks, apply("ceil", c), apply("floor", c))

        indices = elementwise(lambda c: index_of(rounded(c), axis.old), coordinates(axis))
        return lambda at: trusted_index(indices[at], axis.old)

    if one_of("mode", mode, ["nearest", "linear", "cubic"]) == "nearest":
        y = _gathered(x, resized, list(map(nearest, resized)))
    elif x.dtype == DType.BOOL:
        raise Unsupported(f"mode is {mode!r}; booleans take only 'nearest'")
    else:
        kernel = LINEAR if mode == "linear" else cubic(cubic_coeff_a)
        y = converted(x, working_type(x.dtype) if x.dtype.is_float or x.dtype.bytes < 4 else DType.FLOAT64)
        # The innermost axis is the slowest to read through a table, so it goes first, while the tensor is small.
        for axis in sorted(resized, key=lambda axis: -axis.number):
            fitted, clip = _stretched(kernel, axis) if antialias else kernel, bool(exclude_outside)
            y = resampled(y, axis.number, coordinates(axis), fitted, normalise=clip or bool(antialias), clip=clip)
        y = _narrowed(y, x.dtype, truncate=mode == "linear" and not antialias)
    if not crops:
        return y
    tables = [(axis, coordinates(axis)) for axis in resized]
    beyond = cast(_float(extrapolation_value), x.dtype)
    return compute(y.shape, lambda i: select(all_of(is_inside(c[i[a.number]], a.old) for a, c in tables), y[i], beyond))


def _axes(x: Buffer, along: Sequence[int], scales: Sequence[Scale], sizes: Sequence[Size], policy: str) -> list[_Axis]:
    require(isinstance(scales, Sequence), "scales must be a list")
    sizes = listed(sizes)
    require(bool(scales) != bool(sizes), "exactly one of scales and sizes must be given")
    require(len(scales or sizes) == len(along), f"{show(scales or sizes)} must have {len(along)} entries")
    are_valid = all_of((_float(scale) > 0) & (_float(scale) < 2**31) for scale in scales)
    known = show("?" if isinstance(scale, Expr) else scale for scale in scales)
    require(are_valid, f"the scales {known} must be positive and below 2**31")
    old = [x.shape[number] for number in along]
    if scales:
        new, factors = list(map(_scaled, old, scales)), list(map(_float, scales))
    else:
        new, factors = list(sizes), [_ONE if a == b else _float(b) / a for a, b in zip(old, sizes)]
        if one_of("keep_aspect_ratio_policy", policy, ["stretch", "not_larger", "not_smaller"]) != "stretch":
            scale = reduce(minimum if policy == "not_larger" else maximum, factors)
            most = max(largest(b) / max(bounds(a)[0], 1) for a, b in zip(old, sizes))
            larger = [None if any(map(is_open, [*old, *sizes])) else math.ceil(most * largest(a)) for a in old]
            limits = sizes if policy == "not_larger" else larger
            new = [_floor_to_size(cast(scale * a, DType.FLOAT64) + 0.5, limit) for a, limit in zip(old, limits)]
            factors = [scale] * len(old)
    unchanged = all_of(map(same, old, new))  # onnxruntime and PyTorch then copy, whatever the scales.
    return list(map(_Axis, along, old, new, (select(unchanged, 1, scale) for scale in factors)))


def _scaled(extent: Size, scale: Scale) -> Size:
    """A formula can stand for the product wherever that is exact in float32. With a simple scale it is so for any
    size that occurs in practice, so an open size gets the formula, and a check."""
    if isinstance(scale, Expr):
        return _floor_to_size(scale * extent, limit_of(scale * extent))
    above, below = scale.as_integer_ratio()
    if is_open(extent) and above <= _SIMPLE_SCALE and scale != 1:
        odd = above // (above & -above)  # A power of two changes only the exponent.
        require(non_negative(_EXACT - extent * odd), f"an axis scaled by {scale} can be at most {_EXACT // odd}")
    if largest(extent) * above < _EXACT or (is_open(extent) and above <= _SIMPLE_SCALE):
        return extent * above // below
    most = math.ceil(largest(extent) * scale)
    return _floor_to_size(_float(scale) * extent, extent * math.ceil(scale) if is_open(extent) else most)


def _floor_to_size(value: Expr, limit: Size | None) -> Size:
    """Rounds `value` down to a size of at most `limit`. Unless it is constant, the host reads it in each run."""
    if isinstance(value, Const):
        require(math.isfinite(value.value), "an axis without elements has no aspect ratio")
        return int(value.value)
    return read_size(value, new_dim(limit))


def _gathered(x: Buffer, axes: Sequence[_Axis], sources: Sequence[Callable[[Size], Size]]) -> Buffer:
    new = {axis.number: axis.new for axis in axes}
    source = dict(zip(new, sources))
    shape = [new.get(number, extent) for number, extent in enumerate(x.shape)]
    return compute(shape, lambda i: x[[source[number](at) if number in source else at for number, at in enumerate(i)]])


def _stretched(kernel: Kernel, axis: _Axis) -> Kernel:
    """Widens the kernel by the factor by which the axis shrinks, so that no element is skipped."""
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
        return select(rounded >= dtype.highest, dtype.highest, cast(maximum(rounded, dtype.lowest), dtype))

    return elementwise(whole, y)
