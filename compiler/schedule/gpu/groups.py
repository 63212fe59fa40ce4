"""The schedules of a `Group` on a device, where a group of threads takes a row through all the stages.

What a stage leaves for the row is in a register of every member if it is one number, and in shared memory otherwise.
Rows that are too long for that, or too few to keep the device busy, get a kernel for each stage instead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir.expr import Buffer, Expr, Load, Scope, below, same
from compiler.ir.loops import Compute, LoopFunction, shared_bytes
from compiler.ir.sizes import Axis, ceil_divide, product, typical
from compiler.ir.traverse import on_loads, renaming, replace
from compiler.lower.fusion.attention import attention_of
from compiler.lower.fusion.groups import one_row
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.thread_groups import Member, ThreadGroups, share_of, thread_groups
from compiler.spec import Precision
from compiler.target import GpuTarget

_FEWEST_BLOCKS = 32
_LONGEST_LONELY_ROW = 1 << 15  # One block takes about as long over such a row as a few launches do.


@dataclass(frozen=True)
class GroupPerRow(Config[GpuBuilder]):
    groups: ThreadGroups

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        (row, stages), groups = _rows(stage), self.groups
        with s.tasks("block", [ceil_divide(row.extent, groups.count)]) as (block,):
            shared = {
                key: [s.allocate(x.name, x.dtype, x.shape, Scope.SHARED) for x in buffers]
                for key, buffers in _shared(stages, groups).items()
            }
            with s.threads(groups.threads) as thread:
                member = groups.member(s, thread)
                position = block * groups.count + member.group
                writer = _RowWriter(member, shared, below(position, row.extent))
                number = s.clamped("row", position, row.extent)
                for each in stages:
                    writer.write(each.over(each.axes, {row: number}), shared.get(each, []))

    def describe(self, stage: LoopFunction) -> str:
        who = "a thread" if self.groups.size == 1 else f"{self.groups.size} threads"
        return f"{len(_rows(stage)[1])} stages, with {who} for each row, in blocks of {self.groups.threads}."


@dataclass(frozen=True)
class StageByStage(Config[GpuBuilder]):
    """It undoes the group, and so has no kernel of its own."""

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        assert stage.group
        stages = [each for each in stage.group.body if isinstance(each, Compute)]
        stored = renaming({x.output: s.workspace("rows", x.output.dtype, x.output.shape) for x in stages[:-1]})
        s.after += [each.rewritten(stored) for each in stages]

    def describe(self, stage: LoopFunction) -> str:
        return "A kernel for each stage."


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[GroupPerRow | StageByStage]:
    if not stage.group or attention_of(stage):
        return
    row, stages = _rows(stage)
    longest = max(each.steps for each in stages)
    is_lonely = typical(row.extent) < _FEWEST_BLOCKS and longest > _LONGEST_LONELY_ROW
    yield -1 if is_lonely else math.inf, StageByStage()
    for cost, groups in thread_groups(target, row.extent, longest):
        # Fewer rows in a block need less shared memory, and each row then gets more of the block's threads.
        while not (fits := _shared_bytes(stages, groups) <= target.static_shared_bytes) and groups.count > 1:
            groups = ThreadGroups(groups.count // 2, groups.size * 2)
        if fits:
            yield cost, GroupPerRow(groups)


def _rows(stage: LoopFunction) -> tuple[Axis, list[Compute]]:
    assert stage.group
    row = Axis("row", stage.group.rows)
    return row, one_row(stage.group, row)


def _shared(stages: Sequence[Compute], groups: ThreadGroups) -> dict[Buffer | Compute, list[Buffer]]:
    """The shared memory for each row that is kept, and for each stage whose reduction the members share."""
    found: dict[Buffer | Compute, list[Buffer]] = {}
    for stage in stages:
        if stage.output.scope == Scope.LOCAL and stage.axes:
            found[stage.output] = [Buffer("kept", stage.output.dtype, (groups.count, stage.output.size))]
        points = typical(product(stage.shape))
        if stage.reduction is not None and groups.size > 1 and points < groups.size and points**2 < stage.steps:
            found[stage] = [Buffer("partials", term.dtype, (groups.threads,)) for term in stage.reduction.terms]
    return found


def _shared_bytes(stages: Sequence[Compute], groups: ThreadGroups) -> int:
    return shared_bytes(buffer for buffers in _shared(stages, groups).values() for buffer in buffers)


class _RowWriter:
    """A group that lies beyond the last row repeats it, so that it reaches every barrier, but it is not `real`."""

    def __init__(self, member: Member, shared: dict[Buffer | Compute, list[Buffer]], is_real: Expr) -> None:
        self._member, self._shared, self._is_real = member, shared, is_real
        self._registers: dict[Buffer, Expr] = {}

    def write(self, stage: Compute, partials: Sequence[Buffer]) -> None:
        member, s, is_kept = self._member, self._member.s, stage.output.scope == Scope.LOCAL
        moved = stage.rewritten(on_loads(self._placed))
        is_together = bool(partials) or not stage.axes
        number, members = (0, 1) if is_together else (member.number, member.groups.size)
        with s.in_turns("column", product(stage.shape), number, members) as position:
            one = moved.over((), s.point(moved.axes, position))
            value = one.value
            if (reduction := one.reduction) is not None:
                held = member.reduced(reduction, partials) if partials else share_of(s, reduction)
                value = replace(value, reduction, reduction.result(held))
            if is_kept and not stage.axes:
                self._registers[stage.output] = s.local("kept", value)
            else:
                is_writer = same(member.number if is_together else 0, 0)
                with s.only_if(is_writer if is_kept else is_writer & self._is_real):
                    s.store(one.target, value)
            if partials and stage.axes:
                s.barrier()  # The next point overwrites the partial totals.
        if is_kept and stage.axes and member.groups.size > 1 and not partials:
            s.barrier()

    def _placed(self, load: Load) -> Expr:
        if load.buffer in self._shared:
            return self._shared[load.buffer][0][self._member.group, load.offset]
        return self._registers.get(load.buffer, load)
