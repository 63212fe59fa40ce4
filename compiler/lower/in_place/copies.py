"""Has a stage write straight into a kept result that would only be a copy of its own.

    t[i] = exp(x[i])                               y[i] = exp(x[i])
    y[i] = t[i]                       becomes
    z[j] = sum(t[k] * w[k, j])                     z[j] = sum(y[k] * w[k, j])

A model has such a copy wherever it gives out a reshaped tensor that it also goes on with. The inliner leaves it, since
`t` has two readers. The buffers must be flat.
"""

from compiler.ir.expr import Buffer, Load
from compiler.ir.loops import LoopFunction
from compiler.ir.state import is_growing
from compiler.ir.traverse import renaming
from compiler.lower.op_patterns import is_aligned
from compiler.lower.segments import Segment, with_provenance


def forward_copies(segment: Segment) -> Segment:
    private = {stage.outputs[0] for stage in segment.stages if segment.is_private(stage)}
    copies: dict[Buffer, LoopFunction] = {}
    for stage in segment.stages:
        if not segment.is_private(stage) and (source := _copied(stage)) in private:
            copies.setdefault(source, stage)
    if not copies:
        return segment
    renamed, dropped = renaming({source: copy.outputs[0] for source, copy in copies.items()}), set(copies.values())
    stages = [
        with_provenance(x, *(copies[y] for y in x.outputs if y in copies)) for x in segment.stages if x not in dropped
    ]
    return segment.of([x if copies.keys().isdisjoint(x.params) else x.rewritten(renamed) for x in stages])


def _copied(stage: LoopFunction) -> Buffer | None:
    """The buffer whose elements the stage copies, all of them and in their order."""
    compute = stage.compute
    if not (compute and isinstance(load := compute.value, Load)) or is_growing(compute.output):
        return None
    return load.buffer if is_aligned(load, compute) else None
