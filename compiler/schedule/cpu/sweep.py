"""The schedule of every index expression that has no better one: tasks outside, vectors along the innermost axis.

Where the vectors do not divide that axis, the last one moves back to end with it, and computes some elements again.
That is safe, since a result never shares memory with an operand, and needs neither masks nor a scalar tail.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.expr import TRUE, Load, non_negative
from compiler.ir.loops import Compute, LoopFunction, Store
from compiler.ir.sizes import Axis, Size, Var
from compiler.ir.traverse import cost, find, replace, walk
from compiler.lower.algorithms.spills import Spills
from compiler.lower.algorithms.transforms import Entry
from compiler.lower.in_place.pieces import cuts_along, pieces_between
from compiler.schedule.common.builder import is_constant
from compiler.schedule.common.config import Config, Offers, cheapest
from compiler.schedule.common.vectorize import first_lane, vectorize
from compiler.schedule.cpu.builder import CpuBuilder, lanes_for
from compiler.schedule.cpu.quantising import MOST_REGISTERS, can_pack, packed
from compiler.schedule.cpu.reductions import reduce_across, reduce_along
from compiler.spec import Precision
from compiler.target import Target

_TASK_WORK = 1 << 15  # This many scalar instructions take a microsecond as vectors, which pays for starting a task.
_MOST_PIECES = 64  # The inliner never gives one stage more operands of Concats than this.
_LIGHT_WORK = 12  # A term of a reduction that costs more than this hides the latency of the sum by itself.


@dataclass(frozen=True)
class Sweep(Config[CpuBuilder]):
    """Vectors run `along_reduction`, or else along the innermost axis of the result.

    In the second case a reduction may take up to `most_registers` vectors at once. Their sums are independent, which
    hides the latency of adding, and they share the tests of any guard. A quantisation packs as many into one
    vector of bytes."""

    along_reduction: bool
    most_registers: int = 1

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        assert stage.compute
        compute = s.pack_for_vectors(stage.compute, self.along_reduction)
        is_whole = not self.along_reduction and len(_pieces(compute)) > 1
        with tasks(s, compute.axes, work_per_result(compute), innermost_is_whole=is_whole) as (axes, values):
            self.write(s, compute.over(axes, values))

    def describe(self, stage: LoopFunction) -> str:
        return f"Vectors along the {'reduction' if self.along_reduction else 'innermost axis of the result'}."

    def write(self, s: CpuBuilder, compute: Compute) -> None:
        """Writes the loops of one task."""
        inner = () if self.along_reduction else compute.axes[-1:]
        with s.over(compute.axes[: len(compute.axes) - len(inner)], "i") as values:
            line = compute.over(inner, values)
            if self.along_reduction and line.reduction is not None:
                s.add(Store(line.target, replace(line.value, line.reduction, reduce_along(s, line.reduction))))
            elif inner:
                for piece in _pieces(line):
                    self._write_line(s, piece)
            else:
                _point(s, line, Axis("lane", 1))

    def _write_line(self, s: CpuBuilder, line: Compute) -> None:
        (axis,), lanes = line.axes, s.lanes(line.axes[0].extent)
        if lanes > 1 and isinstance(extent := axis.extent, int):
            fitting = [n * lanes for n in (1, 2, 4) if n <= self.most_registers and n * lanes <= extent]
            lanes = min(fitting, key=lambda wide: -(-extent // wide) * (wide + 2 * fitting[0]))
        in_vectors(
            s, axis.extent, lanes, lambda start, lane: _point(s, line.over((), {axis: start + lane.index}), lane)
        )


@dataclass(frozen=True)
class PlainLoops(Config[CpuBuilder]):
    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        s.add(*stage.body)

    def describe(self, stage: LoopFunction) -> str:
        return "Plain loops, as the operator defines them."


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[Sweep]:
    if stage.compute and not any(isinstance(x, Entry | Spills) for x in walk(stage.compute.value)):
        yield from _sweeps(stage.compute, target)


def plain_offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[PlainLoops]:
    if not (stage.compute or stage.group):
        yield 0, PlainLoops()


def sweep(s: CpuBuilder, compute: Compute) -> None:
    """Writes a part of another schedule's task, such as an epilogue."""
    cheapest(_sweeps(compute, s.target)).write(s, compute)


def work_per_result(compute: Compute) -> int:
    return cost(compute.value) + 2


def _sweeps(compute: Compute, target: Target) -> Offers[Sweep]:
    """A direction costs one for each load that is scattered along it, and less the more lanes it fills."""
    if compute.reduction is None:
        packs = any(can_pack(compute.value, axis, target) for axis in compute.axes[-1:])
        yield 0, Sweep(along_reduction=False, most_registers=MOST_REGISTERS if packs else 1)
        return
    loads = [load for load in find(compute.reduction, Load) if not is_constant(load)]

    def scattered(axis: Axis, among: Sequence[Load]) -> int:
        return sum(sizes.stride(load.offset, axis) not in (0, 1) for load in among)

    for axis in compute.axes[-1:]:
        price = scattered(axis, loads) + 1 / lanes_for(target, axis.extent)
        in_epilogue = [x for x in find(compute.value, Load) if not is_constant(x)]
        if cost(compute.reduction.body) <= _LIGHT_WORK and not scattered(axis, in_epilogue):
            yield price, Sweep(along_reduction=False, most_registers=4)
        yield price, Sweep(along_reduction=False)
    innermost = compute.summed[-1]
    yield scattered(innermost, loads) + 1 / lanes_for(target, innermost.extent), Sweep(along_reduction=True)


@contextmanager
def tasks(
    s: CpuBuilder, axes: Sequence[Axis], work: int, *, innermost_is_whole: bool = False
) -> Iterator[tuple[Sequence[Axis], dict[Var, Size]]]:
    """Opens the parallel loop. It gives the axes that are left for one task, and the old axes in terms of those.

    `work` is the cost of one point. Inner axes stay whole while they are too little work for a task. The next one is
    cut into chunks, the last of which takes the rest."""
    if not axes:
        yield (), {}
        return
    cut = len(axes) - 1
    while cut > 0 and work * sizes.typical(axes[cut].extent) < _TASK_WORK:
        work, cut = work * max(sizes.typical(axes[cut].extent), 1), cut - 1
    axis, is_innermost = axes[cut], cut == len(axes) - 1
    unit = s.lanes(axis.extent) if is_innermost and work < _TASK_WORK // 8 else 1
    chunk = -(-_TASK_WORK // (max(work, 1) * unit)) * unit
    chunks = 1 if is_innermost and innermost_is_whole else sizes.greatest(axis.extent // chunk, 1)
    with s.tasks("at", [*(outer.extent for outer in axes[:cut]), chunks]) as (*indices, number):
        part = Axis(s.fresh("part"), chunk + (number + 1) // chunks * (axis.extent - chunks * chunk))
        yield (part, *axes[cut + 1 :]), {**dict(zip(axes, indices)), axis: number * chunk + part.index}


def _pieces(compute: Compute) -> list[Compute]:
    """Cuts the innermost axis where the outcome of a guard changes, as between the operands of a Concat."""
    cuts = cuts_along(compute, compute.axes[-1]) if compute.axes else []
    if not 2 < len(cuts) <= _MOST_PIECES + 1:
        return [compute]
    # The guards of an inlined Concat may show where they change only once the piece around them is cut out.
    return [each for piece in pieces_between(compute, compute.axes[-1], cuts) for each in _pieces(piece)]


def in_vectors(s: CpuBuilder, extent: Size, lanes: int, write: Callable[[Size, Axis], None]) -> None:
    """Calls `write` with the start and the lane axis of each vector. A line shorter than a vector goes in scalars."""

    def in_steps_of(lanes: int) -> None:
        with s.loop("j", sizes.ceil_divide(extent, lanes)) as step:
            start = step * lanes
            if extent % lanes != 0:
                start = s.let("start", sizes.least(start, extent - lanes), extent)
            write(start, Axis("lane", lanes))

    fits = TRUE if extent % lanes == 0 else non_negative(extent - lanes)
    s.choose((fits, lambda: in_steps_of(lanes)), (TRUE, lambda: in_steps_of(1)))


def _point(s: CpuBuilder, compute: Compute, lane: Axis) -> None:
    """Computes and stores one vector of results."""
    value, total = compute.value, compute.reduction
    if total is not None:
        value = replace(value, total, reduce_across(s, total, lane))
    finish(s, Compute(compute.target, (), value), lane)


def finish(s: CpuBuilder, compute: Compute, lane: Axis) -> None:
    """Stores every lane at every point of the axes. It goes a register at a time, however many lanes there are."""
    narrow = Axis("lane", s.lanes(lane.extent))
    registers = lane.extent // narrow.extent
    if narrow.extent != 1 and registers in (1, 2, MOST_REGISTERS) and can_pack(compute.value, lane, s.target):
        with s.over(compute.axes, "i") as values:
            line = compute.over((), values)
            s.add(Store(first_lane(line.target, lane), packed(line.value, lane, narrow)))
        return
    with s.over(compute.axes, "i") as values, s.loop("register", registers) as register:
        part = compute.over((), {**values, lane: register * narrow.extent + narrow.index})
        assert narrow.extent == 1 or sizes.stride(part.target.offset, narrow) == 1, "a vector is stored in one piece"
        s.add(Store(first_lane(part.target, narrow), vectorize(part.value, narrow)))
