"""Gathers stages in which each row of a result needs only the same row of the results before it into a `Group`.

A task can then take a few rows through all of them, and the results in between never leave its cache:

    top[r] = max(x[r, k])                             scores[r, j] = sum(q[r, k] * keys[j, k])
    e[r, j] = exp(x[r, j] - top[r])                   shares[r, :] = softmax(scores[r, :])
    y[r, j] = e[r, j] / sum(e[r, k])                  y[r, j] = sum(shares[r, k] * values[k, j])

A first pass gathers reductions, as on the left. A second gathers contractions with those groups, as on the right. It
finds attention however that was spelt, since scales, masks and tests for NaN are by now inside these stages.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Apply, Buffer, Const, Expr, Load, Scope
from compiler.ir.guards import inside
from compiler.ir.loops import Compute, Group, LoopFunction, expressions
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, typical
from compiler.ir.traverse import Rewriter, find, on_loads, renaming, walk
from compiler.lower.axes import normalised, value_at_offset
from compiler.lower.choices import Choices
from compiler.lower.contraction import Contraction, contraction_of
from compiler.lower.op_patterns import OpPattern, hardest, pattern_of
from compiler.lower.segments import Segment, with_provenance

_MOST_ROW_STAGES, _MOST_ROW_BYTES = 12, 1 << 20
_MOST_CHAINED_STAGES, _MOST_CHAINED_ROW_BYTES = 4, 1 << 17
_MANY_ROWS = 64
_CHAINING = ("stored whole", "chained")  # These are the options for the result that passes to a product with weights.


class _Members(NamedTuple):
    """The stages that have been gathered, in order. A stage that is still alone has no number of `rows`."""

    stages: tuple[LoopFunction, ...]
    rows: Size | None = None


def group_reductions(segment: Segment) -> Segment:
    def rows_with(stage: LoopFunction, group: _Members) -> Size | None:
        stages, compute = (stage, *group.stages), stage.compute
        is_hard = hardest(stages) in (OpPattern.OUT_FUSABLE, OpPattern.OPAQUE)
        if not compute or is_hard or len(stages) > _MOST_ROW_STAGES:
            return None
        if group.rows is not None:
            return group.rows
        # A reduction whose vectors would run across the rows is better off as a kernel of its own.
        sums_neighbours = any(
            sizes.stride(x.offset, k) == 1 for x in find(compute.value, Load) for k in compute.summed[-1:]
        )
        return compute.output.size if pattern_of(stage) == OpPattern.REDUCTION and sums_neighbours else None

    return _gather(segment, rows_with, _MOST_ROW_BYTES)


def group_contractions(
    segment: Segment, is_tiled: Callable[[Contraction], bool], cache_bytes: int, choices: Choices
) -> Segment:
    """The stages form a chain, which ends in a contraction. Only those that `is_tiled` accepts take part."""

    def tiled(stage: LoopFunction) -> Contraction | None:
        found = contraction_of(stage)
        return found if found and is_tiled(found) else None

    def has_weights(contraction: Contraction | None) -> bool:
        return contraction is not None and any(x.buffer in segment.constants for x in find(contraction.b, Load))

    def rows_with(stage: LoopFunction, group: _Members) -> Size | None:
        result, first, last = stage.outputs[0], tiled(stage), tiled(group.stages[-1])
        if not last or len(group.stages) == _MOST_CHAINED_STAGES or not (first.m == last.m if first else stage.group):
            return None
        reader = tiled(group.stages[0])
        if len(segment.readers[result]) > 1 or result not in group.stages[0].inputs:
            return None
        if reader and any(load.buffer is result for load in find(reader.b, Load)):
            return None
        if has_weights(last):
            # Every task reads all the weights, so it pays only if those stay in the cache and the result would not.
            weights = [x for x in (*stage.inputs, *(x.buffer for x in find(last.b, Load))) if x in segment.constants]
            fit = sum(x.type.max_bytes for x in weights) <= cache_bytes // 2
            pays = fit and typical(result.size) * result.dtype.bytes > cache_bytes
            both = replace(with_provenance(group.stages[-1], stage), body=stage.body + group.stages[-1].body)
            pays = choices.pick("algorithm", both, _CHAINING[pays], lambda: _CHAINING) == _CHAINING[True]
        else:
            pays = not has_weights(first)
        return last.batches * last.m if pays else None

    return _gather(
        segment.of([_without_dividing(x, segment) for x in segment.stages]), rows_with, _MOST_CHAINED_ROW_BYTES
    )


def _without_dividing(stage: LoopFunction, segment: Segment) -> LoopFunction:
    """Multiplies a product by the reciprocal of a constant divisor, if its only reader is a softmax.

    With short heads the division takes a fifth of attention's time. The result may differ in its last place, which a
    softmax never magnifies beyond the product's own rounding."""
    if not contraction_of(stage) or not segment.is_private(stage):
        return stage
    readers = [segment.stages[n] for n in segment.readers[stage.outputs[0]]]
    nodes = walk(*expressions(readers[0].body)) if len(readers) == 1 and readers[0].group else ()
    operations = {(type(node), node.op) for node in nodes if isinstance(node, Apply | Reduce)}
    if not operations >= {(Reduce, "max"), (Apply, "exp_flushed"), (Reduce, "add")}:
        return stage

    def multiplied(node: Expr) -> Expr:
        match node:
            case Apply("div", (Reduce() as total, Const(divisor, DType.FLOAT32))) if 2**-64 < abs(divisor) < 2**64:
                return total * (1 / divisor)
        return node

    return stage.rewritten(Rewriter(multiplied))


def one_row(group: Group, row: Axis) -> list[Compute]:
    """Each stage's work for one row of a group without contractions. The results in between hold only that row."""
    stages = [_row_of(stage, row) for stage in group.body if isinstance(stage, Compute)]
    rows = {stage.output: replace(stage.output, shape=stage.shape) for stage in stages[:-1]}

    def within_row(load: Load) -> Expr:
        local = rows.get(load.buffer)
        return local[load.offset - row.index * local.size] if local else load

    return [normalised(stage.rewritten(on_loads(within_row))) for stage in stages]


def _gather(
    segment: Segment, rows_with: Callable[[LoopFunction, _Members], Size | None], most_row_bytes: int
) -> Segment:
    """Goes from the last stage to the first, and offers each to the group that holds all of its readers.

    `rows_with` says how many rows the group would have with the stage, or gives None to refuse it."""
    groups: dict[int, _Members] = {}
    roots: dict[int, int] = {}
    for position, stage in reversed(list(enumerate(segment.stages))):
        owners = {roots[reader] for output in stage.outputs for reader in segment.readers[output]}
        root = owners.pop() if len(owners) == 1 and segment.is_private(stage) else None
        rows = None if root is None else rows_with(stage, groups[root])
        if root is not None and rows is not None and _stays_in_rows(stage, groups[root], rows, most_row_bytes):
            roots[position], groups[root] = root, _Members((stage, *groups[root].stages), rows)
        else:
            roots[position], groups[position] = position, _Members((stage,))
    return segment.of([_joined(groups[position]) for position in sorted(groups)])


def _stays_in_rows(stage: LoopFunction, group: _Members, rows: Size, most_row_bytes: int) -> bool:
    """Whether each row of the stage's result is written and read only in the course of that same row."""
    result = stage.outputs[0]
    length = result.size // rows
    # A long row leaves the cache. That is a small price where there can be many rows, for not storing them all.
    if sizes.largest(rows) < _MANY_ROWS and typical(length) * result.dtype.bytes > most_row_bytes:
        return False
    for member in (stage, *(each for each in group.stages if result in each.inputs)):
        if not (found := _by_row(member, rows)):
            return False
        row, computes = found
        nodes = walk(*(part for compute in computes for part in (compute.target, compute.value)))
        places = (node for node in nodes if isinstance(node, Load) and node.buffer is result)
        if any(inside([place.offset - row * length], [length]) is not TRUE for place in places):
            return False
    return True


def _by_row(stage: LoopFunction, rows: Size) -> tuple[Size, list[Compute]] | None:
    """The stage's work, with a formula for the row that it is at. It is None unless the stage has this many rows."""
    row = Axis("row", rows)
    if stage.group:
        return (row.index, one_row(stage.group, row)) if stage.group.rows == rows else None
    if not stage.compute or stage.compute.output.size // rows * rows != stage.compute.output.size:
        return None
    if found := contraction_of(stage):
        return (found.global_row, [stage.compute]) if found.batches * found.m == rows else None
    return row.index, [_row_of(stage.compute, row)]


@lru_cache(maxsize=1 << 8)
def _row_of(compute: Compute, row: Axis) -> Compute:
    column = Axis("column", compute.output.size // row.extent)
    offset = row.index * column.extent + column.index
    return Compute(compute.output[offset], (column,), value_at_offset(compute, offset))


def _joined(members: _Members) -> LoopFunction:
    """The results in between get names by their position, so that equal groups can share a kernel."""
    *producers, last = members.stages
    if members.rows is None:
        return last
    stem = "block" if contraction_of(last) else "row"
    results = (stage.outputs[0] for stage in producers)
    local = {x: Buffer(f"{stem}{n}", x.dtype, x.shape, scope=Scope.LOCAL) for n, x in enumerate(results)}
    group = Group(members.rows, tuple(stmt for stage in members.stages for stmt in stage.body))
    joined = replace(with_provenance(last, *producers), body=(group,)).rewritten(renaming(local))
    return joined.with_attr("op_pattern", hardest(members.stages))
