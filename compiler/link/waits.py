"""Plans where the host waits for a device, which is before it touches memory that a queued copy may still be using.

    copy x in    launch    copy y out    host work without y    WAIT    host reads y
    |------------------- x is held ------------------------------|

The end of a run waits for every device. The host buffer of a copy is held until the wait, so that the memory plan
does not give its memory to another buffer.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.errors import CompilerBug
from compiler.ir.expr import HOST
from compiler.ir.steps import Launch, Step, Steps, all_steps, blocks, is_transfer, launches, reads, writes


@dataclass(frozen=True)
class Waits:
    before: Mapping[Step, tuple[str, ...]]
    """This lists the devices that the host waits for before each step."""
    held: Mapping[str, int]
    """For the host buffer of each copy, this is the position of the first step by which the copy has finished."""


def plan_waits(steps: Steps) -> Waits:
    before: dict[Step, tuple[str, ...]] = {}
    held: dict[str, int] = {}
    uploading: dict[str, set[str]] = {}
    downloading: dict[str, set[str]] = {}
    for position, step in enumerate(steps):
        if any(is_transfer(inner) for block in blocks(step) for inner in launches(block)):
            raise CompilerBug("A copy between devices is inside a branch or a loop.")
        read = {x.name for inner in all_steps((step,)) for x in reads(inner) if x.device == HOST}
        written = {y.name for inner in all_steps((step,)) for y in writes(inner) if y.device == HOST}
        if needed := [d for d in uploading if uploading[d] & written or downloading[d] & (read | written)]:
            before[step] = tuple(needed)
        for device in needed:
            held |= dict.fromkeys(uploading.pop(device) | downloading.pop(device), position)
        if isinstance(step, Launch) and is_transfer(step):
            uploading.setdefault(step.device, set()).update(read)
            downloading.setdefault(step.device, set()).update(written)
    for names in (*uploading.values(), *downloading.values()):
        held |= dict.fromkeys(names, len(steps))
    return Waits(before, held)
