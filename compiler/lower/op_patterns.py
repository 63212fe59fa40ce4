"""Classifies a stage by its index expressions, never by the operator that it came from."""

from collections.abc import Iterable
from enum import StrEnum

from compiler.ir import sizes
from compiler.ir.expr import Apply, Expr, Guard, Load
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten
from compiler.ir.traverse import find
from compiler.lower.segments import Segment


class OpPattern(StrEnum):
    """The kinds of stage, in order from the easiest to fuse to the hardest."""

    ELEMENTWISE = "elementwise"
    BROADCAST = "broadcast"
    INJECTIVE = "injective"
    REDUCTION = "reduction"
    OUT_FUSABLE = "out_fusable"
    OPAQUE = "opaque"


def pattern_of(stage: LoopFunction) -> OpPattern:
    """A stage that has the attribute keeps it, even if its indices have changed since."""
    return OpPattern(stage.attrs.get("op_pattern") or infer(stage))


def hardest(stages: Iterable[LoopFunction]) -> OpPattern:
    return max(map(pattern_of, stages), key=list(OpPattern).index)


def annotate_op_patterns(segment: Segment) -> Segment:
    return segment.of([stage.with_attr("op_pattern", pattern_of(stage)) for stage in segment.stages])


def infer(stage: LoopFunction) -> OpPattern:
    compute = stage.compute
    if compute is None:
        return OpPattern.OPAQUE
    if compute.reduction is not None:
        return OpPattern.OUT_FUSABLE if _reuses_factor(compute) or has_window(compute) else OpPattern.REDUCTION
    loads = find(compute.value, Load)
    if find(compute.value, Guard) or not all(_is_ordered_subset(load, compute) for load in loads):
        return OpPattern.INJECTIVE
    return OpPattern.ELEMENTWISE if any(is_aligned(load, compute) for load in loads) else OpPattern.BROADCAST


def is_aligned(load: Load, compute: Compute) -> bool:
    """Whether the load reads a whole buffer, each element where the result's own lies."""
    return load.offset == compute.target.offset and load.buffer.size == compute.output.size


def factors(compute: Compute) -> tuple[Expr, Expr] | None:
    """The two factors of a multiply-accumulate."""
    total = compute.reduction
    if total is not None and total.op == "add" and isinstance(total.body, Apply) and total.body.op == "mul":
        left, right = total.body.args
        return left, right
    return None


def _is_ordered_subset(load: Load, compute: Compute) -> bool:
    """Whether the load's indices are just some of the result's axes, in the result's own order."""
    used = [axis for axis in compute.axes if axis in load.variables]
    shape = sizes.extents(used)
    return load.offset == flatten(used, shape) and load.buffer.size == sizes.product(shape)


def _reuses_factor(compute: Compute) -> bool:
    """Whether the stage multiplies two tensors along the reduction, and an element of one serves several results."""
    pair = factors(compute)
    if pair is None or any(factor.variables.isdisjoint(compute.summed) for factor in pair):
        return False
    return any(axis.extent != 1 and axis not in factor.variables for factor in pair for axis in compute.axes)


def has_window(compute: Compute) -> bool:
    """Whether some index of a load moves with both the result and the reduction."""
    moved_by = [sizes.variables(index) for load in find(compute.value, Load) for index in load.indices]
    return any(not used.isdisjoint(compute.axes) and not used.isdisjoint(compute.summed) for used in moved_by)
