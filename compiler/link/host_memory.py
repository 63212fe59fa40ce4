"""Gives each of the host's buffers its address: among the weights, in the caller's tensors, or in the context."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from compiler.ir.graph import Module
from compiler.ir.sizes import Size, largest, typical
from compiler.ir.steps import Steps
from compiler.link.blocks import BlockPlan, plan_blocks
from compiler.link.memory import Weight, plan_memory


@dataclass(frozen=True)
class HostMemory:
    """`addresses` has the C for the start of each buffer. A library with open sizes has `blocks` in place of an arena,
    and its bytes are those of the typical sizes. `lent` has the block of each output that lies in one, by position."""

    addresses: Mapping[str, str]
    arena_bytes: int
    scratch_bytes: int
    blocks: BlockPlan | None
    lent: Mapping[int, int]


def plan_host_memory(
    module: Module,
    steps: Steps,
    weights: Mapping[str, Weight],
    held: Mapping[str, int],
    scratch: Mapping[object, Collection[Size]],
) -> HostMemory:
    """`held` is as for `plan_memory`, and `scratch` has the sizes that each kernel needs of its thread's scratch."""
    main, signature = module.main, module.signature
    lent = {n: y.name for n, (y, port) in enumerate(zip(main.outputs, signature.outputs)) if signature.is_lent(port)}
    placed = {name: f"(void *)(frame->weights + {weight.offset})" for name, weight in weights.items()}
    placed |= {x.name: f"frame->inputs[{n}]" for n, x in enumerate(main.inputs)}
    placed |= {y.name: f"frame->outputs[{n}]" for n, y in enumerate(main.outputs) if n not in lent}
    ends = [end for each in scratch.values() for end in each]
    if not signature.is_open:
        arena = plan_memory(steps, placed, held=held)
        addresses = placed | {name: f"frame->arena + {offset}" for name, offset in arena.offsets.items()}
        return HostMemory(addresses, arena.bytes, max(map(largest, ends), default=0), None, {})
    plan = plan_blocks(steps, placed, held, scratch, signature.dims, lent.values())
    addresses = placed | {name: f"frame->blocks[{block}].data" for name, block in plan.block_of.items()}
    lent_blocks = {position: plan.block_of[name] for position, name in lent.items()}
    return HostMemory(addresses, sum(plan.typical_bytes), max(map(typical, ends), default=0), plan, lent_blocks)
