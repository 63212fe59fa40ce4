"""The trips (iterations) of a loop: how many there can be, and the outputs that gain one slice in each."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from compiler.frontend.pieces import Chunks, Stack
from compiler.frontend.site import Value
from compiler.ir import sizes
from compiler.ir.expr import Buffer, index, same
from compiler.ir.sizes import Dim, Shape, Size, largest
from compiler.ir.tensor import compute, procedure, read_size, require
from compiler.ir.types import TensorType
from compiler.limits import OPEN
from compiler.ops.common import axis_of, replaced
from compiler.ops.stepping import store_slice, trip_number, zeros

Count = Size | Buffer | None
"""The most trips that a loop may make: a size, data, or no limit."""


@dataclass(frozen=True)
class Trips:
    """A loop goes on while its `counter` is below `count` and its `condition` holds."""

    counter: Dim
    count: Count
    condition: Buffer | None

    @classmethod
    def of(cls, label: str, count: Count, condition: Buffer | None = None, bound: int | None = None) -> "Trips":
        size = OPEN if count is None or isinstance(count, Buffer) else count
        high = min(largest(size), OPEN if bound is None else bound, OPEN)
        typical = 1 if high == OPEN else min(sizes.typical(size), high)
        return cls(Dim(f"{label}#trips", 0, high, typical), count, condition)

    @property
    def most(self) -> Size:
        """An upper bound on the number of trips, which sizes the stacked outputs."""
        high = self.counter.high
        return high if self.count is None or isinstance(self.count, Buffer) else sizes.least(self.count, high)

    @property
    def number(self) -> Size:
        return trip_number(self.counter, self.most)


@dataclass(frozen=True)
class Stacking:
    """Slices lie along `axis`, starting from its end if `backwards`. A `listed` output is a sequence."""

    axis: int = 0
    backwards: bool = False
    listed: bool = False


class Collector:
    """Gathers one slice from each trip into a loop's output. `start`, `store` and `finished` are called in a trace.

    A size of the slice that depends on `per_trip` dimensions is known only inside the body, and must be the same in
    every trip. The items of a sequence may differ along the first such axis, and are then laid end to end along it.
    """

    def __init__(self, label: str, part: TensorType, stacking: Stacking, trips: Trips, per_trip: Set[Dim]) -> None:
        varying = [axis for axis, size in enumerate(part.shape) if not per_trip.isdisjoint(sizes.variables(size))]
        self._part, self._stacking, self._trips = part, stacking, trips
        self._ragged_axis = varying[0] if varying and stacking.listed else None
        self._axis = axis_of(stacking.axis, part.rank + 1)
        self._data_dims: dict[int, Dim] = {}
        for axis in varying:
            most = largest(part.shape[axis]) * (trips.counter.high if axis == self._ragged_axis else 1)
            self._data_dims[axis] = Dim(f"{label}[{axis}]", 0, most, most)

    def start(self) -> None:
        for dim in self._data_dims.values():
            read_size(index(0), dim)
        room = {axis: dim.high for axis, dim in self._data_dims.items()}
        self._whole = zeros(self._part.dtype, self._shape(room, self._trips.most))

    def store(self, part: Buffer) -> None:
        trips, along = self._trips, self._ragged_axis
        if along is None:
            position = trips.most - 1 - trips.number if self._stacking.backwards else trips.number
            store_slice(self._whole, self._axis, position, part)
        else:
            with procedure(self._whole) as b, b.loops("i", part.shape) as i:
                b.store(self._whole[replaced(i, along, self._data_dims[along] + i[along])], part[i])
        for axis, dim in self._data_dims.items():
            size = part.shape[axis]
            if axis != along:
                require(same(trips.counter, 0) | same(dim, size), "an output of the loop changes its shape")
            read_size(index(dim + size if axis == along else size), dim)

    def finished(self, trips: Size) -> Buffer:
        shape = self._shape(self._data_dims, trips)
        return self._whole if shape == self._whole.shape else compute(shape, lambda i: self._whole[i])

    def value(self, result: Buffer) -> Value:
        """The finished output as the importer's value, which is a sequence if the output is `listed`."""
        if self._ragged_axis is not None:
            return Chunks(result, self._ragged_axis)
        return Stack(result, self._axis) if self._stacking.listed else result

    def _shape(self, varying: Mapping[int, Size], trips: Size) -> Shape:
        shape = tuple(varying.get(axis, size) for axis, size in enumerate(self._part.shape))
        return (*shape[: self._axis], trips, *shape[self._axis :]) if self._ragged_axis is None else shape
