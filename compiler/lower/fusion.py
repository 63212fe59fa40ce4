"""Fuses stages into their readers, by their op patterns.

A stage joins a group only when all its readers are in that group, so a diamond fuses:

         conv                 `add` and `tanh` join `mul`, and then `conv` has its readers in one group
        /    \\
      add    tanh             y[i] = (t + 1) * tanh(t),  where t = sum(x[..] * w[..])
        \\    /
         mul

The first pass follows aligned loads, and gives each reduction its elementwise followers as an epilogue. Only then
does the second inline what is left through other indices, or an activation would leave its product for the next pad.
"""

from collections.abc import Callable
from functools import partial

from compiler.ir import sizes
from compiler.ir.expr import Load, Local
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.traverse import find, on_loads, replace, walk
from compiler.lower.axes import normalised, value_at_offset
from compiler.lower.op_patterns import OpPattern, hardest, is_aligned, pattern_of
from compiler.lower.segments import Segment, absorbing
from compiler.lower.views import MOST_ATOMS, index_complexity

_MOST_NODES = 160  # In one expression. It bounds the time of this pass, and the C compiler's.

Rule = Callable[[Compute, Compute, OpPattern], Compute | None]


def fuse_epilogues(segment: Segment) -> Segment:
    return _fuse(segment, _through_aligned_loads)


def inline_producers(segment: Segment) -> Segment:
    return _fuse(segment, _through_any_index)


def _fuse(segment: Segment, rule: Rule) -> Segment:
    """`rule` gets a producer, the group so far and the group's pattern. It gives the two as one, or None."""
    groups, old = segment.grouped(lambda stage: stage, partial(_joined, rule=rule)), set(segment.stages)
    return segment.of([g.computing(normalised(g.compute)) if g.compute and g not in old else g for g in groups])


def _joined(producer: LoopFunction, group: LoopFunction, rule: Rule) -> LoopFunction | None:
    pattern = hardest([producer, group])
    if pattern == OpPattern.OPAQUE or not (producer.compute and group.compute):
        return None
    fused = rule(producer.compute, group.compute, pattern_of(group))
    if fused is None or len(list(walk(fused.value))) > _MOST_NODES or index_complexity(fused.value) > MOST_ATOMS:
        return None
    return absorbing(group.computing(fused), producer).with_attr("op_pattern", pattern)


def _loads_of(producer: Compute, group: Compute) -> tuple[list[Load], bool]:
    """The group's loads of the producer's result, and whether any is inside its reduction."""
    summed = [] if group.reduction is None else find(group.reduction, Load)
    loads = [load for load in find(group.value, Load) if load.buffer is producer.output]
    return loads, any(load.buffer is producer.output for load in summed)


def _through_aligned_loads(producer: Compute, group: Compute, pattern: OpPattern) -> Compute | None:
    loads, is_summed = _loads_of(producer, group)
    if is_summed or len(loads) != 1 or not is_aligned(loads[0], group):
        return None
    if producer.reduction is None:
        return Compute(
            group.target, group.axes, replace(group.value, loads[0], value_at_offset(producer, loads[0].offset))
        )
    if group.reduction is not None:
        return None
    # The group moves to the reduction's axes, which its schedule needs.
    offset, hole = producer.target.offset, Local("hole", producer.output.dtype, 1)
    epilogue = value_at_offset(Compute(group.target, group.axes, replace(group.value, loads[0], hole)), offset)
    return Compute(group.output[offset], producer.axes, replace(epilogue, hole, producer.value))


def _through_any_index(producer: Compute, group: Compute, pattern: OpPattern) -> Compute | None:
    loads, is_summed = _loads_of(producer, group)
    if producer.reduction is not None or len(loads) != 1 or (is_summed and pattern == OpPattern.OUT_FUSABLE):
        return None
    axes = group.all_axes if is_summed else group.axes
    is_one_to_one = all(sizes.stride(loads[0].offset, axis) not in (None, 0) for axis in axes)
    if not is_one_to_one and sizes.typical(sizes.product(a.extent for a in axes)) > producer.steps:
        return None  # Some elements would be computed again.
    inline = on_loads(lambda load: value_at_offset(producer, load.offset) if load.buffer is producer.output else load)
    return Compute(group.target, group.axes, inline.expr(group.value))
