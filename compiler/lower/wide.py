"""Keeps the number of a stage's operands small, however many its operator has.

Several passes take time that is quadratic in the operands of one stage, and so does the C compiler. A wide operator is
therefore a tree of narrow stages. Concat is defined as one, and `split_wide_stages` makes one of any wide arithmetic.
`in_place.concat_trees` later saves the copies between the levels of a Concat.
"""

from dataclasses import replace
from functools import cache

from compiler.ir.expr import Apply, Buffer, Cast, Expr, Load
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.traverse import find
from compiler.lower.segments import Segment

_WIDE = 32  # A stage with more operands than this is split.
_OPERANDS_PER_SPLIT = 16  # A subexpression is stored once it has this many loads.


def split_wide_stages(segment: Segment) -> Segment:
    return segment.of([each for stage in segment.stages for each in _split(stage)])


def _split(stage: LoopFunction) -> list[LoopFunction]:
    """Stores each subexpression that has enough operands. Those under a guard or a reduction stay where they are."""
    compute, stored = stage.compute, list[LoopFunction]()
    if not compute or len(stage.inputs) <= _WIDE:
        return [stage]

    @cache
    def narrowed(node: Expr) -> Expr:
        if not isinstance(node, Apply | Cast):
            return node
        value = node.rebuild(narrowed, lambda size: size)
        if node is compute.value or len(find(value, Load)) < _OPERANDS_PER_SPLIT:
            return value
        buffer = Buffer(f"{compute.output.name}~terms{len(stored)}", value.dtype, compute.shape)
        place = buffer[[axis.index for axis in compute.axes]]
        stored.append(stage.computing(Compute(place, compute.axes, value)))
        return place

    last = stage.computing(replace(compute, value=narrowed(compute.value)))
    return [*stored, last]
