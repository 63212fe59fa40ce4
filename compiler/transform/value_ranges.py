"""The least and greatest values that integer data can have, where the calls that compute it imply them.

PyTorch writes `y[mask] = 1` with a tensor that is as long as the mask's sum, and so no longer than the mask.
"""

import math
from collections.abc import Mapping

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Buffer, Cast, Const, Expr, Index, Load
from compiler.ir.graph import Call
from compiler.ir.intervals import interval
from compiler.ir.loops import LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Bounds
from compiler.ir.steps import Require

_MOST_LOADS = 32


def value_range(value: Expr, producers: Mapping[Buffer, Call]) -> Bounds:
    """The bounds of an integer or bool value. They are those of its type if nothing is implied, or it may wrap."""
    stages: dict[Buffer, Expr] = {}
    loads_left = _MOST_LOADS

    def stored_in(buffer: Buffer) -> Expr | None:
        nonlocal loads_left
        loads_left -= 1
        if loads_left < 0:
            return None
        if buffer not in stages and buffer in producers:
            stages.update(_stored_values(producers[buffer]))
        return stages.get(buffer)

    def range_of(node: Expr) -> Bounds:
        least, most = int(node.dtype.lowest), int(node.dtype.highest)
        found = None if node.dtype == DType.BOOL else implied(node)
        return found if found and least <= found[0] and found[1] <= most else (least, most)

    def implied(node: Expr) -> Bounds | None:
        match node:
            case Const(number):
                return int(number), int(number)
            case Index(size):
                return sizes.bounds(size)
            case Cast(inner) if not inner.dtype.is_float:
                return range_of(inner)
            case Cast() if all(map(math.isfinite, ends := interval(node))):
                return math.floor(ends[0]), math.ceil(ends[1])
            case Load() if (stored := stored_in(node.buffer)) is not None:
                return range_of(stored)
            case Apply("add", (a, b)):
                (a_low, a_high), (b_low, b_high) = range_of(a), range_of(b)
                return a_low + b_low, a_high + b_high
            case Reduce("add", axes, body):
                (low, high), count = range_of(body), sizes.largest(sizes.product(sizes.extents(axes)))
                return min(low, 0) * count, max(high, 0) * count
            case Reduce("max" | "min", axes, body) if all(sizes.bounds(axis.extent)[0] > 0 for axis in axes):
                return range_of(body)
        return None

    return range_of(value)


def _stored_values(call: Call) -> dict[Buffer, Expr]:
    """The value of each buffer that the call writes, or nothing if loops or branches may write one many times."""
    steps = [step for step in call.expand().steps if not isinstance(step, Require)]
    stages = [step.compute for step in steps if isinstance(step, LoopFunction) and step.compute]
    return {stage.output: stage.value for stage in stages} if len(stages) == len(steps) else {}
