"""Winograd's convolution: `m` results of a window of 3 from `m + 2` multiplications, along each axis of the window.

    v[point, tile, c] = sum(B[point, k] * x[m * tile + k, c])
    u[point, c, f]    = sum(G[point, k] * w[k, c, f])                    at compile time
    p[point, tile, f] = sum(v[point, tile, c] * u[point, c, f])          an ordinary batch of products
    y[at, f]          = sum(A[at % m, point] * p[point, at // m, f])

In two dimensions, with `m` = 4, that is a quarter of the multiplications and four times the weights.

Every result is rounded to the scale of the largest value in its tile, so a NaN or an outlier would spoil results whose
windows do not hold it. The last stage is therefore a `Shortcut`, and its schedule computes such a tile directly.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as changed
from functools import cache, reduce
from itertools import product as every
from math import prod
from typing import NamedTuple

import numpy as np

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, Load, as_expr, below, cast, guard, maximum
from compiler.ir.guards import all_of
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, Var, ceil_divide, typical
from compiler.ir.traverse import replace, substitute
from compiler.lower.algorithms.transforms import Entry, Matrix, Shortcut
from compiler.lower.choices import Choices
from compiler.lower.constants import Constants
from compiler.lower.contraction import Contraction, contraction_of
from compiler.lower.fusion.factors import is_pad
from compiler.lower.op_patterns import factors
from compiler.lower.segments import Segment
from compiler.target import Rates

TAPS = 3
MOST_TIME = 0.8  # The larger weights are worth it only below this share of the plain convolution's time.
PLAIN = "the plain convolution"  # Tuning knows that option by this name.

# The polynomials are evaluated at these points and at infinity. They round several times less than 1 and 2 do.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_FEWEST_CHANNELS = 16
_TRANSFORM_FLOPS = 40  # Transforming one element takes as long as this many FLOPs of a product.
_LEAST_NORM = 2.0**-40  # This floor on a squared norm keeps its reciprocal finite for a filter of zeros.


class _Tile(NamedTuple):
    """The results along each axis of a tile, as an option for tuning."""

    size: int

    def __repr__(self) -> str:
        return f"Winograd's F({self.size}, {TAPS})" if self.size > 1 else PLAIN


@dataclass(frozen=True)
class Convolution:
    """`x` is read at `output + tap` for each pair of `windows`, and at `channel`. Only `w` has the `filters`,
    unless there are groups, and then they select which of the channels of `x` are read."""

    compute: Compute
    x: Load
    w: Load
    windows: dict[Axis, Axis]
    channel: Axis
    filters: Axis

    @property
    def batch(self) -> list[Axis]:
        return [axis for axis in self.compute.axes if axis not in self.windows and axis is not self.filters]

    @property
    def grouped_dimension(self) -> int | None:
        """The dimension of `x` that the groups share out."""
        return next((n for n, index in enumerate(self.x.indices) if self.filters in sizes.variables(index)), None)

    @property
    def all_channels(self) -> Axis:
        n = self.grouped_dimension
        return self.channel if n is None else Axis(self.channel.name, self.x.buffer.shape[n])

    def time(self, m: int, per_product: float, per_transformed: float, per_weight: float) -> float:
        """The estimated time with tiles of `m` by `m` results, where 1 stands for the plain convolution.

        The arguments are the times to add one product, to transform one element, and to read one weight."""
        tiles = prod(typical(x.extent) for x in self.batch) * prod(-(-typical(x.extent) // m) for x in self.windows)
        points = prod(m + TAPS - 1 for _ in self.windows)
        c, f = typical(self.channel.extent), typical(self.filters.extent)
        transformed = typical(self.all_channels.extent) + f if m > 1 else 0
        computing = tiles * points * (c * f * per_product + transformed * per_transformed)
        reading = points * c * f * per_weight
        return max(computing, reading) + min(computing, reading) / 4

    def seconds(self, m: int, rates: Rates) -> float:
        flop = 1 / rates.flops_per_second
        return self.time(m, 2 * flop, _TRANSFORM_FLOPS * flop, DType.FLOAT32.bytes / rates.bytes_per_second)

    def best_tile(self, rates: Rates) -> int:
        m = min(_POINTS, key=lambda m: self.seconds(m, rates))
        return m if self.seconds(m, rates) < MOST_TIME * self.seconds(1, rates) else 1


def winograd(segment: Segment, rates: Rates, choices: Choices) -> Segment:
    pads = {stage.outputs[0]: stage.compute for stage in segment.stages if segment.is_private(stage) and is_pad(stage)}

    def tile_for(stage: LoopFunction, conv: Convolution) -> int:
        tiles = sorted([1, *_POINTS], key=lambda m: conv.seconds(m, rates))
        return choices.pick("algorithm", stage, _Tile(conv.best_tile(rates)), lambda: map(_Tile, tiles)).size

    def rewritten(stage: LoopFunction) -> Iterator[LoopFunction]:
        found = (contraction := contraction_of(stage)) and convolution_of(contraction)
        if found and found.w.buffer in segment.constants and (m := tile_for(stage, found)) > 1:
            yield from _stages(stage, found, m, segment.constants, pads.get(found.x.buffer))
        else:
            yield stage

    return segment.of([new for stage in segment.stages for new in rewritten(stage)])


def convolution_of(contraction: Contraction) -> Convolution | None:
    match factors(contraction.compute):
        case (Load() as x, Load() as w) if x.dtype == DType.FLOAT32:
            return convolution_reading(contraction.compute, x, w)
    return None


def convolution_reading(compute: Compute, x: Load, w: Load) -> Convolution | None:
    """The convolution whose factors come from these two loads, if Winograd's algorithm suits it."""
    *taps, channel = compute.summed
    if not 1 <= len(taps) <= 2:
        return None
    filters = [axis for axis in compute.axes if axis in w.variables]
    windows = {axis: tap for tap in taps for axis in compute.axes if tap.extent == TAPS and axis + tap in x.indices}
    if len(windows) != len(taps) or len(filters) != 1 or x.children or w.children:
        return None
    selecting = [index for index in x.indices if not sizes.variables(index).isdisjoint({*filters, channel})]
    if filters[0] in x.variables and [sizes.variables(index) for index in selecting] != [{*filters, channel}]:
        return None
    moved = [index for index in x.indices if not sizes.variables(index).isdisjoint({*windows, *taps})]
    is_wide = all(isinstance(axis.extent, int) and axis.extent >= _FEWEST_CHANNELS for axis in (channel, *filters))
    is_fixed = w.variables == {*taps, channel, *filters}
    is_plain = len(moved) == len(taps) and compute.output.size != 0
    return Convolution(compute, x, w, windows, channel, filters[0]) if is_wide and is_fixed and is_plain else None


@cache
def _matrices(m: int) -> tuple[Matrix, Matrix, Matrix]:
    """A, G and B: Toom and Cook's product of polynomials, transposed. B's rows are scaled to end in 1."""
    points = _POINTS[m]
    others = [np.poly([q for q in points if q != p]) for p in points]
    b = [[*each[::-1], 0] for each in others] + [np.poly(points)[::-1]]
    g = [[p**k / np.polyval(each, p) for k in range(TAPS)] for p, each in zip(points, others)] + [np.eye(TAPS)[-1]]
    a = [[*(p**row for p in points), row == m - 1] for row in range(m)]
    first, second, third = (tuple(tuple(map(float, row)) for row in matrix) for matrix in (a, g, b))
    return first, second, third


class Tiles:
    """Writes the stages of the module's formula for one convolution, in tiles of `m` results along each axis."""

    def __init__(self, stage: LoopFunction, conv: Convolution, m: int) -> None:
        self._stage, self._conv, self._m = stage, conv, m
        self.points = [Axis(f"point{n}", m + TAPS - 1) for n, _ in enumerate(conv.windows)]
        self._steps = [Axis(f"step{n}", m + TAPS - 1) for n, _ in enumerate(conv.windows)]
        self._tiles = [Axis(f"tile{n}", ceil_divide(axis.extent, m)) for n, axis in enumerate(conv.windows)]

    def defined(self, part: str, axes: Sequence[Axis], value: Expr) -> tuple[LoopFunction, Load]:
        """A stage that stores the value, and the element that it stores."""
        result = Buffer(f"{self._conv.compute.output.name}~{part}", value.dtype, sizes.extents(axes))
        place = result[(x.index for x in axes)]
        return self._stage.computing(Compute(place, tuple(axes), value)), place

    def stages(
        self, a: Matrix, b: Matrix, factor: Expr, u: Load, finish: Callable[[Expr], Expr]
    ) -> Iterator[LoopFunction]:
        """`factor` is what is transformed for each element of `x`. `finish` makes the sum of the last transform."""
        conv, m, points, steps, tiles = self._conv, self._m, self.points, self._steps, self._tiles
        compute, c, f = conv.compute, conv.channel, conv.filters
        assert compute.reduction is not None
        corner: dict[Var, Size] = {axis: tile.index * m for axis, tile in zip(conv.windows, tiles)}
        channels, x, n = conv.all_channels, conv.x, conv.grouped_dimension
        whole = factor if n is None else replace(factor, x, x.buffer[(*x.indices[:n], channels, *x.indices[n + 1 :])])
        element = substitute(whole, corner | dict(zip(conv.windows.values(), steps)))
        # The last tile stops where the last window does, even if `x` is a slice of something longer.
        is_read = all_of(below(corner[axis] + step, axis.extent + TAPS - 1) for axis, step in zip(conv.windows, steps))
        image = self._transformed(b, points, guard(is_read, element, 0))
        first, v = self.defined("v", [*points, *conv.batch, *tiles, channels], image)
        term, dtype = v if n is None else substitute(v, {channels: x.indices[n]}), compute.reduction.dtype
        products = Reduce("add", (c,), cast(term, dtype) * cast(u, dtype))
        second, p = self.defined("p", [*points, *conv.batch, *tiles, f], products)

        holding: dict[Var, Size] = {tile: axis.index // m for axis, tile in zip(conv.windows, tiles)}
        rows = [axis.index % m for axis in conv.windows]
        total = self._transformed(a, rows, substitute(p, holding | dict(zip(points, steps))))
        third = self._stage.computing(compute.replacing(compute.reduction, finish(total)))
        name = f"Winograd's F({'x'.join([str(m)] * len(tiles))}, {'x'.join([str(TAPS)] * len(tiles))})"
        for each, innermost in (first, c), (second, f), (third, f):
            yield changed(each, innermost=innermost.name, algorithm=name)

    def _transformed(self, matrix: Matrix, rows: Sequence[Size], x: Expr) -> Expr:
        for row, step in reversed(list(zip(rows, self._steps))):
            x = Entry(matrix, row, step, x.dtype) * x
        return Reduce("add", tuple(self._steps), x)


def _stages(
    stage: LoopFunction, conv: Convolution, m: int, constants: Constants, pad: Compute | None
) -> Iterator[LoopFunction]:
    """`pad` is the producer of `x`, if it only puts a border round it."""
    (a, g, b), tiles, f = _matrices(m), Tiles(stage, conv, m), conv.filters
    transformed = _transformed_weights(conv, g, tiles.points, constants)
    weights, u = tiles.defined("u", [*tiles.points, conv.channel, f], transformed)
    squares = Reduce("add", conv.compute.summed, conv.w * conv.w)
    norms, weight = tiles.defined("norms", [f], 1 / maximum(squares, _LEAST_NORM))
    constants.derive(weights)
    constants.derive(norms)
    return tiles.stages(a, b, conv.x, u, lambda total: _shortcut(total, conv, pad, weight))


def _shortcut(fast: Expr, conv: Convolution, pad: Compute | None, weight: Expr) -> Shortcut:
    """The plain sum tests for the border itself, as the first transform will, so the padded image is never stored."""
    old = conv.compute.summed
    axes = tuple(Axis(f"direct{n}", axis.extent) for n, axis in enumerate(old))
    x = pad.at(conv.x.indices) if pad else conv.x
    return Shortcut(fast, axes, substitute(x * conv.w, dict(zip(old, axes))), weight)


def _transformed_weights(conv: Convolution, g: Matrix, points: Sequence[Axis], constants: Constants) -> Expr:
    """An element of `u`. It is summed in float64, and so rounded only once."""
    table = constants.given(f"winograd~{len(g)}", np.array(g))
    terms, one = [], as_expr(1, DType.FLOAT64)
    for taps in every(range(TAPS), repeat=len(points)):
        factor = reduce(Expr.__mul__, [table[point, tap] for point, tap in zip(points, taps)], one)
        terms.append(factor * cast(substitute(conv.w, dict(zip(conv.windows.values(), taps))), DType.FLOAT64))
    return cast(reduce(Expr.__add__, terms), DType.FLOAT32)
