"""Gives every intermediate buffer a place in one arena. Buffers whose lives do not overlap share it."""

from bisect import insort
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import count

from compiler.codegen.kernel import ALIGNMENT
from compiler.ir.expr import HOST
from compiler.ir.steps import Repeat, Steps, blocks, reads, writes


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[str, int]
    bytes: int


def plan_memory(
    steps: Steps,
    elsewhere: Container[str],
    device: str = HOST,
    alignment: int = ALIGNMENT,
    held: Mapping[str, int] = {},
) -> MemoryPlan:
    """Plans the arena of one device. Buffers go by name, and each gets room for its largest size. Those named in
    `elsewhere` get none. One that is `held` keeps its room until the step at that position begins."""
    needed, lives = _live_ranges(steps, elsewhere, device, held)
    sizes = {name: size + -size % alignment for name, size in needed.items()}
    starting, ending = defaultdict(list), defaultdict(list)
    for name, (first, last) in lives.items():
        starting[first].append(name)
        ending[last].append(name)

    offsets: dict[str, int] = {}
    taken: list[tuple[int, int]] = []
    peak = 0
    for time in sorted({*starting, *ending}):
        for name in starting[time]:
            offsets[name] = _tightest_gap(taken, sizes[name])
            insort(taken, (offsets[name], offsets[name] + sizes[name]))
            peak = max(peak, taken[-1][1])
        for name in ending[time]:
            taken.remove((offsets[name], offsets[name] + sizes[name]))
    return MemoryPlan(offsets, peak)


def _tightest_gap(taken: list[tuple[int, int]], size: int) -> int:
    ends = [0, *(end for _, end in taken)]
    gaps = [(start - end, end) for end, (start, _) in zip(ends, taken) if start - end >= size]
    return min(gaps)[1] if gaps else ends[-1]


def _live_ranges(
    steps: Steps, elsewhere: Container[str], device: str, held: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, tuple[int, int]]]:
    """Each buffer's bytes, and the first and last steps that need it. What a loop takes from outside outlives it."""
    sizes: dict[str, int] = {}
    lives: dict[str, tuple[int, int]] = {}
    clock = count()

    def visit(block: Steps) -> set[str]:
        touched: set[str] = set()
        for step in block:
            now = next(clock)
            own = [x for x in reads(step) + writes(step) if x.device == device and x.name not in elsewhere]
            for buffer in own:
                sizes[buffer.name] = max(buffer.type.max_bytes, sizes.get(buffer.name, 1))
                lives[buffer.name] = lives.get(buffer.name, (now,))[0], now
            inside = {buffer.name for buffer in own}.union(*map(visit, blocks(step)))
            if isinstance(step, Repeat):
                end = next(clock)
                lives.update({name: (lives[name][0], end) for name in inside if lives[name][0] <= now})
            touched |= inside
        return touched

    ends = []
    for step in steps:
        visit((step,))
        ends.append(next(clock))
    for name in held.keys() & lives.keys():
        lives[name] = lives[name][0], max(lives[name][1], ends[held[name] - 1])
    return sizes, lives
