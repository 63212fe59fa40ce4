"""The graph level: calls of operators, gathered in functions, gathered in a module.

A value of the graph is a `Buffer`, the same thing that loops read and write, and its name is unique in the module.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from compiler.ir.attributes import Attributed
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import Array
from compiler.ir.expr import Buffer
from compiler.ir.origins import Origin
from compiler.ir.pins import Pin
from compiler.ir.steps import Definition, Steps, rewrite_steps, with_blocks
from compiler.ir.traverse import renaming
from compiler.ir.types import Signature


@dataclass(frozen=True)
class Fate:
    """What a pass did to a node. A node whose fate is `placed` became part of another call."""

    kind: Literal["placed", "folded", "removed"]
    reason: str


@dataclass(frozen=True, eq=False)
class Call(Attributed):
    """One use of an operator. `options` holds its attributes, and the inputs that are known at compile time."""

    op: str
    operands: tuple[Buffer | None, ...]
    options: Mapping[str, Any]
    results: tuple[Buffer, ...]
    definition: Definition
    origins: tuple[Origin, ...] = ()
    matched: tuple["Call", ...] = ()
    """The calls that a backend's pattern joined into this one, in order."""
    constants: Mapping[Buffer, Array] = field(default_factory=dict)
    """The data of the operands that are constant. It is filled in when the call is offered to the backends."""
    host_duty: str | None = None
    """What the call does, if that is the host's own work. No device takes such a call, and no pin binds it."""

    @property
    def label(self) -> str:
        """The call's name in messages."""
        return ", ".join(map(str, self.origins)) or self.op

    @property
    def parts(self) -> tuple["Call", ...]:
        """The calls that were `matched`, or else this call alone."""
        return self.matched or (self,)

    @property
    def given(self) -> tuple[Buffer, ...]:
        """The operands that are not left out. They stand for the definition's `params`."""
        return tuple(operand for operand in self.operands if operand)

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """The operands whose data the call needs. Shape, for example, needs none."""
        used = set(self.definition.buffers)
        return tuple(dict.fromkeys(given for param, given in zip(self.definition.params, self.given) if param in used))

    def expand(self) -> Definition:
        """The call's definition, with its parameters and results replaced by the call's own buffers."""
        own = self.definition
        names = {b: Buffer(f"{self.results[0].name}~{b.name}", b.dtype, b.shape) for b in own.buffers}
        names.update(zip(own.params + own.results, self.given + self.results, strict=True))
        steps = _with_origins(rewrite_steps(own.steps, renaming(names)), self.origins)
        constants = {names[buffer]: data for buffer, data in own.constants.items() if buffer in names}
        return Definition(self.given, self.results, steps, constants)


@dataclass(frozen=True, eq=False)
class Function(Attributed):
    """Calls, in an order in which they can run."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    calls: tuple[Call, ...]
    constants: Mapping[Buffer, Array]
    state: tuple[tuple[Buffer, Buffer], ...] = ()
    """These inputs are kept from run to run, each with the output that feeds it. Nothing else reads either, so the two
    may share their memory."""

    @cached_property
    def producers(self) -> Mapping[Buffer, Call]:
        return {result: call for call in self.calls for result in call.results}

    @cached_property
    def consumers(self) -> Mapping[Buffer, list[Call]]:
        found: dict[Buffer, list[Call]] = {}
        for call in self.calls:
            for operand in call.reads:
                found.setdefault(operand, []).append(call)
        return found

    def expand(self) -> Definition:
        parts = [call.expand() for call in self.calls]
        constants = {buffer: data for part in parts for buffer, data in part.constants.items()}
        steps = tuple(step for part in parts for step in part.steps)
        return Definition(self.inputs, self.outputs, steps, {**self.constants, **constants})


@dataclass(frozen=True, eq=False)
class Module(Attributed):
    """A whole model. `inputs` and `outputs` of `main` are the ports of the signature, in order."""

    signature: Signature
    main: Function
    nodes: tuple[Origin, ...]
    fates: Mapping[Origin, Fate] = field(default_factory=dict)
    pins: Mapping[Origin, Pin] = field(default_factory=dict)
    fixed_inputs: Mapping[str, Array] = field(default_factory=dict)
    """The inputs that the spec's `constants` have turned into constants."""
    data_files: Sequence[str] = ()
    """The locations of the model's external data."""

    @property
    def given_inputs(self) -> set[str]:
        """The names of the model's inputs that a run or the spec gives a value, although they may have initialisers."""
        return {*self.fixed_inputs, *(port.name for port in self.signature.inputs)}


def _with_origins(steps: Steps, origins: tuple[Origin, ...]) -> Steps:
    """Appends `origins` to those of every step, so that a subgraph's node comes before the node that holds it."""
    return tuple(
        replace(with_blocks(step, lambda block: _with_origins(block, origins)), origins=step.origins + origins)
        for step in steps
    )
