"""Fuses reductions over the same rows with the stages between them, so that a row stays in the nearest cache.

top[r] = max(x[r, k])                        for r:
e[r, j] = exp(x[r, j] - top[r])                  top[0] = max(x[r, k])
scale[r] = 1 / sum(e[r, k])         becomes      e[j] = exp(x[r, j] - top[0])
y[r, j] = e[r, j] * scale[r]                     scale[0] = 1 / sum(e[k])
                                                 y[r, j] = e[j] * scale[0]
"""

from dataclasses import dataclass, replace

from compiler.ir import sizes
from compiler.ir.expr import TRUE, Buffer, Load
from compiler.ir.guards import inside
from compiler.ir.loops import Allocate, Block, Compute, For, LoopFunction
from compiler.ir.sizes import Axis, Size
from compiler.ir.traverse import find, on_loads
from compiler.lower.axes import normalised, value_at_offset
from compiler.lower.op_patterns import OpPattern, hardest, pattern_of
from compiler.lower.segments import Segment, absorbing

_MOST_STAGES = 12
_MOST_ROW_BYTES = 1 << 20


@dataclass(frozen=True)
class _Group:
    """Once it has a `row`, `body` is the work for one of them."""

    stages: tuple[LoopFunction, ...]
    row: Axis | None = None
    body: tuple[Compute, ...] = ()


def fuse_rows(segment: Segment) -> Segment:
    return segment.of([_kernel(group) for group in segment.grouped(lambda stage: _Group((stage,)), _joined)])


def _joined(stage: LoopFunction, group: _Group) -> _Group | None:
    stages, compute = (stage, *group.stages), stage.compute
    if not compute or len(stages) > _MOST_STAGES or hardest(stages) in (OpPattern.OUT_FUSABLE, OpPattern.OPAQUE):
        return None
    if group.row is None:
        if pattern_of(stage) != OpPattern.REDUCTION or not _sums_neighbours(compute):
            return None
        row = Axis("row", compute.output.size)
        last = group.stages[0].compute and _one_row(group.stages[0].compute, row)
        return _joined(stage, replace(group, row=row, body=(last,))) if last else None

    first = _one_row(compute, group.row)
    if first is None:
        return None
    (length,) = first.shape
    start, local = group.row.index * length, Buffer(f"row{len(stages) - 1}", first.output.dtype, (length,))
    loads = [load for each in group.body for load in find(each.value, Load) if load.buffer is compute.output]
    if local.type.max_bytes > _MOST_ROW_BYTES or not all(
        _is_in_row(x.offset - start, length, group.row) for x in loads
    ):
        return None
    moved = on_loads(lambda load: local[load.offset - start] if load.buffer is compute.output else load)
    body = [Compute(each.target, each.axes, moved.expr(each.value)) for each in group.body]
    return _Group(stages, group.row, (Compute(local[first.axes[0].index], first.axes, first.value), *body))


def _sums_neighbours(compute: Compute) -> bool:
    """Otherwise its vectors run across rows, and it is better off as a kernel of its own."""
    return any(sizes.stride(load.offset, compute.all_axes[-1]) == 1 for load in find(compute.value, Load))


def _is_in_row(offset: Size, length: Size, row: Axis) -> bool:
    return row not in sizes.variables(offset) and inside([offset], [length]) is TRUE


def _one_row(compute: Compute, row: Axis) -> Compute | None:
    length = compute.output.size // row.extent
    if length * row.extent != compute.output.size:
        return None
    column = Axis("column", length)
    offset = row.index * length + column.index
    return Compute(compute.output[offset], (column,), value_at_offset(compute, offset))


def _kernel(group: _Group) -> LoopFunction:
    *producers, last = group.stages
    if group.row is None:
        return last
    body: Block = (*(Allocate(each.output) for each in group.body[:-1]), *map(normalised, group.body))
    kernel = replace(absorbing(last, *producers), body=(For(group.row, body),))
    return kernel.with_attr("op_pattern", hardest(group.stages)).with_attr("rows", 1)
