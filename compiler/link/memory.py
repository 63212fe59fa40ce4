"""Places constants among a device's weights, and intermediates in its arena, where dead buffers' memory is reused."""

from bisect import insort
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from compiler.codegen.kernel import ALIGNMENT
from compiler.ir.dtypes import Array
from compiler.ir.expr import HOST, Buffer
from compiler.ir.steps import Program, Repeat, Steps, all_steps, blocks, reads, writes


@dataclass(frozen=True)
class Weight:
    """A weight lies at `offset` in its section. To save memory, it is computed only when it is written."""

    offset: int
    bytes: int
    compute: Callable[[], Array]


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[str, int]
    bytes: int


def place_weights(programs: Sequence[Program], device: str, alignment: int) -> dict[str, Weight]:
    """Places the device's weights in the order in which a run first reads them, and leaves out those never read."""
    own = [program for program in programs if program.device == device]
    known = {buffer.name: (buffer, make) for program in own for buffer, make in program.weights.items()}
    steps = (step for program in programs for step in all_steps(program.steps))
    weights: dict[str, Weight] = {}
    end = 0
    for name in (buffer.name for step in steps for buffer in reads(step) if buffer.device == device):
        if name in known and name not in weights:
            buffer, make = known[name]
            weights[name] = Weight(end + -end % alignment, buffer.type.max_bytes, make)
            end = weights[name].offset + weights[name].bytes
    return weights


def plan_memory(
    steps: Steps, elsewhere: Container[str], device: str = HOST, align: int = ALIGNMENT, held: Mapping[str, int] = {}
) -> MemoryPlan:
    """Plans the arena of one device. Each buffer gets room for its largest size, unless its name is in `elsewhere`.
    A buffer that is in `held` keeps its room until the step at the given position begins."""
    uses, ranges = live_ranges(steps, elsewhere, device, held)
    needed = {name: max(1, *(x.type.max_bytes for x in buffers)) for name, buffers in uses.items()}
    sizes = {name: size + -size % align for name, size in needed.items()}
    offsets: dict[str, int] = {}
    taken: list[tuple[int, int]] = []
    peak = 0
    for name, is_starting in in_time_order(ranges):
        if is_starting:
            offsets[name] = _tightest_gap(taken, sizes[name])
            insort(taken, (offsets[name], offsets[name] + sizes[name]))
            peak = max(peak, taken[-1][1])
        else:
            taken.remove((offsets[name], offsets[name] + sizes[name]))
    return MemoryPlan(offsets, peak)


def in_time_order(ranges: Mapping[str, tuple[int, int]]) -> list[tuple[str, bool]]:
    """Lists each buffer's name twice: with True where its life starts, and with False where it has ended."""
    events = [(time, is_end, name) for name, ends in ranges.items() for is_end, time in enumerate(ends)]
    return [(name, not is_end) for _, is_end, name in sorted(events, key=lambda event: event[:2])]


def _tightest_gap(taken: list[tuple[int, int]], size: int) -> int:
    """Returns the start of the smallest gap between the sorted `taken` ranges that fits, or else the end of the
    last."""
    ends = [0, *(end for _, end in taken)]
    gaps = [(start - end, end) for end, (start, _) in zip(ends, taken) if start - end >= size]
    return min(gaps)[1] if gaps else ends[-1]


def live_ranges(
    steps: Steps, elsewhere: Container[str], device: str, held: Mapping[str, int]
) -> tuple[dict[str, set[Buffer]], dict[str, tuple[int, int]]]:
    """Returns the buffers that go by each name, and the name's first and last use. A buffer from before a loop lives
    to the loop's end."""
    uses: dict[str, set[Buffer]] = {}
    ranges: dict[str, tuple[int, int]] = {}
    clock = count()

    def visit(block: Steps) -> set[str]:
        touched: set[str] = set()
        for step in block:
            now = next(clock)
            own = [x for x in reads(step) + writes(step) if x.device == device and x.name not in elsewhere]
            for buffer in own:
                uses.setdefault(buffer.name, set()).add(buffer)
                ranges[buffer.name] = ranges.get(buffer.name, (now,))[0], now
            inside = {buffer.name for buffer in own}.union(*map(visit, blocks(step)))
            if isinstance(step, Repeat):
                end = next(clock)
                ranges.update({name: (ranges[name][0], end) for name in inside if ranges[name][0] <= now})
            touched |= inside
        return touched

    ends = []
    for step in steps:
        visit((step,))
        ends.append(next(clock))
    for name in held.keys() & ranges.keys():
        ranges[name] = ranges[name][0], max(ranges[name][1], ends[held[name] - 1])
    return uses, ranges
