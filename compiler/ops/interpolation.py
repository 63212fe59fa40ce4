"""Reading a tensor between its elements.

An interpolation is a product of one-dimensional ones. `taps_at` works out, for one axis, which elements lie near each
coordinate and what they weigh, in stages of their own: all channels share them, and they fold away where the
coordinates are constant. `blend` then takes the weighted sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, as_expr, cast, maximum, non_negative, select, trusted_index
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import clamped

_MOST_UNROLLED = 4


@dataclass(frozen=True)
class Kernel:
    """What an element weighs at some distance from a coordinate. From `reach` on, that is 0."""

    reach: Size
    weight: Callable[[Expr], Expr]


LINEAR = Kernel(1, lambda distance: maximum(1 - distance, 0))


def cubic(a: float) -> Kernel:
    """Keys's cubic convolution, whose slope at distance 1 is `a`."""

    def weight(d: Expr) -> Expr:
        return select(d >= 2, 0, select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a))

    return Kernel(2, weight)


@dataclass(frozen=True)
class Taps:
    """Both tables have the shape of the coordinates, and a last axis for the taps.

    A place is clamped into the axis, unless there are `zeros` outside it. Then such a tap has the place -1.
    """

    places: Buffer
    weights: Buffer
    extent: Size
    zeros: bool

    @property
    def count(self) -> Size:
        return self.places.shape[-1]

    def term(self, i: Shape, read: Callable[[Size], Expr]) -> Expr:
        place = self.places[i]
        value = read(trusted_index(maximum(place, 0) if self.zeros else place, self.extent))
        return (select(place < 0, 0, value) if self.zeros else value) * cast(self.weights[i], value.dtype)


def place_of(position: Expr, extent: Size, *, zeros: bool = False) -> Expr:
    """A whole float as the nearest index into an axis, or as -1 if it lies among the `zeros` outside.

    It is clamped again as an integer, because floats skip large ones.
    """
    nearest = clamped(cast(clamped(position, 0, extent), DType.INT64), 0, extent - 1)
    return select(is_inside(position, extent), nearest, -1) if zeros else nearest


def is_inside(position: Expr, extent: Size) -> Expr:
    return (position >= 0) & (position <= extent - 1)


def tap_position(coordinate: Expr, kernel: Kernel, tap: Size) -> Expr:
    return apply("floor", coordinate) + as_expr(tap + 1 - kernel.reach, coordinate.dtype)


def taps_at(
    coordinates: Buffer,
    extent: Size,
    kernel: Kernel,
    *,
    zeros: bool = False,
    fold: Callable[[Expr], Expr] = lambda position: position,
) -> Taps:
    """`fold` may bring a position from outside the axis into it."""
    require_samples(coordinates.size, extent)

    def place(i: Shape) -> Expr:
        return place_of(fold(tap_position(coordinates[i[:-1]], kernel, i[-1])), extent, zeros=zeros)

    def weight(i: Shape) -> Expr:
        coordinate = coordinates[i[:-1]]
        fraction = coordinate - apply("floor", coordinate)  # Far out, the taps' positions would all round to one.
        return kernel.weight(abs(fraction - (i[-1] + 1 - kernel.reach)))

    shape = [*coordinates.shape, 2 * kernel.reach]
    return Taps(compute(shape, place), compute(shape, weight), extent, zeros)


def require_samples(count: Size, extent: Size) -> None:
    require(non_negative(extent - 1) | non_negative(-count), "an axis without elements cannot be sampled")


def blend(axes: Sequence[Taps], at: Shape, read: Callable[[Shape], Expr]) -> Expr:
    """The value at one coordinate of each axis, given the elements. Only one axis may have many taps."""
    if not axes:
        return read(())
    first, *rest = axes

    def term(tap: Size) -> Expr:
        return first.term((*at, tap), lambda place: blend(rest, at, lambda places: read((place, *places))))

    if isinstance(first.count, int) and first.count <= _MOST_UNROLLED:
        return sum(map(term, range(1, first.count)), term(0))
    return reduce("add", [first.count], lambda k: term(k[0]))
