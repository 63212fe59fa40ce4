"""The schedule of a reduction that is not tensorized: a team of threads for each result, or several teams."""

from compiler.ir import sizes
from compiler.ir.expr import Load, Reduce, below, same
from compiler.ir.loops import Compute
from compiler.ir.offsets import flatten
from compiler.ir.sizes import Axis, Size, ceil_divide, product, typical
from compiler.ir.traverse import find, replace
from compiler.lower.gpu.scheduler import GpuScheduler
from compiler.lower.gpu.teams import BUSY_THREADS, Teams, choose_teams
from compiler.lower.schedule.sweep import with_packed_constants

_SHORTEST_RUN = 8  # Of float32, one of memory's sectors.
_STEPS_IN_A_PART = 16
_FEWEST_PARTS = 8  # Fewer do not pay for a second launch.


def reduction(s: GpuScheduler, compute: Compute) -> str:
    compute, along = _oriented(s, compute)
    compute = with_packed_constants(s, compute, along)
    total, results = compute.reduction, product(compute.shape)
    assert total is not None
    steps = product(total.shape)
    teams = choose_teams(s, results, steps, is_interleaved=not along)
    threads = max(typical(results) * teams.size, teams.threads)
    parts = min(BUSY_THREADS // threads, typical(steps) // (teams.size * _STEPS_IN_A_PART))
    if parts < _FEWEST_PARTS:
        _in_teams(s, compute, teams, Axis("part", 1))
        return _account(teams, "each result")

    part = Axis("part", parts)
    totals = s.workspace("totals", total.dtype, (results, parts))
    place = totals[flatten(compute.axes, compute.shape), part]
    _in_teams(s, Compute(place, compute.axes, total), teams, part)
    s.end_kernel(_account(teams, f"each of the {parts} parts of a result"))
    rest = Compute(compute.target, compute.axes, replace(compute.value, total, Reduce(total.op, (part,), place)))
    return f"{reduction(s, rest)} It combines the parts that the kernel before it left."


def _oriented(s: GpuScheduler, compute: Compute) -> tuple[Compute, bool]:
    """Whether neighbouring threads do better along the reduction than across results. If so, the axis along which
    memory runs becomes the reduction's innermost."""
    total = compute.reduction
    assert total is not None
    loads = [load for load in find(total, Load) if not s.is_constant(load)]

    def scattered(axis: Axis) -> int:
        return sum(sizes.stride(load.offset, axis) not in (-1, 0, 1) for load in loads)

    long_enough = [axis for axis in total.axes if typical(axis.extent) >= _SHORTEST_RUN]
    best = min(reversed(long_enough or total.axes), key=scattered)
    if compute.axes and not (long_enough and scattered(best) < scattered(compute.axes[-1])):
        return compute, False
    reordered = Reduce(total.op, (*(axis for axis in total.axes if axis is not best), best), total.body)
    return Compute(compute.target, compute.axes, replace(compute.value, total, reordered)), True


def _in_teams(s: GpuScheduler, compute: Compute, teams: Teams, part: Axis) -> None:
    results, parts = product(compute.shape), sizes.largest(part.extent)
    assert compute.reduction is not None
    with s.tasks("at", [parts, ceil_divide(results, teams.count)]) as (number, block):
        partials = s.allocate("partials", compute.reduction.dtype, [teams.threads]) if teams.size > 1 else None
        with s.threads(teams.threads) as thread:
            seat = teams.seat(s, thread)
            position: Size = block * teams.count + seat.team
            one = compute.over((), {part: number, **s.point(compute.axes, s.held_below("result", position, results))})
            assert one.reduction is not None
            total = seat.reduced(one.reduction, partials, number, parts)
            with s.only_if(same(seat.member, 0) & below(position, results)):
                s.store(one.target, replace(one.value, one.reduction, total))


def _account(teams: Teams, what: str) -> str:
    if teams.size == 1:
        return f"A thread reduces {what}, in blocks of {teams.threads}."
    way = "across the results" if teams.is_interleaved else "along the reduction"
    return f"{teams.size} threads reduce {what} through shared memory, in blocks of {teams.threads} that read {way}."
