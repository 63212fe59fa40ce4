"""Where each buffer lies in one device's memory: among its weights, or in its arena."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from compiler.ir.steps import Program, all_steps, reads
from compiler.link.linked import Weight
from compiler.link.memory import MemoryPlan, plan_memory


@dataclass(frozen=True)
class Places:
    weights: Mapping[str, Weight]
    arena: MemoryPlan


def place_buffers(
    programs: Sequence[Program], device: str, alignment: int, ports: Collection[str] = (), held: Mapping[str, int] = {}
) -> Places:
    """The weights that are read are placed in the order in which a run reads them. The caller brings the `ports`."""
    steps = tuple(step for program in programs for step in program.steps)
    own = (program for program in programs if program.device == device)
    known = {buffer.name: (buffer, make) for program in own for buffer, make in program.weights.items()}
    weights: dict[str, Weight] = {}
    end = 0
    for name in (buffer.name for step in all_steps(steps) for buffer in reads(step) if buffer.device == device):
        if name in known and name not in weights:
            buffer, make = known[name]
            weights[name] = Weight(end + -end % alignment, buffer.type.max_bytes, make)
            end = weights[name].offset + weights[name].bytes
    return Places(weights, plan_memory(steps, {*weights, *ports}, device, alignment, held))
