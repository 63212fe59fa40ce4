"""Plans the memory of a library with open sizes, which has no largest size to plan an arena for.

Buffers whose lives do not overlap share a **block**. A block is an allocation of its own, which belongs to the context
and grows when a run needs more of it. So a run takes the memory that its own sizes need, and a run that is no larger
than an earlier one allocates nothing.

What follows from the inputs' sizes is reserved before the first kernel, so that a run which is too large is refused at
once. What data decides is reserved before each step that writes it. A block keeps its contents as it grows, which lets
a loop append to a buffer.
"""

from collections.abc import Collection, Container, Iterator, Mapping, Set
from dataclasses import dataclass

from compiler.ir.expr import HOST, Buffer
from compiler.ir.sizes import Dim, Monomial, Size, largest, product, terms, total, typical, variables
from compiler.ir.steps import Launch, Step, Steps, all_steps, reads, writes
from compiler.link.memory import in_time_order, live_ranges


@dataclass(frozen=True)
class Need:
    """A block must have this many bytes. Without a `block`, it is each thread's scratch memory that must."""

    block: int | None
    bytes: Size


@dataclass(frozen=True)
class BlockPlan:
    block_of: Mapping[str, int]
    typical_bytes: list[int]
    """This is the size of each block at the typical sizes."""
    at_start: Mapping[Need, Step]
    """Each of these has the first step that needs it, for the message that refuses a run."""
    before: Mapping[Step, list[Need]]


def plan_blocks(
    steps: Steps,
    elsewhere: Container[str],
    held: Mapping[str, int],
    scratch: Mapping[object, Collection[Size]],
    input_dims: Collection[Dim],
    lent: Collection[str],
) -> BlockPlan:
    """Plans the host's buffers as `plan_memory` does. `scratch` has the sizes that each kernel needs there. The
    outputs that are `lent` to the caller keep their blocks when the run has ended."""
    uses, ranges = live_ranges(steps, elsewhere, HOST, {**held, **dict.fromkeys(lent, len(steps))})
    block_of, sizes = _share_blocks(uses, ranges)
    written = {y for step in all_steps(steps) for y in writes(step)}

    def needs(step: Step) -> Iterator[Need]:
        for buffer in (*writes(step), *(x for x in reads(step) if x not in written)):
            if buffer.device == HOST and buffer.name in block_of:
                yield Need(block_of[buffer.name], _bytes(buffer))
        yield from (Need(None, size) for size in (scratch.get(step.kernel, ()) if isinstance(step, Launch) else ()))

    always_run, known = set(steps), set(input_dims)
    at_start: dict[Need, Step] = {}
    before: dict[Step, list[Need]] = {}
    for step in all_steps(steps):
        for need in needs(step):
            if step in always_run and variables(need.bytes) <= known:
                at_start.setdefault(need, step)
            elif need not in at_start:
                before.setdefault(step, []).append(need)
    return BlockPlan(block_of, sizes, at_start, before)


def plan_device_blocks(steps: Steps, elsewhere: Container[str], device: str, input_dims: Set[Dim]) -> BlockPlan:
    """A device's blocks lie one after another in its arena, so all of them are sized as the run begins."""
    uses, ranges = live_ranges(steps, elsewhere, device, {})
    block_of, sizes = _share_blocks(uses, ranges)
    at_start: dict[Need, Step] = {}
    for step in all_steps(steps):
        for buffer in (x for x in reads(step) + writes(step) if x.device == device and x.name in block_of):
            at_start.setdefault(Need(block_of[buffer.name], _bound_in(_bytes(buffer), input_dims)), step)
    return BlockPlan(block_of, sizes, at_start, {})


def _share_blocks(
    uses: Mapping[str, Set[Buffer]], ranges: Mapping[str, tuple[int, int]]
) -> tuple[dict[str, int], list[int]]:
    """Returns each buffer's block, and each block's typical bytes. A buffer takes the free block that fits it best."""
    block_of: dict[str, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for name, is_starting in in_time_order(ranges):
        if not is_starting:
            free.insert(0, block_of[name])  # Of equal blocks, the one freed last is still in the cache.
            continue
        wanted = max(max(typical(_bytes(x)), 0) for x in uses[name])
        block = min(free, key=lambda each: (sizes[each] < wanted, abs(sizes[each] - wanted)), default=len(sizes))
        if block in free:
            free.remove(block)
            sizes[block] = max(sizes[block], wanted)
        else:
            sizes.append(wanted)
        block_of[name] = block
    return block_of, sizes


def _bound_in(size: Size, known: Set[Dim]) -> Size:
    """Returns an upper bound on the size that depends only on the `known` dimensions."""

    def bound(monomial: Monomial, coefficient: int) -> Size:
        later = product(atom for atom in monomial if not atom.variables <= known)
        return product(atom for atom in monomial if atom.variables <= known) * largest(later * coefficient)

    return total(bound(*term) for term in terms(size))


def _bytes(buffer: Buffer) -> Size:
    return buffer.size * buffer.dtype.bytes
