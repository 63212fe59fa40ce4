"""How an operator's definition is written: as a Python function from buffers to buffers.

    def row_sums(x):
        rows, columns = x.shape
        return compute([rows], lambda i: reduce("add", [columns], lambda k: x[i[0], k[0]]))

`trace` runs such a function on placeholders, and records each `compute`, `procedure`, `require` and so on as a step.
The result types come out of the same trace, so they cannot disagree with the value.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from compiler.ir import clamps, sizes
from compiler.ir.builder import Builder
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import FALSE, TRUE, Buffer, Expr, cast, index, non_negative
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Reduce, Reducer
from compiler.ir.sizes import Axis, Dim, DrawCount, OpenDim, Shape, Size
from compiler.ir.steps import Branch, Definition, ReadSize, Repeat, Require, Step, Steps, rewrite_steps
from compiler.ir.traverse import renaming
from compiler.ir.types import TensorType
from compiler.limits import OPEN

TYPICAL_DATA_SIZE = 256
"""Schedules and estimates assume this value for a data-dependent size that nothing limits."""


class Malformed(Exception):
    """The call breaks the operator's rules. The message says what was required and what was found."""


class Unsupported(Exception):
    """The call is valid, but cannot be compiled. The message says what can be."""


@dataclass
class _Trace:
    label: str
    bound: int | None
    blocks: list[list[Step]] = field(default_factory=lambda: [[]])
    constants: dict[Buffer, Array] = field(default_factory=dict)
    buffer_numbers: Iterator[int] = field(default_factory=lambda: count(1))
    dim_numbers: Iterator[int] = field(default_factory=lambda: count(1))


_current: ContextVar[_Trace] = ContextVar("trace")


def trace(
    define: Callable[..., Buffer | Sequence[Buffer]],
    operands: Sequence[TensorType | None],
    *,
    label: str = "size",
    bound: int | None = None,
) -> Definition:
    """Runs `define` on placeholders. Data-dependent sizes are named after `label`, and limited by `bound`."""
    given = [type and Buffer(f"x{position}", type.dtype, type.shape) for position, type in enumerate(operands)]
    state = _Trace(label, bound)
    token = _current.set(state)
    try:
        returned = define(*given)
        results: list[Buffer] = []
        for result in [returned] if isinstance(returned, Buffer) else returned:
            results.append(copy(result) if result in [*given, *results] or result in state.constants else result)
    finally:
        _current.reset(token)
    params = tuple(param for param in given if param)
    return Definition(params, tuple(results), tuple(state.blocks[0]), state.constants)


def declare(dtype: DType, shape: Sequence[Size]) -> Buffer:
    """A buffer that nothing has written yet."""
    for extent in shape:
        require(non_negative(extent), f"a result would have the negative size {extent}")
    return _new_buffer(dtype, shape)


def _new_buffer(dtype: DType, shape: Sequence[Size]) -> Buffer:
    return Buffer(f"t{next(_current.get().buffer_numbers)}", dtype, tuple(shape))


def compute(shape: Sequence[Size], element: Callable[[Shape], Expr], *, into: Buffer | None = None) -> Buffer:
    """The tensor that has `element(i)` at each index `i`. Only control flow needs to write `into` a given buffer."""
    shape = shape if into else list(map(clamps.simplified, shape))
    axes = tuple(Axis(f"i{position}", extent) for position, extent in enumerate(shape))
    indices = tuple(axis.index for axis in axes)
    value = element(indices)
    output = into or declare(value.dtype, shape)
    _add(LoopFunction("compute", (output,), (Compute(output[indices], axes, value),)))
    return output


def copy(x: Buffer, *, into: Buffer | None = None) -> Buffer:
    return compute((into or x).shape, lambda i: x[i], into=into)


def converted(x: Buffer, dtype: DType) -> Buffer:
    return x if x.dtype == dtype else compute(x.shape, lambda i: cast(x[i], dtype))


def reduce(op: str | Reducer, shape: Sequence[Size], element: Callable[[Shape], Expr]) -> Expr:
    """The `add`, `mul`, `max` or `min` of `element(k)` over a shape. One `compute` can hold one reduction.

    For a `Reducer`, `element` gives `Terms`."""
    axes = tuple(Axis(f"k{position}", extent) for position, extent in enumerate(shape))
    whole = Reduce(op, axes, element(tuple(axis.index for axis in axes)))
    longer = tuple(axis for axis in axes if axis.extent != 1)
    return whole.result(whole.identity) if 0 in shape else whole.over(longer, whole.terms)


def table(array: Array) -> Buffer:
    """A constant buffer that holds `array`."""
    buffer = declare(DType(array.dtype.name), array.shape)
    _current.get().constants[buffer] = np.asarray(array)
    return buffer


@contextmanager
def procedure(*outputs: Buffer) -> Iterator[Builder]:
    """Yields a builder for plain loops that write the outputs, where no index expression can describe them."""
    builder = Builder()
    yield builder
    _add(LoopFunction("procedure", outputs, builder.body))


def require(condition: Expr | bool, message: str) -> None:
    """Checks a condition on sizes: now if it can be decided, or else in every run."""
    if condition is False or condition is FALSE:
        raise Malformed(message)
    if isinstance(condition, Expr) and condition is not TRUE:
        _add(Require(condition, message))


def fail(message: str) -> None:
    """Ends any run that gets here."""
    _add(Require(FALSE, message))


def new_dim(limit: Size | None, *, low: int = 0) -> Dim:
    """A new data-dependent size. It is at most `limit`, and at most the user's bound. Without either, it is open."""
    state = _current.get()
    high = max(min(sizes.largest(each) for each in (limit, state.bound, OPEN - 1) if each is not None), low)
    is_open = state.bound is None and (limit is None or sizes.is_open(limit))
    expected = sizes.typical(limit) if limit is not None else TYPICAL_DATA_SIZE if is_open else high
    name = f"{state.label}#{next(state.dim_numbers)}"
    return (OpenDim if is_open else Dim)(name, low, high, min(max(expected, low), high))


def read_size(value: Expr, dim: Dim) -> Dim:
    """Makes the host set the data-dependent size `dim` to `value`, and returns `dim`."""
    _add(ReadSize(cast(value, DType.INT64), dim))
    return dim


def count_draw() -> Dim:
    """A counter that rises each time the call runs. It is data-dependent, so the call is never folded or shared."""
    state, period = _current.get(), 1 << 30
    draws = DrawCount(f"{state.label}#{next(state.dim_numbers)}", 0, period - 1, 0)
    return read_size(index((draws + 1) % period), draws)


def branch(condition: Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    """Runs one of two blocks. They hand on their results by writing `into` the same buffers."""
    _add(Branch(condition, _record_steps(then), _record_steps(otherwise)))


def repeat(counter: Dim, condition: Expr, state: Sequence[Buffer], body: Callable[[], Sequence[Buffer]]) -> None:
    """Runs `body` while the condition holds, and copies its results over `state`. It leaves the count in `counter`."""
    following: list[Buffer] = []
    steps = _record_steps(lambda: following.extend(copy(result) if result in state else result for result in body()))
    update = _record_steps(lambda: [copy(new, into=old) for old, new in zip(state, following, strict=True)])
    _add(Repeat(condition, counter, steps, update))


def inline(definition: Definition, operands: Sequence[Buffer]) -> tuple[Buffer, ...]:
    """Applies another definition, and returns its results."""
    names = dict(zip(definition.params, operands, strict=True))
    for buffer in (*definition.buffers, *definition.results):
        if buffer in definition.constants:
            names[buffer] = table(definition.constants[buffer])
        elif buffer not in names:
            names[buffer] = _new_buffer(buffer.dtype, buffer.shape)
    _add(*rewrite_steps(definition.steps, renaming(names)))
    return tuple(names[result] for result in definition.results)


def _add(*steps: Step) -> None:
    _current.get().blocks[-1].extend(steps)


def _record_steps(write: Callable[[], object]) -> Steps:
    blocks = _current.get().blocks
    blocks.append([])
    write()
    return tuple(blocks.pop())
