"""A stage that only re-indexes a buffer is no code: its readers index that buffer instead.

t[i, j] = x[j, i];  y[i] = sum(t[i, k])      becomes      y[i] = sum(x[k, i])
"""

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Expr, Load
from compiler.ir.graph import origins_of
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.traverse import cost, find, on_loads, walk
from compiler.lower.op_patterns import OpPattern, hardest, pattern_of
from compiler.lower.segments import Segment, absorbing

# A chain of views is cut by a copy before its index arithmetic, or the list of its nodes, grows without bound.
MOST_ATOMS = 32
_MOST_NODES = 256


def inline_views(segment: Segment) -> Segment:
    views: dict[Buffer, LoopFunction] = {}

    def through(load: Load) -> Expr:
        view = views.get(load.buffer)
        return view.compute.at(load.indices) if view and view.compute else load

    stages = []
    for stage in segment.stages:
        if used := [views[buffer] for buffer in stage.inputs if buffer in views]:
            stage = absorbing(stage.rewritten(on_loads(through)), *used)
            if pattern_of(stage) in (OpPattern.ELEMENTWISE, OpPattern.BROADCAST):
                stage = stage.with_attr("op_pattern", hardest([stage, *used]))
        is_view = pattern_of(stage) != OpPattern.OPAQUE and stage.compute and _is_view(stage.compute)
        if is_view and len(origins_of(stage)) <= _MOST_NODES:
            views[stage.outputs[0]] = stage
        if stage.outputs[0] not in views or not segment.is_private(stage):
            stages.append(stage)
    return segment.of(stages)


def index_complexity(value: Expr) -> int:
    """The most atoms in any one offset."""
    return max((len(list(sizes.atoms(load.offset))) for load in find(value, Load)), default=0)


def _is_view(compute: Compute) -> bool:
    """One plain load, or a value that costs less than a load."""
    value = compute.value
    if isinstance(value, Load):
        return len(list(walk(value))) == 1 and index_complexity(value) <= MOST_ATOMS
    return compute.reduction is None and not find(value, Load) and cost(value) <= 1
