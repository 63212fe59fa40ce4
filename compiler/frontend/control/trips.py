"""The trips (iterations) of a loop: how many there can be, and the outputs that gain a part in each."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.expr import Buffer, index, same, select
from compiler.ir.sizes import Dim, OpenDim, Shape, Size, Var, is_open, largest
from compiler.ir.tensor import TYPICAL_DATA_SIZE, compute, procedure, read_size, require
from compiler.ir.types import TensorType
from compiler.limits import OPEN
from compiler.ops.common import axis_of, replaced
from compiler.ops.stepping import trip_number, zeros

Count = Size | Buffer | None
"""The most trips that a loop may make: a size, data, or no limit."""


@dataclass(frozen=True)
class Trips:
    """A loop goes on while its `counter` is below `count` and its `condition` holds. The counter is open if neither
    the count nor the spec limits it."""

    counter: Dim
    count: Count
    condition: Buffer | None

    @classmethod
    def of(cls, label: str, count: Count, condition: Buffer | None = None, bound: int | None = None) -> "Trips":
        limit = None if count is None or isinstance(count, Buffer) else count
        high = min(largest(each) for each in (limit, bound, OPEN - 1) if each is not None)
        is_unlimited = bound is None and (limit is None or is_open(limit) or largest(limit) >= OPEN)
        usual = sizes.typical(limit) if limit is not None else TYPICAL_DATA_SIZE if is_unlimited else high
        return cls((OpenDim if is_unlimited else Dim)(f"{label}#trips", 0, high, min(usual, high)), count, condition)

    @property
    def most(self) -> Size:
        """An upper bound on the number of trips. Memory may be planned for it only if the counter is not open."""
        high = self.counter.high
        return high if self.count is None or isinstance(self.count, Buffer) else sizes.least(self.count, high)

    @property
    def number(self) -> Size:
        return self.counter if self.most == OPEN - 1 else trip_number(self.counter, self.most)


@dataclass(frozen=True)
class Stacking:
    """The parts lie along `axis`, starting from its end if `backwards`. A part lacks that axis if it `is_new`."""

    axis: int = 0
    backwards: bool = False
    is_new: bool = True


class Collector:
    """Gathers one part from each trip into a loop's output. `start`, `store` and `finished` are called in a trace.

    A size of the part that depends on `per_trip` dimensions is known only inside the body. On the stacking axis it may
    differ from trip to trip, and on any other it must stay the same.

    The parts are written into room for all of them, where that room is bounded or is known before the loop. Otherwise
    they are appended to a buffer that **grows**. Its first axis is the stacking axis, so that what it already holds
    keeps its place, and the host enlarges its memory geometrically.
    """

    def __init__(
        self, label: str, part: TensorType, stacking: Stacking, trips: Trips, per_trip: Set[Var], ends_early: bool
    ) -> None:
        self._dtype, self._stacking, self._trips = part.dtype, stacking, trips
        self._axis = axis = axis_of(stacking.axis, part.rank + stacking.is_new)
        self._shape = shape = (*part.shape[:axis], 1, *part.shape[axis:]) if stacking.is_new else part.shape
        varying = [n for n, size in enumerate(shape) if not per_trip.isdisjoint(sizes.variables(size))]
        self._dims = {n: sizes.covering_dim(f"{label}[{n}]", [0, shape[n]]) for n in varying if n != axis}
        self._grows = (ends_early or bool(varying)) and any(map(is_open, (trips.counter, trips.most, *shape)))

        # This dimension counts how much of the stacking axis is filled, where the trip's number cannot tell.
        filled = sizes.covering_dim(f"{label}[{axis}]", [0, trips.counter * shape[axis]])
        self._filled = filled if self._grows or axis in varying else None
        self._total = filled if axis in varying else (trips.counter if ends_early else trips.most) * shape[axis]

    def start(self) -> None:
        for dim in filter(None, [*self._dims.values(), self._filled]):
            read_size(index(0), dim)
        if self._grows and self._filled:
            shape = self._stored(self._shape_with(self._dims, self._filled))
        else:
            length = self._filled.high if self._filled else self._trips.most * self._shape[self._axis]
            shape = self._shape_with({n: dim.high for n, dim in self._dims.items()}, length)
        self._whole = zeros(self._dtype, shape)

    def store(self, part: Buffer) -> None:
        """The sizes are set last where they can be, because setting one keeps the write from fusing with the body."""
        trips, length = self._trips, self._shape[self._axis]
        if self._grows and self._filled:
            self._set_sizes()
            self._write(part, self._filled - length)
        else:
            number = trips.most - 1 - trips.number if self._stacking.backwards else trips.number
            self._write(part, self._filled or number * length)
            self._set_sizes()

    def finished(self) -> Buffer:
        shape, axis = self._shape_with(self._dims, self._total), self._axis
        if self._grows and self._stacking.backwards:
            return compute(shape, lambda i: self._whole[self._stored(replaced(i, axis, self._total - 1 - i[axis]))])
        if shape == self._whole.shape and not (self._grows and axis):
            return self._whole
        return compute(shape, lambda i: self._whole[self._stored(i)])

    def _set_sizes(self) -> None:
        is_first, length = same(self._filled or self._trips.counter, 0), self._shape[self._axis]
        for n, dim in self._dims.items():
            require(is_first | same(length, 0) | same(dim, self._shape[n]), "an output of the loop changes its shape")
            read_size(select(is_first, self._shape[n], dim), dim)
        if self._filled:
            read_size(index(self._filled + length), self._filled)

    def _write(self, part: Buffer, start: Size) -> None:
        axis = self._axis
        with procedure(self._whole) as b, b.loops("i", part.shape) as i:
            place = (*i[:axis], start, *i[axis:]) if self._stacking.is_new else replaced(i, axis, start + i[axis])
            b.store(self._whole[self._stored(place)], part[i])

    def _shape_with(self, varying: Mapping[int, Size], length: Size) -> Shape:
        return replaced([varying.get(n, size) for n, size in enumerate(self._shape)], self._axis, length)

    def _stored(self, axes: Shape) -> Shape:
        """Puts a shape or an index of the output into the order in which its axes are stored."""
        return (axes[self._axis], *replaced(axes, self._axis)) if self._grows else tuple(axes)
