"""Cuts a region's steps into segments: runs of stages that can be rewritten like a graph."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from compiler.ir.cached import cached_property
from compiler.ir.expr import Buffer
from compiler.ir.loops import LoopFunction
from compiler.ir.steps import (
    Definition,
    Embedding,
    Layout,
    Step,
    Steps,
    all_steps,
    blocks,
    is_size_check,
    reads,
    with_blocks,
    writes,
)
from compiler.lower.constants import Constants


@dataclass(frozen=True)
class Segment:
    """A run of stages in which no buffer is written twice, or after it is read.

    The buffers named in `kept` are seen from outside, in row-major order. Any other may change its layout or vanish."""

    stages: tuple[LoopFunction, ...]
    kept: Container[str]
    constants: Constants
    layouts: Mapping[str, Layout | None] = field(default_factory=dict)
    """How each buffer that a pass has rearranged holds its tensor, as in `Program`."""
    embeddings: Mapping[str, Embedding] = field(default_factory=dict)

    @cached_property
    def readers(self) -> dict[Buffer, list[int]]:
        """The positions of the stages that read each buffer."""
        found = defaultdict(list)
        for position, stage in enumerate(self.stages):
            for buffer in stage.inputs:
                found[buffer].append(position)
        return found

    def is_private(self, stage: LoopFunction) -> bool:
        """Whether the stage is an index expression, or a group of them, whose result only this segment reads."""
        return bool(stage.compute or stage.group) and stage.outputs[0].name not in self.kept

    def of(self, stages: Sequence[LoopFunction], layouts: Mapping[str, Layout | None] = {}) -> "Segment":
        return replace(self, stages=tuple(stages), layouts={**self.layouts, **layouts})

    def rearranged(self, buffer: Buffer, order: Sequence[int], shift: int = 0) -> Layout | None:
        """The layout of a copy of the buffer that has its axes in this order."""
        old = self.layouts.get(buffer.name, Layout(buffer.name, tuple(range(buffer.rank))))
        return old and Layout(old.tensor, tuple(old.order[axis] for axis in order), old.shift + shift)

    def pruned(self) -> "Segment":
        """The segment without the private stages that nothing reads any more."""
        read: set[Buffer] = set()
        live = []
        for stage in reversed(self.stages):
            if not self.is_private(stage) or stage.outputs[0] in read:
                live.append(stage)
                read.update(stage.inputs)
        return self.of(live[::-1])


def with_provenance(stage: LoopFunction, *producers: LoopFunction) -> LoopFunction:
    """The stage, once it has taken in the producers. It then also has their origins, algorithm and rounding."""
    origins = tuple(dict.fromkeys(origin for each in (*producers, stage) for origin in each.origins))
    algorithm, rounds_to = (
        next(filter(None, (getattr(each, name) for each in (stage, *producers))), None)
        for name in ("algorithm", "rounds_to")
    )
    return replace(stage, origins=origins, algorithm=algorithm, rounds_to=rounds_to)


def without_dead_stages(definition: Definition) -> Definition:
    """Drops the stages whose results are empty, or are never read."""
    writers = defaultdict(list)
    pending = list(definition.results)
    for step in all_steps(definition.steps):
        if isinstance(step, LoopFunction):
            for output in step.outputs:
                writers[output].append(step)
        else:
            pending += reads(step)
    live: set[LoopFunction] = set()
    while pending:
        if (buffer := pending.pop()).size != 0:
            for stage in writers.pop(buffer, []):
                live.add(stage)
                pending += stage.inputs

    def pruned(steps: Steps) -> Steps:
        return tuple(with_blocks(step, pruned) for step in steps if step in live or not isinstance(step, LoopFunction))

    return replace(definition, steps=pruned(definition.steps))


def map_segments(definition: Definition, constants: Constants, change: Callable[[Segment], Steps]) -> Steps:
    """The definition's steps, with each segment replaced by what `change` makes of it."""
    uses = Counter(buffer.name for buffer in definition.results)
    pending = [definition.steps]
    while pending:
        for run in _runs(pending.pop()):
            uses.update({buffer.name for step in run for buffer in reads(step) + writes(step)})
            pending += blocks(run[0])
    kept = {name for name, count in uses.items() if count > 1}

    def changed(steps: Steps) -> Steps:
        result: list[Step] = []
        for run in _runs(steps):
            result += [with_blocks(step, changed) for step in run if not isinstance(step, LoopFunction)]
            result += change(Segment(tuple(step for step in run if isinstance(step, LoopFunction)), kept, constants))
        return tuple(result)

    return changed(definition.steps)


def _runs(steps: Steps) -> Iterator[list[Step]]:
    """Cuts the steps into runs of stages. A step of the host stands alone, but a test on sizes may join a run."""
    run: list[Step] = []
    touched: set[Buffer] = set()
    for step in steps:
        joins = isinstance(step, LoopFunction) or is_size_check(step)
        if run and not (joins and touched.isdisjoint(writes(step))):
            yield run
            run, touched = [], set()
        if joins:
            run.append(step)
            touched.update(reads(step) + writes(step))
        else:
            yield [step]
    if run:
        yield run
