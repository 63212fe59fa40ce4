"""What loops on the host share: the number of a trip, and tensors that are read or written one slice in each."""

from collections.abc import Sequence

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, const
from compiler.ir.sizes import Dim, Size
from compiler.ir.tensor import compute, procedure
from compiler.ops.common import replaced


def trip_number(counter: Dim, trips: Size) -> Size:
    """The counter as a loop's body sees it. Sizes can then be simplified by knowing that it is below `trips`."""
    return sizes.least(counter, sizes.greatest(trips, 1) - 1)


def zeros(dtype: DType, shape: Sequence[Size]) -> Buffer:
    return compute(shape, lambda _: const(0, dtype))


def slice_at(x: Buffer, axis: int, position: Size) -> Buffer:
    return compute(replaced(x.shape, axis), lambda i: x[(*i[:axis], position, *i[axis:])])


def store_slice(whole: Buffer, axis: int, position: Size, part: Buffer) -> None:
    """Leaves the rest of `whole`, which must have been written before the loop, as it is."""
    with procedure(whole) as b, b.loops("i", part.shape) as i:
        b.store(whole[(*i[:axis], position, *i[axis:])], part[i])
