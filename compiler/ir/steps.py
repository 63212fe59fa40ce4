"""What the host does, in order.

    Step = LoopFunction       a stage, until a backend turns it into launches
         | Launch             a kernel on some buffers
         | Require | Learn    a test on sizes; a size that comes from data
         | Branch | Repeat    control flow

Within a run of stages that no `Learn`, `Branch` or `Repeat` interrupts, a buffer is written at most once, and before
it is read. Such a run may therefore be reordered and fused like a graph. Every step may have the attribute `origins`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from compiler.ir.attributes import Attributed
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import Array
from compiler.ir.expr import Buffer, Expr, Load, index
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim, DrawCount, Shape
from compiler.ir.traverse import Rewriter, find

Steps: TypeAlias = "tuple[Step, ...]"


@dataclass(frozen=True, eq=False)
class Foreign(Attributed):
    """A kernel whose `body` is C that a backend wrote. The host works out its `sizes` for it."""

    name: str
    backend: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: Shape
    body: str


@dataclass(frozen=True, eq=False)
class Transfer(Attributed):
    """A kernel that copies its one input to another device's memory. One of the two devices is the host."""

    name: str
    inputs: tuple[Buffer]
    outputs: tuple[Buffer]
    source: str
    destination: str


Kernel: TypeAlias = LoopFunction | Foreign | Transfer


@dataclass(frozen=True, eq=False)
class Launch(Attributed):
    """`args` stand for the kernel's inputs and then its outputs."""

    kernel: Kernel
    args: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Require(Attributed):
    """Ends the run with the message unless `value`, a condition on sizes, holds."""

    value: Expr
    message: str


@dataclass(frozen=True, eq=False)
class Learn(Attributed):
    """Gives the dimension its value. One outside the dimension's range ends the run."""

    value: Expr
    dim: Dim


@dataclass(frozen=True, eq=False)
class Branch(Attributed):
    value: Expr
    then: Steps
    otherwise: Steps


@dataclass(frozen=True, eq=False)
class Repeat(Attributed):
    """Counts `dim` up from 0 while `value` holds. After each `body`, `update` overwrites the loop's state."""

    value: Expr
    dim: Dim
    body: Steps
    update: Steps


Step: TypeAlias = LoopFunction | Launch | Require | Learn | Branch | Repeat


@dataclass(frozen=True, eq=False)
class Definition:
    """What an operator, or a whole function, computes. Each result is a buffer of its own that some step writes."""

    params: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    steps: Steps
    constants: Mapping[Buffer, Array] = field(default_factory=dict)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Every buffer that a step reads or writes."""
        return tuple(dict.fromkeys(b for step in all_steps(self.steps) for b in reads(step) + writes(step)))

    @cached_property
    def learns(self) -> tuple[Dim, ...]:
        return learnt_by(self.steps)

    @property
    def is_random(self) -> bool:
        """Whether it, or anything inside it, draws random numbers."""
        return any(isinstance(dim, DrawCount) for dim in self.learns)

    @cached_property
    def dims(self) -> frozenset[Dim]:
        """The run-time sizes that it depends on."""
        exprs = [index(extent) for result in self.results for extent in result.shape]
        exprs += [step.value for step in all_steps(self.steps) if not isinstance(step, LoopFunction | Launch)]
        found = frozenset(var for expr in exprs for var in expr.variables if isinstance(var, Dim))
        return found.union(*(step.dims for step in all_steps(self.steps) if isinstance(step, LoopFunction)))


@dataclass(frozen=True)
class Layout:
    """How a buffer holds the whole of a tensor: with its axes in this order, outermost first, and `shift` added to
    each element. The innermost axis may be padded at its end."""

    tensor: str
    order: tuple[int, ...]
    shift: int = 0


@dataclass(frozen=True, eq=False)
class Program:
    """A region as its backend compiled it: steps without stages, and how to compute the constants that they read.

    Its kernels run on `device`, and its buffers and weights lie there, apart from the host's end of a `Transfer`."""

    steps: Steps
    weights: Mapping[Buffer, Callable[[], Array]]
    device: str = "cpu"
    layouts: Mapping[str, Layout | None] = field(default_factory=dict)
    """By name, the buffers that are not simply the row-major tensor of that name. None is for a part of a tensor."""


def blocks(step: Step) -> tuple[Steps, ...]:
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body, step.update) if isinstance(step, Repeat) else ()


def with_blocks(step: Step, change: Callable[[Steps], Steps]) -> Step:
    if isinstance(step, Branch):
        return replace(step, then=change(step.then), otherwise=change(step.otherwise))
    return replace(step, body=change(step.body), update=change(step.update)) if isinstance(step, Repeat) else step


def all_steps(steps: Steps) -> Iterator[Step]:
    """Every step, each before those inside it."""
    for step in steps:
        yield step
        for block in blocks(step):
            yield from all_steps(block)


def stages(steps: Steps) -> list[LoopFunction]:
    return [step for step in all_steps(steps) if isinstance(step, LoopFunction)]


def launches(steps: Steps) -> list[Launch]:
    return [step for step in all_steps(steps) if isinstance(step, Launch)]


def learnt_by(steps: Steps) -> tuple[Dim, ...]:
    return tuple(dict.fromkeys(step.dim for step in all_steps(steps) if isinstance(step, Learn | Repeat)))


def reads(step: Step) -> tuple[Buffer, ...]:
    """What the step itself reads, leaving aside the steps inside it."""
    if isinstance(step, LoopFunction):
        return step.inputs
    if isinstance(step, Launch):
        return step.args[: len(step.kernel.inputs)]
    return tuple(load.buffer for load in find(step.value, Load))


def is_size_check(step: Step) -> bool:
    """Whether it is a test that reads no data, and so may run before the steps around it."""
    return isinstance(step, Require) and not reads(step)


def writes(step: Step) -> tuple[Buffer, ...]:
    if isinstance(step, Launch):
        return step.args[len(step.kernel.inputs) :]
    return step.outputs if isinstance(step, LoopFunction) else ()


def rewrite_steps(steps: Steps, rewriter: Rewriter) -> Steps:
    def one(step: Step) -> Step:
        assert not isinstance(step, Launch), "a compiled step is never rewritten"
        if isinstance(step, LoopFunction):
            return step.rewritten(rewriter)
        return with_blocks(replace(step, value=rewriter.expr(step.value)), lambda block: tuple(map(one, block)))

    return tuple(map(one, steps))
