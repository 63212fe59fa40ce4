"""The inliner's policies for every target: views, epilogues, and then other producers by their op patterns."""

from compiler.ir import sizes
from compiler.ir.expr import Const, Guard, Load
from compiler.ir.traverse import cost, find, walk
from compiler.lower.fusion.inlining import Use
from compiler.lower.op_patterns import OpPattern, hardest, is_aligned, pattern_of
from compiler.ops.quantization import BYTES

_MOST_ORIGINS = 256  # A chain of views is cut by a copy before the list of its nodes grows without bound.
_FEW_GUARDS = 8  # A stage with more guards than this counts as choosing between many pieces.


def is_view(use: Use) -> bool:
    """A stage that only re-indexes a buffer, or that costs less than a load, needs no code of its own.

    t[i, j] = x[j, i];  y[i] = sum(t[i, k])      becomes      y[i] = sum(x[k, i])
    """
    value = use.compute.value
    if use.is_folded or pattern_of(use.producer) == OpPattern.OPAQUE or len(use.reader.origins) > _MOST_ORIGINS:
        return False
    if isinstance(value, Load):
        return not value.children
    return use.compute.reduction is None and not find(value, Load) and cost(value) <= 1


def is_aligned_producer(use: Use) -> bool:
    """The reader takes each element where its own result lies. It can therefore be a reduction's epilogue."""
    reader = use.reader.compute
    if not (reader and use.is_only and _may_fuse(use)) or None not in (use.compute.reduction, reader.reduction):
        return False
    return len(use.loads) == 1 and is_aligned(use.loads[0], reader) and not use.is_summed


def is_quantised_producer(use: Use) -> bool:
    """The producer is aligned, and the reader turns its floats into bytes."""
    is_narrowed = use.compute.output.dtype.is_float and use.reader.outputs[0].dtype in BYTES
    return is_narrowed and is_aligned_producer(use)


def is_cheap_producer(use: Use) -> bool:
    """Whether to compute the producer inside a reader that indexes it in any other way.

    Its op pattern says how much repeated work is better than storing its result. A stage is **light** if it is a single
    operation, which takes no longer than the load that it replaces.

    - A light `broadcast` stage writes more than it reads, so every reader computes it again.
    - A light `elementwise` stage is computed for each load of its only reader, unless that broadcasts it.
    - An `injective` stage has index arithmetic, and often scattered loads, so it is never computed twice.
    """
    if use.compute.reduction is not None or not _may_fuse(use):
        return False
    if use.is_summed and pattern_of(use.reader) == OpPattern.OUT_FUSABLE:
        return False  # A contraction reads each factor many times. `factors` has the policies for those.
    if _joins_many_pieces(use):
        return False  # `flatten_concat_trees` merges these two without making a wider stage.
    is_light = sum(not isinstance(x, Load | Const) for x in walk(use.compute.value)) <= 1
    match pattern_of(use.producer):
        case OpPattern.BROADCAST if is_light:
            return True
        case OpPattern.ELEMENTWISE if is_light:
            return use.is_only and not _repeats_elements(use)
    return use.is_only and len(use.loads) == 1 and not _repeats_elements(use)


def _joins_many_pieces(use: Use) -> bool:
    """Whether the producer chooses between many pieces, and the reader between that result and others."""
    reader = use.reader.compute
    return bool(reader and isinstance(reader.value, Guard)) and len(find(use.compute.value, Guard)) > _FEW_GUARDS


def _may_fuse(use: Use) -> bool:
    return not use.is_folded and hardest([use.producer, use.reader]) != OpPattern.OPAQUE and bool(use.reader.compute)


def _repeats_elements(use: Use) -> bool:
    """Whether one of the loads reads some element of the producer more than once."""
    reader = use.reader.compute
    assert reader
    axes = reader.all_axes if use.is_summed else reader.axes
    is_one_to_one = all(sizes.stride(load.offset, axis) not in (None, 0) for load in use.loads for axis in axes)
    return not is_one_to_one and sizes.typical(sizes.product(sizes.extents(axes))) > use.compute.steps
