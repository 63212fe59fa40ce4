"""Where the host waits for a device: before it touches memory that a queued copy may still be using.

    copy x in    launch    copy y out    host work without y    WAIT    host reads y
    |------------------- x is held ------------------------------|

The end of a run waits for every device. The host's end of a copy is held until the wait, so that the memory plan
does not give its place to another buffer.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.errors import CompilerBug
from compiler.ir.expr import HOST
from compiler.ir.steps import Launch, Step, Steps, all_steps, blocks, is_transfer, launches, reads, writes


@dataclass(frozen=True)
class Waits:
    before: Mapping[Step, tuple[str, ...]]
    """The devices that a step waits for."""
    held: Mapping[str, int]
    """For the host's end of each copy, the position of the first step by which the copy is over."""


def plan_waits(steps: Steps) -> Waits:
    before: dict[Step, tuple[str, ...]] = {}
    held: dict[str, int] = {}
    going_in: dict[str, set[str]] = {}
    coming_out: dict[str, set[str]] = {}
    for position, step in enumerate(steps):
        if any(is_transfer(inner) for block in blocks(step) for inner in launches(block)):
            raise CompilerBug("A copy between devices is inside a branch or a loop.")
        read = {x.name for inner in all_steps((step,)) for x in reads(inner) if x.device == HOST}
        written = {y.name for inner in all_steps((step,)) for y in writes(inner) if y.device == HOST}
        if needed := [d for d in going_in if going_in[d] & written or coming_out[d] & (read | written)]:
            before[step] = tuple(needed)
        for device in needed:
            held |= dict.fromkeys(going_in.pop(device) | coming_out.pop(device), position)
        if isinstance(step, Launch) and is_transfer(step):
            going_in.setdefault(step.device, set()).update(read)
            coming_out.setdefault(step.device, set()).update(written)
    for names in (*going_in.values(), *coming_out.values()):
        held |= dict.fromkeys(names, len(steps))
    return Waits(before, held)
