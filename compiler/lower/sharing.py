"""Computes equal stages of different calls only once, as when two products each quantise the same operand.

Sharing begins at a reduction, and goes on through whatever reads a shared result. Other equal stages are left apart,
since each may yet fuse into its own reader.
"""

from collections.abc import Hashable

from compiler.ir.expr import Buffer
from compiler.ir.loops import LoopFunction
from compiler.ir.traverse import renaming
from compiler.lower.segments import Segment, with_provenance


def share_stages(segment: Segment) -> Segment:
    stages: list[LoopFunction] = []
    positions: dict[Hashable, int] = {}  # This has the first stage that computes each value.
    merged: dict[Buffer, Buffer] = {}
    for stage in segment.stages:
        if reads_shared := not merged.keys().isdisjoint(stage.inputs):
            stage = stage.rewritten(renaming(merged))
        compute = stage.compute if segment.is_private(stage) else None
        first = positions.setdefault((compute.axes, compute.value), len(stages)) if compute else len(stages)
        if compute and first < len(stages) and (reads_shared or compute.reduction is not None):
            merged[compute.output] = stages[first].outputs[0]
            stages[first] = with_provenance(stages[first], stage)
        else:
            stages.append(stage)
    return segment.of(stages)
