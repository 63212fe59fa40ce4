"""Helpers for loops on the host: the iteration's number, and tensors that are read or written a slice at a time."""

from collections.abc import Sequence

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, const
from compiler.ir.sizes import Dim, Size
from compiler.ir.tensor import compute
from compiler.ops.common import replaced


def trip_number(counter: Dim, trips: Size) -> Size:
    """Returns the counter clamped below `trips`. That holds in the body anyway, and lets its sizes be simplified."""
    return sizes.least(counter, sizes.greatest(trips, 1) - 1)


def zeros(dtype: DType, shape: Sequence[Size]) -> Buffer:
    return compute(shape, lambda _: const(0, dtype))


def slice_at(x: Buffer, axis: int, position: Size) -> Buffer:
    return compute(replaced(x.shape, axis), lambda i: x[(*i[:axis], position, *i[axis:])])
