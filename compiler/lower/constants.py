"""The constants of a region. Those that lowering derives are computed only when the weights file is written, one at
a time, so a compile never holds a second copy of the model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from compiler.ir import sizes
from compiler.ir.dtypes import Array, DType
from compiler.ir.evaluate import evaluate_stage
from compiler.ir.expr import Buffer, Check, Expr, Load, const
from compiler.ir.loops import LoopFunction
from compiler.ir.steps import Definition, Step, Steps, all_steps, rewrite_steps, with_blocks, writes
from compiler.ir.traverse import find, on_loads

_FREE_ELEMENTS = 1 << 12  # A result may be this much larger than its operands, and still be stored.


class Constants:
    """The given and the derived constants. They go by name, since passes give their buffers other shapes."""

    def __init__(self, given: Mapping[Buffer, Array]) -> None:
        self._given = {buffer.name: data for buffer, data in given.items()}
        self._derived: dict[str, LoopFunction] = {}
        self.sources: dict[str, frozenset[Buffer]] = {buffer.name: frozenset([buffer]) for buffer in given}
        """For each constant, the given ones that it is computed from."""

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer.name in self._given or buffer.name in self._derived

    def given(self, name: str, data: Array) -> Buffer:
        """Adds a table that a pass needs."""
        self._given[name] = data
        return Buffer(name, DType(data.dtype.name), data.shape)

    def derive(self, stage: LoopFunction) -> None:
        """Makes a constant of the result of a stage that reads only constants."""
        (output,) = stage.outputs
        self._derived[output.name] = stage
        self.sources[output.name] = frozenset().union(*(self.sources.get(x.name, ()) for x in stage.inputs))

    def derivation(self, buffer: Buffer) -> LoopFunction | None:
        """The stage that computes a derived constant."""
        return self._derived.get(buffer.name)

    def computed(self, stage: LoopFunction) -> Array:
        """The result of a stage that reads only constants. It does not become one."""
        return evaluate_stage(stage, {x: self.value(x) for x in stage.inputs})[0]

    def value(self, buffer: Buffer) -> Array:
        """Computes the constant, and on the way those that it derives from. Nothing is kept afterwards."""
        known: dict[str, Array] = {}
        pending = [buffer.name]
        while pending:
            name = pending[-1]
            if name in known or name in self._given:
                known.setdefault(pending.pop(), self._given.get(name))  # type: ignore[arg-type]
            elif missing := [x.name for x in self._derived[name].inputs if x.name not in known]:
                pending += missing
            else:
                stage = self._derived[name]
                (known[name],) = evaluate_stage(stage, {x: known[x.name] for x in stage.inputs})
        return known[buffer.name]


def fold_constants(definition: Definition, constants: Constants) -> Definition:
    """Takes out the stages that read only constants, and turns constants of one element into literals."""
    times_written = Counter(buffer for step in all_steps(definition.steps) for buffer in writes(step))
    times_written.update(definition.results)

    def literal(load: Load) -> Expr:
        is_single = load.buffer.size == 1 and load.buffer in constants
        return const(constants.value(load.buffer).item(), load.dtype) if is_single else load

    def is_constant(stage: LoopFunction) -> bool:
        compute = stage.compute
        if not compute or stage.dims or times_written[compute.output] > 1 or find(compute.value, Check):
            return False
        stored = sum(sizes.largest(buffer.size) for buffer in stage.inputs) + _FREE_ELEMENTS
        return all(buffer in constants for buffer in stage.inputs) and sizes.largest(compute.output.size) <= stored

    def folded(steps: Steps) -> Steps:
        rest: list[Step] = []
        for step in steps:
            if isinstance(step, LoopFunction) and is_constant(step):
                constants.derive(step.rewritten(on_loads(literal)))
            else:
                rest.append(with_blocks(step, folded))
        return tuple(rest)

    return replace(definition, steps=rewrite_steps(folded(definition.steps), on_loads(literal)))
