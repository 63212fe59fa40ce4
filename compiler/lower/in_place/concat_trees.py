"""Has each leaf of a tree of Concats write its own part of the root's result.

A Concat of many operands is such a tree, as `lower.wide` explains. It would copy each element once for each level.

    t[i] = guard(i < 4, a[i], b[i - 4])                       y[i] = guard(i < 4, a[i], b[i - 4])
    u[i] = guard(i < 4, c[i], d[i - 4])         becomes       y[8 + i] = guard(i < 4, c[i], d[i - 4])
    y[i] = guard(i < 8, t[i], u[i - 8])

A part reads its start, here the 8, from a table. Parts of equal shapes then share one kernel.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Load, trusted_index
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.traverse import find
from compiler.lower.axes import normalised, value_at_offset
from compiler.lower.constants import Constants
from compiler.lower.in_place.pieces import chooses_pieces, cuts_along, pieces_between, whole_copy, with_unit_stride
from compiler.lower.segments import Segment, with_provenance


def flatten_concat_trees(segment: Segment) -> Segment:
    """The buffers must be flat. Afterwards a stage may write only a part of its result, which no other pass expects."""
    # A stage can move into its reader if it chooses between pieces, and its result is loaded in just one place.
    loads = Counter(x.buffer for stage in segment.stages if stage.compute for x in find(stage.compute.value, Load))
    movable = {
        compute.output: stage
        for stage in segment.stages
        if (compute := stage.compute) and chooses_pieces(compute)
        if segment.is_private(stage) and loads[compute.output] == len(segment.readers[compute.output]) == 1
    }
    stages: list[LoopFunction] = []
    read = set[Buffer]()
    for stage in reversed(segment.stages):
        if any(y in movable and y not in read for y in stage.outputs):
            continue  # Its reader has taken it in.
        parts = list(_parts(stage, movable))
        stages += parts if parts == [stage] else _with_starts_in_tables(parts, segment.constants)
        read.update(x for part in parts for x in part.inputs)
    return segment.of(stages[::-1])


def _parts(root: LoopFunction, movable: Mapping[Buffer, LoopFunction]) -> Iterator[LoopFunction]:
    """Yields the stages that together write the root's result, from its end to its start."""
    pending = [root]
    while pending:
        stage = pending.pop()
        if not (pieces := _around_copies(stage, movable)):
            yield stage
        for piece in pieces:
            producer = _copied(piece, movable)
            if producer and producer.compute and isinstance(piece.value, Load):
                inlined = replace(piece, value=value_at_offset(producer.compute, piece.value.offset))
                pending.append(with_provenance(stage.computing(normalised(inlined)), producer))
            else:
                pending.append(stage.computing(normalised(piece)))


def _around_copies(stage: LoopFunction, movable: Mapping[Buffer, LoopFunction]) -> list[Compute]:
    """Cuts the stage before and after each piece that only copies a movable result. Without one, the list is empty."""
    compute = stage.compute
    if compute and compute.reduction is None and any(x in movable for x in stage.inputs):
        for axis in compute.axes:
            cuts = cuts_along(compute, axis)
            pieces = zip(pairwise(cuts), pieces_between(compute, axis, cuts))
            if ends := {end for both, piece in pieces if _copied(piece, movable) for end in both}:
                return pieces_between(compute, axis, [cut for cut in cuts if cut in {0, *ends, axis.extent}])
    return []


def _copied(piece: Compute, movable: Mapping[Buffer, LoopFunction]) -> LoopFunction | None:
    """Returns the movable stage whose whole result the piece copies, if there is one."""
    load = whole_copy(piece)
    return None if load is None else movable.get(load.buffer)


def _with_starts_in_tables(parts: Sequence[LoopFunction], constants: Constants) -> Iterator[LoopFunction]:
    """A start may be a formula, such as `48 * length`. Its numeric factor goes into the table."""
    computes = [part.compute for part in parts if part.compute]
    starts = [sizes.substitute(each.target.offset, dict.fromkeys(each.axes, 0)) for each in computes]
    factors = [math.gcd(*(coefficient for _, coefficient in sizes.terms(start))) for start in starts]
    limit = max(factors) + 1
    for part, compute, start, factor in zip(parts, computes, starts, factors, strict=True):
        axes, offset = compute.axes, compute.target.offset
        if factor:
            table = constants.given(f"start~{factor}", np.array([factor], np.int64))
            offset += trusted_index(table[0], limit) * (start // factor) - start
        yield part.computing(with_unit_stride(Compute(compute.output[offset], axes, compute.value)))
