"""Sorting and TopK. NaN sorts as the largest number, and as equal to itself."""

from collections.abc import Callable

from compiler.ir import sizes
from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Expr, Load, below, equal, index, non_negative, trusted_index
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import Malformed, declare, procedure, require
from compiler.ops.common import axis_of, replaced, single_size
from compiler.ops.elementwise import is_nan
from compiler.ops.registry import operator

Order = Callable[[Size, Size], Expr]
"""Tells whether one item, given by its number, goes before another. The function may emit statements to find out."""


def ascends(a: Expr, b: Expr) -> Expr:
    return (a < b) | (is_nan(b) & ~is_nan(a))


def ties(a: Expr, b: Expr) -> Expr:
    return equal(a, b) | (is_nan(a) & is_nan(b))


def by_key(key: Callable[[Size], Expr], *, descending: bool) -> Order:
    """Orders items by `key`. Of two items with equal keys, the one with the lower number goes first."""

    def precedes(one: Size, other: Size) -> Expr:
        a, b = key(one), key(other)
        return (ascends(b, a) if descending else ascends(a, b)) | (ties(a, b) & below(one, other))

    return precedes


def heap_sort(b: Builder, count: Size, wanted: Size, precedes: Order) -> Callable[[Size], Size]:
    """Emits a partial sort for the first `wanted` of `count` items, and returns a map from a rank to its item.

    The heap holds the best items so far, with the worst of them at its root. So most items cost one comparison,
    and none costs more than about `2 * log2(wanted)`.
    """
    heap = b.allocate("heap", DType.INT64, [wanted])

    def slot(place: Expr) -> Load:
        return heap[trusted_index(place, wanted)]

    def before(one: Expr, other: Expr) -> Expr:
        return precedes(trusted_index(one, count), trusted_index(other, count))

    def sift_down(item: Expr, start: Size, end: Size) -> None:
        """Sifts `item` down from the hole at `start`, within the first `end` slots."""
        hole, is_sinking = b.local("hole", index(start)), b.local("is_sinking", TRUE)
        with b.repeat_while(is_sinking & (2 * hole + 1 < end)):
            child = b.local("child", 2 * hole + 1)
            with b.when(child + 1 < end), b.when(before(slot(child), slot(child + 1))):
                b.assign(child, child + 1)
            b.assign(is_sinking, before(item, slot(child)))
            with b.when(is_sinking):
                b.store(slot(hole), slot(child))
                b.assign(hole, child)
        b.store(slot(hole), item)

    with b.loop("filled", wanted) as filled:
        sift_down(index(wanted - 1 - filled), wanted - 1 - filled, wanted)
    with b.loop("rival", (count - wanted) * sizes.least(wanted, 1)) as rival:
        challenger = index(wanted + rival)
        with b.when(before(challenger, heap[0])):
            sift_down(challenger, 0, wanted)
    with b.loop("placed", wanted) as placed:
        last = wanted - 1 - placed
        displaced = b.local("displaced", heap[last])
        b.store(heap[last], heap[0])
        sift_down(displaced, 0, last)
    return lambda rank: trusted_index(heap[rank], count)


@operator("TopK")
def top_k(
    x: Buffer, *, K: Shape | None = None, k: int | None = None, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Buffer, Buffer]:
    """The attribute `k` became the input `K`. The results are in order even where `sorted` does not ask for it."""
    along = axis_of(axis, x.rank)
    extent, asked = x.shape[along], k if K is None else single_size(K)
    if asked is None:
        raise Malformed("k is needed, but is not given")
    require(non_negative(asked) & non_negative(extent - asked), f"k must lie in 0..{extent}, but is {asked}")
    wanted = sizes.clamp(asked, 0, extent)
    shape = replaced(x.shape, along, wanted)
    values, indices = declare(x.dtype, shape), declare(DType.INT64, shape)

    with procedure(values, indices) as b, b.tasks("row", replaced(x.shape, along, 1)) as row:
        order = by_key(lambda n: x[replaced(row, along, n)], descending=bool(largest))
        ranked = heap_sort(b, extent, wanted, order)
        with b.loop("rank", wanted) as rank:
            b.store(values[replaced(row, along, rank)], x[replaced(row, along, ranked(rank))])
            b.store(indices[replaced(row, along, rank)], ranked(rank))
    return values, indices
