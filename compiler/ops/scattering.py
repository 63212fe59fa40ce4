"""Operators that give a copy of a tensor with some elements replaced, at places that are data."""

from collections.abc import Callable
from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, cast, check, const, guard, index, non_negative, select, trusted_index
from compiler.ir.guards import checked_index, inside
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, declare, procedure, require
from compiler.ops.common import axis_of, one_of, replaced, require_shape, show
from compiler.ops.indexing import nd_selection, require_within
from compiler.ops.registry import operator


@dataclass(frozen=True)
class _Scattering:
    """Update `j` goes to `target(j)`. The target keeps `j`'s first `shared` indices, so tasks can split those axes."""

    data: Buffer
    updates: Buffer
    target: Callable[[Shape], Shape]
    shared: int = 0

    def reduced(self, reduction: str) -> Buffer:
        if one_of("reduction", reduction, ["none", "add", "mul", "max", "min", "mean"]) == "mean":
            return self._mean()
        wide = DType.FLOAT32 if self.data.dtype.is_storage else self.data.dtype

        def combine(old: Expr, new: Expr) -> Expr:
            return new if reduction == "none" else cast(apply(reduction, cast(old, wide), cast(new, wide)), old.dtype)

        return self._fold(combine, self.data.dtype, lambda value, _: value)

    def _fold(self, combine: Callable[[Expr, Expr], Expr], dtype: DType, term: Callable[[Expr, Shape], Expr]) -> Buffer:
        """Starts from `term(value, place)` of each element, and combines the terms of its updates into it in order."""
        data, updates, shared = self.data, self.updates, self.shared
        y = declare(dtype, data.shape)
        with procedure(y) as b, b.tasks("outer", data.shape[:shared]) as outer:
            with b.loops("i", data.shape[shared:]) as i:
                b.store(y[outer + i], term(data[outer + i], outer + i))
            with b.when(inside(outer, updates.shape[:shared])), b.loops("j", updates.shape[shared:]) as j:
                place = self.target(outer + j)
                b.store(y[place], combine(y[place], term(updates[outer + j], place)))
        return y

    def _mean(self) -> Buffer:
        """Each value is divided before it is added, so no sum overflows. Integers round down."""
        dtype = self.data.dtype
        require(dtype != DType.BOOL, "a mean needs numbers, but the data is bool")
        wide = DType.FLOAT64 if dtype.is_float else DType.INT64 if dtype.is_signed else DType.UINT64
        counts = self._fold(Expr.__add__, wide, lambda *_: const(1, wide))

        def total(op: str) -> Buffer:
            return self._fold(Expr.__add__, wide, lambda value, place: apply(op, cast(value, wide), counts[place]))

        quotients = total("div")
        if dtype.is_float:
            return compute(counts.shape, lambda i: cast(quotients[i], dtype))
        remainders = total("rem")

        def mean(i: Shape) -> Expr:
            borrow = cast(apply("rem", remainders[i], counts[i]) < 0, wide)
            return cast(quotients[i] + remainders[i] / counts[i] - borrow, dtype)

        return compute(counts.shape, mean)


@operator("Scatter", moves_data=True)
@operator("ScatterElements", moves_data=True)
def scatter_elements(
    data: Buffer, indices: Buffer, updates: Buffer, *, axis: int = 0, reduction: str = "none"
) -> Buffer:
    along = axis_of(axis, data.rank)
    require_within(indices, data, along)
    require_shape(updates, indices.shape, "the updates")

    def target(j: Shape) -> Shape:
        return replaced(j, along, checked_index(indices[j], data.shape[along]))

    return _Scattering(data, updates, target, shared=along).reduced(reduction)


@operator("ScatterND", moves_data=True)
def scatter_nd(data: Buffer, indices: Buffer, updates: Buffer, *, reduction: str = "none") -> Buffer:
    require(indices.rank > 0, "the indices must have at least one axis, but are a scalar")
    shape, target = nd_selection(data, indices)
    require_shape(updates, shape, "the updates")
    return _Scattering(data, updates, target).reduced(reduction)


@operator("TensorScatter", moves_data=True)
def tensor_scatter(
    cache: Buffer, update: Buffer, write_indices: Buffer | None = None, *, axis: int = -2, mode: str = "linear"
) -> Buffer:
    """The updates of one sample are contiguous, so each element of the result can work out whether it is updated."""
    one_of("mode", mode, ["linear", "circular"])
    along = axis_of(axis, cache.rank)
    require(along > 0, f"axis {axis} is the batch axis; it must be a later one")
    require(update.rank == cache.rank, f"the update must have rank {cache.rank}, but has shape {show(update.shape)}")
    room, length = cache.shape[along], update.shape[along]
    require_shape(update, replaced(cache.shape, along, length), "the update")
    require(non_negative(room - length), f"an update of length {length} does not fit a cache of length {room}")
    if write_indices:
        require_shape(write_indices, cache.shape[:1], "the write indices")

    def offset_in_update(sample: Size, position: Size) -> Expr:
        start = write_indices[sample] if write_indices else index(0)
        if mode == "linear":
            fits = (start >= 0) & (start <= room - length)
            return index(position) - check(fits, start, "an update would be written outside the cache")
        period = sizes.greatest(room, 1)
        offset = apply("rem", index(position) - apply("rem", start, period), period)
        return select(offset < 0, offset + period, offset)

    def element(i: Shape) -> Expr:
        offset = offset_in_update(i[0], i[along])
        new = update[replaced(i, along, trusted_index(offset, length))]
        return guard((offset >= 0) & (offset < length), new, cache[i])

    return compute(cache.shape, element)
