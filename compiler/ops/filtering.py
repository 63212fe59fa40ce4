"""Operators that keep some elements and drop the rest, so that the size of a result depends on data."""

from collections.abc import Callable

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Expr, below, cast, equal, index, trusted_index
from compiler.ir.offsets import unflatten
from compiler.ir.sizes import Dim, Size
from compiler.ir.tensor import compute, declare, new_dim, procedure, read_size, require
from compiler.ops.common import axis_of, piecewise, replaced, show
from compiler.ops.registry import operator
from compiler.ops.shaping import reshaped
from compiler.ops.sorting import ascends, heap_sort, ties


def positions_where(extent: Size, holds: Callable[[Size], Expr]) -> tuple[Dim, Callable[[Size], Size]]:
    """Counts the positions below `extent` where `holds` is true. Also returns a map from `n` to the `n`th of them."""
    positions, count = declare(DType.INT64, [extent]), declare(DType.INT64, [])
    with procedure(positions, count) as b:
        found = b.local("found", index(0))
        with b.loop("position", extent) as position:
            # To avoid a branch, every position is stored, and the next one overwrites it if it fails the condition.
            b.store(positions[trusted_index(found, extent)], position)
            b.assign(found, found + cast(holds(position), DType.INT64))
        b.store(count[()], found)
    return read_size(count[()], new_dim(extent)), lambda n: trusted_index(positions[n], extent)


def _with_axis(x: Buffer, axis: int | None) -> tuple[Buffer, int]:
    """Returns the tensor and the axis to filter along. Without an axis, the tensor is flattened."""
    return (reshaped(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))


def _taken(x: Buffer, along: int, count: Size, nth: Callable[[Size], Size]) -> Buffer:
    """Gathers `count` slices along an axis, of which slice `n` comes from position `nth(n)`."""
    return compute(replaced(x.shape, along, count), lambda i: x[replaced(i, along, nth(i[along]))])


@operator("NonZero", moves_data=True)
def non_zero(x: Buffer) -> Buffer:
    count, nth = positions_where(x.size, lambda offset: cast(x[unflatten(offset, x.shape)], DType.BOOL))

    def coordinate(axis: Size, n: Size) -> Expr:
        coordinates = unflatten(nth(n), x.shape) or (0,)
        return piecewise(axis, [1] * len(coordinates), lambda which, _: index(coordinates[which]))

    return compute([x.rank, count], lambda i: coordinate(*i))


@operator("Compress", moves_data=True)
def compress(x: Buffer, condition: Buffer, *, axis: int | None = None) -> Buffer:
    """Where the condition and the axis differ in length, the excess of either is dropped."""
    require(condition.rank == 1, f"the condition must be a vector, but has shape {show(condition.shape)}")
    x, along = _with_axis(x, axis)
    return _taken(x, along, *positions_where(sizes.least(condition.size, x.shape[along]), lambda n: condition[n]))


@operator("Unique")
def unique(x: Buffer, *, outputs: int, axis: int | None = None, sorted: int = 1) -> list[Buffer]:
    """Each group of equal slices is represented by its leader, which is the group's first slice in `x`."""
    x, along = _with_axis(x, axis)
    extent = x.shape[along]
    order, leaders, members = _sort_and_group(x, along)

    def visited(step: Size) -> Size:
        return trusted_index(order[step], extent) if sorted else step

    count, nth = positions_where(extent, lambda step: equal(leaders[visited(step)], visited(step)))
    firsts = compute([count], lambda i: index(visited(nth(i[0]))))

    def first(group: Size) -> Size:
        return trusted_index(firsts[group], extent)

    results = [_taken(x, along, count, first), firsts]
    if outputs <= len(results):
        return results
    groups = declare(DType.INT64, [extent])
    with procedure(groups) as b:
        with b.loop("group", count) as group:
            b.store(groups[first(group)], group)
        with b.loop("slice", extent) as n:
            b.store(groups[n], groups[trusted_index(leaders[n], extent)])
    return [*results, groups, compute([count], lambda i: members[first(i[0])])]


def _sort_and_group(x: Buffer, along: int) -> tuple[Buffer, Buffer, Buffer]:
    """Returns the slices' numbers in lexicographic order, each slice's leader, and the size of each leader's group."""
    extent, shape = x.shape[along], replaced(x.shape, along, 1)
    order, leaders, members = (declare(DType.INT64, [extent]) for _ in range(3))

    with procedure(order, leaders, members) as b:

        def compare(one: Size, other: Size) -> tuple[Expr, Expr]:
            """Whether two slices are equal, and whether the first goes before the second."""
            are_equal, precedes = b.local("are_equal", TRUE), b.local("precedes", below(one, other))
            offset = b.local("offset", index(0))
            with b.repeat_while(are_equal & (offset < sizes.product(shape))):
                at = unflatten(trusted_index(offset, sizes.product(shape)), shape)
                left, right = x[replaced(at, along, one)], x[replaced(at, along, other)]
                b.assign(are_equal, ties(left, right))
                b.assign(precedes, ascends(left, right) | (are_equal & precedes))
                b.assign(offset, offset + 1)
            return are_equal, precedes

        ranked = heap_sort(b, extent, extent, lambda one, other: compare(one, other)[1])
        leader = b.local("leader", index(0))
        with b.loop("rank", extent) as rank:
            n, led = b.let("slice", ranked(rank), extent), trusted_index(leader, extent)
            with b.when(below(rank, 1) | ~compare(led, n)[0]):
                b.assign(leader, n)
            b.store(order[rank], n)
            b.store(leaders[n], leader)
            b.store(members[n], 0)
            b.store(members[led], members[led] + 1)
    return order, leaders, members
