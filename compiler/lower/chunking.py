"""Cuts a reduction over many rows of a large operand into chunks of rows, so that memory is read in order.

Summed down its whole length, each column would take a little from every row, and few columns give few tasks.

    y[c] = sum(x[r, c])      becomes      chunks[n, c] = sum(x[n * 16 + r, c]);   y[c] = sum(chunks[n, c])

A row is the run of the operand that lies between one summed line and the next, such as a pixel's channels. Its
innermost axes may be summed too, as the channels of a group are, and the second stage then sums over those.
"""

from collections.abc import Iterator

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Load, below, guard
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten, point
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axes, Axis, ceil_divide, extents, product, typical
from compiler.ir.traverse import find, substitute
from compiler.lower.axes import normalised
from compiler.lower.op_patterns import OpPattern, pattern_of
from compiler.lower.segments import Segment

_CHUNK_ROWS = 16
_MANY_ROWS = 128
_LEAST_ROW = 16
_LEAST_ELEMENTS = 1 << 17  # A smaller operand lies in a cache, where the order matters little.


def chunk_reductions(segment: Segment) -> Segment:
    return segment.of([each for stage in segment.stages for each in _chunked(stage)])


def _chunked(stage: LoopFunction) -> Iterator[LoopFunction]:
    compute = stage.compute
    total = compute.reduction if compute and pattern_of(stage) == OpPattern.REDUCTION else None
    row = _row(compute, total) if compute and total is not None and isinstance(total.op, str) else ()
    if not (compute and total is not None and row):
        yield stage
        return
    across = tuple(axis for axis in total.axes if axis not in row)
    count = product(extents(across))
    chunk, line = Axis("chunk", ceil_divide(count, _CHUNK_ROWS)), Axis("line", _CHUNK_ROWS)
    axes = (*(axis for axis in compute.axes if axis not in row), chunk, *row)
    chunks = Buffer(f"{compute.output.name}~chunks", total.dtype, (product(extents(axes)),))
    place = chunks[flatten(axes, extents(axes))]
    number = chunk.index * _CHUNK_ROWS + line.index
    term = guard(below(number, count), substitute(total.body, point(across, number)), total.identity[0])
    yield stage.computing(normalised(Compute(place, axes, Reduce(total.op, (line,), term))))
    rest = Reduce(total.op, (chunk, *(axis for axis in row if axis in total.axes)), place)
    yield stage.computing(normalised(compute.replacing(total, rest)))


def _row(compute: Compute, total: Reduce) -> Axes:
    """The axes of a row of the largest operand, outermost first. There are none if chunks would gain nothing."""
    operand = max(find(total, Load), key=lambda load: typical(load.buffer.size), default=None)
    if operand is None or not _LEAST_ELEMENTS <= compute.steps <= typical(operand.buffer.size):
        return ()
    by_stride = {sizes.stride(operand.offset, axis): axis for axis in compute.all_axes if axis.extent != 1}
    row: Axes = ()
    while (axis := by_stride.pop(product(extents(row)), None)) is not None:
        if axis in total.axes and any(each in compute.axes for each in row):
            break
        row = (axis, *row)
    inner = [axis for axis in row if axis in total.axes]
    rows = typical(product(total.shape)) // max(typical(product(extents(inner))), 1)
    is_wide = len(inner) < len(row) and typical(product(extents(row))) >= _LEAST_ROW
    return row if is_wide and rows >= _MANY_ROWS else ()
