"""The one inliner. It puts a producer's expression in the place of the loads of its result, wherever a policy agrees.

It goes from the last stage to the first, and each stage takes in producers until its policy accepts no more. A producer
whose readers have all been merged counts as having a single reader, so a diamond fuses:

         conv                 `mul` takes in `add` and `tanh`, and is then the only reader of `conv`
        /    \\
      add    tanh             y[i] = (t + 1) * tanh(t),  where t = sum(x[..] * w[..])
        \\    /
         mul
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.cached import cached_property
from compiler.ir.expr import Buffer, Expr, Load, Local
from compiler.ir.loops import Compute, LoopFunction, expressions
from compiler.ir.traverse import find, on_loads, replace, walk
from compiler.lower.axes import normalised, value_at_offset
from compiler.lower.op_patterns import hardest
from compiler.lower.segments import Segment, with_provenance

_MOST_NODES = 160  # This bound on one stage's expression also bounds the time of this pass, and the C compiler's.
_MOST_ATOMS = 32  # A stage is stored before an offset that reads it grows beyond this many atoms.


@dataclass(frozen=True)
class Use:
    """A `reader` that loads the result of a `producer`, whose body is `compute`.

    `is_only` says that nothing else needs that result. `is_folded` says that it is a constant, which would be worked
    out at compile time."""

    producer: LoopFunction
    compute: Compute
    reader: LoopFunction
    is_only: bool
    is_folded: bool

    @cached_property
    def loads(self) -> list[Load]:
        return self.reader.loads_of(self.compute.output)

    @property
    def is_summed(self) -> bool:
        """Whether any of the loads is inside the reader's reduction."""
        reduction = self.reader.compute.reduction if self.reader.compute else None
        return reduction is not None and not set(self.loads).isdisjoint(find(reduction, Load))


Policy = Callable[[Use], bool]
"""It may accept a producer that has a reduction only for a single, aligned load in a reader that has none."""


def inline(segment: Segment, policy: Policy, *, is_flat: bool = False) -> Segment:
    """If the buffers are flat by now, each stage that has changed gets the fewest axes again."""
    stages = dict(enumerate(segment.stages))
    positions = {stage.outputs[0]: n for n, stage in enumerate(segment.stages) if stage.compute}
    readers = defaultdict(set, {buffer: set(found) for buffer, found in segment.readers.items()})

    def uses(position: int, reader: LoopFunction) -> list[Use]:
        found = []
        for x in sorted(reader.inputs, key=lambda x: positions.get(x, -1)):
            producer = segment.stages[positions[x]] if x in positions else segment.constants.derivation(x)
            if producer and producer.compute:
                is_only = x in positions and segment.is_private(producer) and readers[x] == {position}
                found.append(Use(producer, producer.compute, reader, is_only, is_folded=x not in positions))
        return found

    def release(position: int, buffers: Iterable[Buffer]) -> None:
        """The stage reads these no more. A producer that is left without readers is dropped."""
        for x in buffers:
            readers[x].discard(position)
            if not readers[x] and positions.get(x) in stages and segment.is_private(stages[positions[x]]):
                release(positions[x], stages.pop(positions[x]).inputs)

    for position in reversed(range(len(stages))):
        original = stage = stages.get(position)
        while stage and (merged := _merged(stage, list(filter(policy, uses(position, stage))))):
            for x in merged.inputs:
                readers[x].add(position)
            release(position, set(stage.inputs).difference(merged.inputs))
            stages[position] = stage = merged
        if is_flat and stage is not original and stage and stage.compute:
            stages[position] = stage.computing(normalised(stage.compute))
    return segment.of(list(stages.values()))


def _merged(reader: LoopFunction, uses: Sequence[Use]) -> LoopFunction | None:
    """The reader with as many of the producers as fit: all that have no reduction, or else the latest one that fits."""
    plain = [use for use in uses if use.compute.reduction is None]
    alone = [*reversed(plain), *(use for use in reversed(uses) if use.compute.reduction is not None)]
    together = [plain] if len(plain) > 1 else []
    for chosen in together + [[use] for use in alone]:
        merged = _substituted(reader, chosen) if chosen[0].compute.reduction is None else _as_epilogue(chosen[0])
        if _is_small(merged, reader):
            producers = [use.producer for use in chosen]
            return with_provenance(merged, *producers).with_attr("op_pattern", hardest([reader, *producers]))
    return None


def _substituted(reader: LoopFunction, uses: Sequence[Use]) -> LoopFunction:
    producers = {use.compute.output: use.compute for use in uses}

    def element(load: Load) -> Expr:
        if not (compute := producers.get(load.buffer)):
            return load
        return compute.at(load.indices) if compute.shape == load.buffer.shape else value_at_offset(compute, load.offset)

    return reader.rewritten(on_loads(element))


def _as_epilogue(use: Use) -> LoopFunction:
    """The reader moves to the axes of the reduction, since its schedule needs those."""
    reader, (load,), offset = use.reader.compute, use.loads, use.compute.target.offset
    assert reader
    hole = Local("hole", load.dtype, 1)
    epilogue = value_at_offset(reader.replacing(load, hole), offset)
    return use.reader.computing(
        Compute(reader.output[offset], use.compute.axes, replace(epilogue, hole, use.compute.value))
    )


def _is_small(merged: LoopFunction, before: LoopFunction) -> bool:
    """A stage that is past a limit already, as some definitions are, may take in whatever does not make it grow."""
    nodes, atoms = _size(merged)
    if nodes <= _MOST_NODES and atoms <= _MOST_ATOMS:
        return True
    nodes_before, atoms_before = _size(before)
    return nodes <= max(nodes_before, _MOST_NODES) and atoms <= max(atoms_before, _MOST_ATOMS)


def _size(stage: LoopFunction) -> tuple[int, int]:
    """The nodes of the stage's expressions, and the most atoms in any one offset."""
    nodes = list(walk(*([stage.compute.value] if stage.compute else expressions(stage.body))))
    return len(nodes), max((len(sizes.atoms(x.offset)) for x in nodes if isinstance(x, Load)), default=0)
