"""Holds a model's tensors to the limits on their size."""

import math

from compiler import limits
from compiler.ir.graph import Function
from compiler.ir.loops import least_steps
from compiler.ir.sizes import bounds, is_open
from compiler.ir.steps import stages
from compiler.ir.types import TensorType


def require_room(tensor: TensorType, who: str) -> None:
    """Enforces the limits on rank and bytes. Each run checks an open size, so here it counts as its least."""
    limits.RANK.require(tensor.rank, f"{who} needs a tensor of")
    shape = [max(bounds(size)[0 if is_open(size) else 1], 0) for size in tensor.shape]
    # A size of 0 counts as 1, since an empty tensor has strides too.
    if math.prod(max(extent, 1) for extent in shape) * tensor.dtype.bytes > limits.TENSOR_BYTES.most:
        raise limits.TENSOR_BYTES.exceeded(f"{who} can need {tensor.dtype}{shape}")


def require_modest_constants(function: Function, weights_bytes: int) -> None:
    """Limits the memory and work of the calls on constants that were too large to fold."""
    room, work = limits.CONSTANT_BYTES.given(weights_bytes), limits.Tally(limits.CONSTANT_STEPS.given(weights_bytes))
    constants = set(function.constants)
    for call in function.calls:
        definition = call.definition
        if not definition.dims and constants.issuperset(call.reads):
            constants.update(call.results)
            largest = max(buffer.type.max_bytes for buffer in (*definition.buffers, *definition.results))
            room.require(largest, f"{call.label} depends on no input, and makes a constant of")
            steps = sum(least_steps(stage.body, {}) for stage in stages(definition.steps))
            work.add(steps, f"Up to {call.label}, the nodes that depend on no input take")
