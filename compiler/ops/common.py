"""What many definitions share: axes, broadcasting and element types."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import TypeVar

from onnx import TensorProto

from compiler.ir import sizes
from compiler.ir.dtypes import DTYPE_OF_CODE, DType
from compiler.ir.expr import Buffer, Expr, Operand, below, cast, guard, same, select
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import Malformed, Unsupported, compute, require

T = TypeVar("T")

FLOATS = tuple(dtype for dtype in DType if dtype.is_float and not dtype.is_float8)


def show(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def fixed(size: Size, what: str) -> int:
    """Returns `size` as an int, and refuses a size that varies at run time."""
    if not isinstance(size, int):
        raise Unsupported(f"{what} must be a fixed number, but is {size}; fix it through `dims` or `constants`")
    return size


def one_of(option: str, value: T, allowed: Iterable[T]) -> T:
    require(value in allowed, f"{option} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")
    return value


def dtype_of(code: int) -> DType:
    if code not in DTYPE_OF_CODE:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"
        raise Unsupported(f"the element type {name} is none of {', '.join(DType)}")
    return DTYPE_OF_CODE[code]


def axis_of(axis: Size, rank: int) -> int:
    """Checks an axis and returns it counted from the start. A negative axis counts from the end."""
    require(-rank <= fixed(axis, "an axis") < rank, f"axis {axis} does not exist in rank {rank}")
    return fixed(axis, "an axis") % rank


def axes_of(axes: Sequence[Size] | Size, rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in listed(axes)]
    require(len(set(found)) == len(found), f"an axis is repeated in {show(listed(axes))}")
    return found


def listed(values: Sequence[Size] | Size) -> Shape:
    """Wraps a scalar in a tuple, because exporters sometimes give a scalar for a list of one."""
    return tuple(values) if isinstance(values, Sequence) else (values,)


def single(values: Sequence[T] | T) -> T:
    """Unwraps a list of one value, because exporters sometimes give such a list for a scalar."""
    if not isinstance(values, Sequence):
        return values
    require(len(values) == 1, f"one value is needed, but there are {len(values)}")
    return values[0]


single_size: Callable[[Sequence[Size] | Size], Size] = single
"""This is `single` for sizes. mypy cannot infer the type variable from `Size`, which is a union."""


def scalar(x: Buffer) -> Expr:
    require(x.size == 1, f"one value is needed, but the operand has shape {show(x.shape)}")
    return x[[0] * x.rank]


def scalar_or(x: Buffer | None, default: Expr) -> Expr:
    """Returns the one value of `x`, or `default` if `x` is absent or empty. Exporters use both for an omitted input."""
    return scalar(x) if x and x.size != 0 else default


def replaced(items: Sequence[T], position: int, *new: T) -> tuple[T, ...]:
    """Returns `items` with the one at `position` replaced by `new`, which may be any number of items."""
    return (*items[:position], *new, *items[position + 1 :])


def require_equal(a: Size, b: Size, what: str) -> None:
    require(same(a, b), f"{what} must be equal, but are {a} and {b}")


def require_shape(x: Buffer, shape: Sequence[Size], what: str) -> None:
    message = f"{what} must have shape {show(shape)}, but has {show(x.shape)}"
    require(x.rank == len(shape), message)
    for have, want in zip(x.shape, shape):
        require(same(have, want), message)


def require_dtype(what: str, allowed: Sequence[DType], *operands: Buffer | None) -> None:
    """Checks element types, which no schema has done for an operator outside ONNX's own domain."""
    for x in filter(None, operands):
        require(x.dtype in allowed, f"{what} must be {' or '.join(allowed)}, but one is {x.dtype}")


def require_integers(what: str, *dtypes: DType | None) -> None:
    """Checks the types of inputs that hold sizes or indices, for an operator that has no schema."""
    for dtype in filter(None, dtypes):
        require(dtype in (DType.INT32, DType.INT64), f"{what} must be int32 or int64, but one is {dtype}")


def working_type(dtype: DType) -> DType:
    """Returns the float type in which values of `dtype` are computed."""
    return DType.FLOAT64 if dtype == DType.FLOAT64 else DType.FLOAT32


def to_float32(value: Expr) -> Expr:
    return cast(value, DType.FLOAT32)


def clamped(value: Expr, low: Operand, high: Operand) -> Expr:
    """Clamps `value` into `low..high`. NaN becomes `low`, so the result can safely be cast to an integer."""
    return select(value > low, select(value < high, value, high), low)


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    """Broadcasts shapes by numpy's rule. Where only a run can tell which size is 1, the run checks and decides."""
    message = f"the shapes {' and '.join(map(show, shapes))} do not broadcast"

    def join(a: Size, b: Size) -> Size:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        require(same(a, b) | same(a, 1) | same(b, 1), message)
        return sizes.broadcast(a, b)

    rank = max(map(len, shapes))
    return tuple(reduce(join, column) for column in zip(*((1,) * (rank - len(s)) + tuple(s) for s in shapes)))


def require_broadcast(x: Buffer, shape: Sequence[Size], what: str) -> None:
    message = f"{what} has shape {show(x.shape)}, which does not broadcast to {show(shape)}"
    require(x.rank <= len(shape), message)
    for have, want in zip(reversed(x.shape), reversed(shape)):
        require(same(have, want) | same(have, 1), message)


def broadcast_index(shape: Sequence[Size], i: Sequence[Size]) -> Shape:
    """Returns the index at which an operand of `shape` is read for element `i` of the broadcast result."""

    def place(extent: Size, index: Size) -> Size:
        return 0 if extent == 1 else index if sizes.bounds(extent)[0] > 1 else sizes.least(index, extent - 1)

    return tuple(map(place, shape, i[len(i) - len(shape) :]))


def broadcast(x: Buffer, i: Sequence[Size]) -> Expr:
    return x[broadcast_index(x.shape, i)]


def elementwise(function: Callable[..., Expr], *operands: Buffer) -> Buffer:
    shape = broadcast_shape(*(x.shape for x in operands))
    return compute(shape, lambda i: function(*(broadcast(x, i) for x in operands)))


def piecewise(position: Size, lengths: Sequence[Size], piece: Callable[[int, Size], Expr]) -> Expr:
    """Lays pieces of these `lengths` end to end, bisects for the one at `position`, and returns `piece(n, offset)`."""
    if not lengths:
        raise Malformed("there is nothing to choose from")

    def search(first: int, last: int, offset: Size) -> Expr:
        if first == last:
            return piece(first, offset)
        middle = (first + last + 1) // 2
        left = sizes.total(lengths[first:middle])
        return guard(below(offset, left), search(first, middle - 1, offset), search(middle, last, offset - left))

    return search(0, len(lengths) - 1, position)
