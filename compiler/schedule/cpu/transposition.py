"""The schedule of a stage that reads a large operand across the order in which it writes.

Along a line of the result, each element would come from a cache line of its own. So a task copies a square of the
operand into scratch memory, reading it in order, and computes that square of the result from the copy.
"""

from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.expr import Expr, Guard, Load
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.sizes import Axis, Size, Var, ceil_divide, extents, typical
from compiler.ir.traverse import find, replace, substitute
from compiler.schedule.common.builder import is_constant
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.common.summation import part
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.sweep import sweep
from compiler.spec import Precision
from compiler.target import Target

_SIDE = 32


@dataclass(frozen=True)
class Squares(Config[CpuBuilder]):
    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        found = stage.compute and _crossing(stage.compute)
        assert stage.compute and found
        (operand, across), (*others, along) = found, stage.compute.axes
        outer = [axis for axis in others if axis is not across]
        counts = [ceil_divide(axis.extent, _SIDE) for axis in (across, along)]
        with s.tasks("at", [*extents(outer), *counts]) as (*indices, row, column):
            i = Axis("across", part(across.extent, row * _SIDE, _SIDE))
            j = Axis("along", part(along.extent, column * _SIDE, _SIDE))
            at: dict[Var, Size] = {across: row * _SIDE + i.index, along: column * _SIDE + j.index}
            at |= dict(zip(outer, indices))
            copy = s.allocate("square", operand.dtype, [_SIDE, _SIDE])[j, i]
            sweep(s, Compute(copy, (j, i), substitute(operand, at)))
            compute = Compute(stage.compute.target, (), replace(stage.compute.value, operand, copy))
            sweep(s, compute.over((i, j), at))

    def describe(self, stage: LoopFunction) -> str:
        return f"A transposition, in squares of {_SIDE} that are copied in the order of the operand."


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[Squares]:
    found = stage.compute and _crossing(stage.compute)
    if stage.compute and found and stage.compute.steps * found[0].dtype.bytes > target.attrs.l2_bytes // 2:
        yield 0, Squares()


def _crossing(compute: Compute) -> tuple[Expr, Axis] | None:
    """An operand that is scattered along the result's lines, and the axis along which it lies in order."""
    # A load under a guard may lie outside its buffer. It can be copied ahead only together with that guard.
    value = compute.value
    is_padded = isinstance(value, Guard) and isinstance(value.then, Load) and len(find(value, Load)) == 1
    if compute.reduction is not None or not compute.axes or (find(value, Guard) and not is_padded):
        return None
    *others, along = compute.axes
    for load in (x for x in find(compute.value, Load) if not (x.children or is_constant(x))):
        stride = sizes.stride(load.offset, along) or 0
        across = next((axis for axis in others if sizes.stride(load.offset, axis) == 1), None)
        if across is not None and min(map(typical, (stride, across.extent, along.extent))) >= _SIDE:
            return value if is_padded else load, across
    return None
