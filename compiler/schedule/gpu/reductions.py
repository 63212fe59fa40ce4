"""The schedule of a reduction that is not tensorized. A group of threads shares each result, or a part of one."""

from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.expr import Load, below, same
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, ceil_divide, product, typical
from compiler.ir.traverse import find, replace
from compiler.schedule.common.builder import is_constant
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.thread_groups import ThreadGroups, thread_groups
from compiler.spec import Precision
from compiler.target import GpuTarget

_STEPS_IN_A_PART = 16
_FEWEST_PARTS = 8  # Fewer parts do not pay for a second launch.


@dataclass(frozen=True)
class GroupReduction(Config[GpuBuilder]):
    """Neighbouring threads go `along` the reduction's axis of that number, or with None, across the results.

    With several `parts`, as many groups share each result, and a second kernel combines what they leave."""

    groups: ThreadGroups
    along: int | None
    parts: int

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        assert stage.compute
        compute = s.pack_for_vectors(self._reordered(stage.compute), self.along is not None)
        reduction, results, groups = compute.reduction, product(compute.shape), self.groups
        assert reduction is not None
        part, places = Axis("part", self.parts), list[Load]()
        if self.parts > 1:
            totals = (s.workspace("totals", term.dtype, (results, self.parts)) for term in reduction.terms)
            places = [each[flatten(compute.axes, compute.shape), part] for each in totals]
            rest = replace(compute.value, reduction, reduction.over((part,), tuple(places)))
            s.after.append(Compute(compute.target, compute.axes, rest))
        with s.tasks("at", [self.parts, ceil_divide(results, groups.count)]) as (number, block):
            partials = groups.shared_partials(s, reduction)
            with s.threads(groups.threads) as thread:
                member = groups.member(s, thread)
                position = block * groups.count + member.group
                at = {part: number, **s.point(compute.axes, s.clamped("result", position, results))}
                one = compute.over((), at)
                assert one.reduction is not None
                held = member.reduced(one.reduction, partials, number, self.parts)
                with s.only_if(same(member.number, 0) & below(position, results)):
                    for place, value in zip(places, held):
                        s.store(place.buffer[(sizes.substitute(i, at) for i in place.indices)], value)
                    if not places:
                        s.store(one.target, replace(one.value, one.reduction, one.reduction.result(held)))

    def describe(self, stage: LoopFunction) -> str:
        groups, what = self.groups, f"each of the {self.parts} parts of a result" if self.parts > 1 else "each result"
        if groups.size == 1:
            return f"A thread reduces {what}, in blocks of {groups.threads}."
        way = "across the results" if groups.is_interleaved else "along the reduction"
        return (
            f"{groups.size} threads reduce {what} through shared memory, in blocks of {groups.threads} that read {way}."
        )

    def _reordered(self, compute: Compute) -> Compute:
        """The axis along which the threads go becomes the reduction's innermost."""
        old, along = compute.reduction, self.along
        if old is None or along is None:
            return compute
        new = Reduce(old.op, (*old.axes[:along], *old.axes[along + 1 :], old.axes[along]), old.body)
        return Compute(compute.target, compute.axes, replace(compute.value, old, new))


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[GroupReduction]:
    if not (compute := stage.compute) or compute.reduction is None:
        return
    along, results, steps = _best_axis(compute, target), product(compute.shape), product(compute.reduction.shape)
    for cost, groups in thread_groups(target, results, steps, is_interleaved=along is None):
        threads = max(typical(results) * groups.size, groups.threads)
        parts = min(target.busy_threads // threads, typical(steps) // (groups.size * _STEPS_IN_A_PART))
        if parts >= _FEWEST_PARTS:
            yield cost, GroupReduction(groups, along, parts)
        yield cost + 0.5, GroupReduction(groups, along, 1)


def _best_axis(compute: Compute, target: GpuTarget) -> int | None:
    """The summed axis along which the fewest loads are scattered, or None if the results' own axis is as good."""
    assert compute.reduction is not None
    loads = [load for load in find(compute.reduction, Load) if not is_constant(load)]

    def scattered(axis: Axis) -> int:
        return sum(sizes.stride(load.offset, axis) not in (-1, 0, 1) for load in loads)

    long_enough = [axis for axis in compute.summed if typical(axis.extent) * 4 >= target.sector_bytes]
    best = min(reversed(long_enough or compute.summed), key=scattered)
    is_better = not compute.axes or (long_enough and scattered(best) < scattered(compute.axes[-1]))
    return compute.summed.index(best) if is_better else None
