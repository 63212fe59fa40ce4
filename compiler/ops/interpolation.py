"""Reading a tensor between its elements.

An interpolation is a product of one-dimensional ones. `taps_at` works out, for one axis, which elements lie near each
coordinate and what they weigh, in stages of their own: all channels share them, and they fold away where the
coordinates are constant. `interpolate` then takes the weighted sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, OnExpr, apply, as_expr, cast, maximum, non_negative, select, trusted_index
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import clamped, replaced

_MOST_UNROLLED = 4  # More taps than this are summed in a loop.


@dataclass(frozen=True)
class Kernel:
    """`weight` gives an element's weight from its distance to a coordinate, and is 0 from `reach` on."""

    reach: Size
    weight: OnExpr


LINEAR = Kernel(1, lambda distance: maximum(1 - distance, 0))


def cubic(a: float) -> Kernel:
    """Returns Keys's cubic convolution kernel, whose slope at distance 1 is `a`."""

    def weight(d: Expr) -> Expr:
        return select(d >= 2, 0, select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a))

    return Kernel(2, weight)


@dataclass(frozen=True)
class Taps:
    """Both tables have the shape of the coordinates, and a last axis for the taps.

    An index is clamped into the axis, unless there are `zeros` outside it. In that case a tap outside has the index -1.
    """

    indices: Buffer
    weights: Buffer
    extent: Size
    zeros: bool

    @property
    def count(self) -> Size:
        return self.indices.shape[-1]

    def term(self, i: Shape, read: Callable[[Size], Expr]) -> Expr:
        """Returns the weighted value of tap `i`. `read` gives the element at an index along the axis."""
        index = self.indices[i]
        value = read(trusted_index(maximum(index, 0) if self.zeros else index, self.extent))
        return (select(index < 0, 0, value) if self.zeros else value) * cast(self.weights[i], value.dtype)


def index_of(position: Expr, extent: Size, *, zeros: bool = False) -> Expr:
    """Converts a whole float to the nearest index of an axis. With `zeros`, a position outside the axis gives -1.

    The index is clamped again as an integer, because a float cannot represent every large integer.
    """
    nearest = clamped(cast(clamped(position, 0, extent), DType.INT64), 0, extent - 1)
    return select(is_inside(position, extent), nearest, -1) if zeros else nearest


def is_inside(position: Expr, extent: Size) -> Expr:
    return (position >= 0) & (position <= extent - 1)


def _tap_position(coordinate: Expr, kernel: Kernel, tap: Size) -> Expr:
    return apply("floor", coordinate) + as_expr(tap + 1 - kernel.reach, coordinate.dtype)


def taps_at(
    coordinates: Buffer, extent: Size, kernel: Kernel, *, zeros: bool = False, fold: OnExpr = lambda position: position
) -> Taps:
    """Tabulates the taps around each coordinate. `fold` may map a position outside the axis to one inside."""
    require_samples(coordinates.size, extent)

    def index(i: Shape) -> Expr:
        return index_of(fold(_tap_position(coordinates[i[:-1]], kernel, i[-1])), extent, zeros=zeros)

    def weight(i: Shape) -> Expr:
        coordinate = coordinates[i[:-1]]
        fraction = coordinate - apply("floor", coordinate)  # Far from 0, the taps' positions would round alike.
        return kernel.weight(abs(fraction - (i[-1] + 1 - kernel.reach)))

    shape = [*coordinates.shape, 2 * kernel.reach]
    return Taps(compute(shape, index), compute(shape, weight), extent, zeros)


def require_samples(count: Size, extent: Size) -> None:
    require(non_negative(extent - 1) | non_negative(-count), "an axis without elements cannot be sampled")


def interpolate(axes: Sequence[Taps], at: Shape, read: Callable[[Shape], Expr]) -> Expr:
    """Interpolates the elements that `read` gives, at point `at` of the tables. Only one axis may have many taps."""
    if not axes:
        return read(())
    first, *rest = axes

    def term(tap: Size) -> Expr:
        return first.term((*at, tap), lambda index: interpolate(rest, at, lambda indices: read((index, *indices))))

    if isinstance(first.count, int) and first.count <= _MOST_UNROLLED:
        return sum(map(term, range(1, first.count)), term(0))
    return reduce("add", [first.count], lambda k: term(k[0]))


def resampled(x: Buffer, axis: int, coordinates: Buffer, kernel: Kernel, *, normalise: bool, clip: bool) -> Buffer:
    """Interpolates along one axis. `clip` drops the taps outside it, and `normalise` makes the weights sum to 1."""
    taps = taps_at(coordinates, x.shape[axis], kernel)

    def kept(i: Shape) -> Expr:
        within = is_inside(_tap_position(coordinates[i[0]], kernel, i[1]), x.shape[axis])
        return select(within, taps.weights[i], 0) if clip else taps.weights[i]

    if normalise:
        totals = compute(coordinates.shape, lambda i: reduce("add", [taps.count], lambda k: kept(i + k)))
        taps = replace(taps, weights=compute(taps.weights.shape, lambda i: kept(i) / totals[i[0]]))
    shape = replaced(x.shape, axis, coordinates.size)
    return compute(shape, lambda i: interpolate([taps], (i[axis],), lambda at: x[replaced(i, axis, *at)]))
