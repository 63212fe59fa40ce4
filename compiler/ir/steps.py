"""What the host does, in order.

    Step = LoopFunction       a stage, until a backend turns it into launches
         | Launch             a kernel on some buffers
         | Require | ReadSize a test on sizes; a data-dependent size
         | Overwrite          a change to what a growing state holds already
         | Branch | Repeat    control flow

Within a run of stages that no `ReadSize`, `Branch` or `Repeat` interrupts, a buffer is written at most once, and before
it is read. Such a run may therefore be reordered and fused like a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

from compiler.ir.cached import cached_property
from compiler.ir.dtypes import Array
from compiler.ir.expr import HOST, Buffer, Expr, Load, index
from compiler.ir.loops import LoopFunction
from compiler.ir.origins import Traced
from compiler.ir.sizes import Axes, Dim, DrawCount, Shape, Size
from compiler.ir.state import Growth
from compiler.ir.traverse import Rewriter, find

Steps: TypeAlias = "tuple[Step, ...]"


@dataclass(frozen=True, eq=False)
class Foreign:
    """A kernel whose `body` is C that a backend wrote. The host computes `sizes`, and passes them to it."""

    name: str
    backend: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: Shape
    body: str
    kept_bytes: int = 0
    """The memory that each launch of the kernel allocates and keeps."""


@dataclass(frozen=True, eq=False)
class Transfer:
    """A kernel that copies its one input to another device's memory. One of the two devices is the host."""

    name: str
    inputs: tuple[Buffer]
    outputs: tuple[Buffer]


Kernel: TypeAlias = LoopFunction | Foreign | Transfer


@dataclass(frozen=True)
class KernelFacts:
    """What the report says of a kernel. `config` is its schedule's, or None if no schedule made the kernel."""

    description: str = ""
    op_pattern: str = "opaque"
    flops: int = 0
    bytes: int = 0
    intrinsics: tuple[str, ...] = ()
    config: object = None
    tasks: int | None = None
    """How many tasks the host's threads can share out, at typical sizes. It is known only for our own CPU kernels."""
    declined: tuple[str, ...] = ()
    """The reasons of the schedules that were asked first, and did not take the stage."""
    left_to: tuple[str, str] | None = None
    """If the region's backend has left this kernel to another, these are that one's name and the reason."""


@dataclass(frozen=True, eq=False)
class Launch(Traced):
    """`args` stand for the kernel's inputs and then its outputs. `region` is the number of its region in the plan."""

    kernel: Kernel
    args: tuple[Buffer, ...]
    facts: KernelFacts = field(default_factory=KernelFacts)
    region: int = 0

    @cached_property
    def device(self) -> str:
        """The device whose queue takes the launch. The host has no queue, and does its own launches at once."""
        return next((x.device for x in self.args if x.device != HOST), HOST)


@dataclass(frozen=True, eq=False)
class Require(Traced):
    """Ends the run with the message unless `value`, a condition on sizes, holds."""

    value: Expr
    message: str


@dataclass(frozen=True, eq=False)
class ReadSize(Traced):
    """Sets the data-dependent size `dim` to `value`. A value outside the size's range ends the run."""

    value: Expr
    dim: Dim


@dataclass(frozen=True, eq=False)
class Overwrite(Traced):
    """The growing state whose output is named `state` is about to be written from position `value` on. Whatever it
    holds there is saved first, and put back if the run fails."""

    value: Expr
    state: str


@dataclass(frozen=True, eq=False)
class Branch(Traced):
    value: Expr
    then: Steps
    otherwise: Steps


@dataclass(frozen=True, eq=False)
class Repeat(Traced):
    """Counts `dim` up from 0 while `value` holds. After each `body`, `update` overwrites the loop's state."""

    value: Expr
    dim: Dim
    body: Steps
    update: Steps


Step: TypeAlias = LoopFunction | Launch | Require | ReadSize | Overwrite | Branch | Repeat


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
    def data_dims(self) -> tuple[Dim, ...]:
        return data_dependent_dims(self.steps)

    @property
    def is_random(self) -> bool:
        """Whether it, or anything inside it, draws random numbers."""
        return any(isinstance(dim, DrawCount) for dim in self.data_dims)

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


@dataclass(frozen=True)
class Embedding:
    """Where a buffer lies inside the buffer named `host`: its elements are those at `offset`, as the `axes` run."""

    host: str
    offset: Size
    axes: Axes


@dataclass(frozen=True, eq=False)
class Program:
    """A region as its backend compiled it: steps without stages, and how to compute the constants that they read.

    Its kernels run on `device`, and its buffers and weights lie there, apart from the host's end of a `Transfer`."""

    steps: Steps
    weights: Mapping[Buffer, Callable[[], Array]]
    device: str = HOST
    layouts: Mapping[str, Layout | None] = field(default_factory=dict)
    """The layout of each buffer that is not simply the row-major tensor of its name, or None if it holds a part."""
    growths: Mapping[str, Growth] = field(default_factory=dict)
    """The states that grow in place, by the name of their output."""
    embeddings: Mapping[str, Embedding] = field(default_factory=dict)
    """The buffers that have no memory of their own, by name."""


def blocks(step: Step) -> tuple[Steps, ...]:
    """The blocks of steps directly inside a `Branch` or a `Repeat`. Any other step has none."""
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


def data_dependent_dims(steps: Steps) -> tuple[Dim, ...]:
    return tuple(dict.fromkeys(step.dim for step in all_steps(steps) if isinstance(step, ReadSize | Repeat)))


def reads(step: Step) -> tuple[Buffer, ...]:
    """The buffers that the step itself reads, without those of the steps inside it."""
    if isinstance(step, LoopFunction):
        return step.inputs
    if isinstance(step, Launch):
        return step.args[: len(step.kernel.inputs)]
    return tuple(load.buffer for load in find(step.value, Load))


def is_transfer(step: Step) -> bool:
    return isinstance(step, Launch) and isinstance(step.kernel, Transfer)


def is_size_check(step: Step) -> bool:
    """Whether the step is a test that reads no data, and so may run before the steps around it."""
    return isinstance(step, Require) and not reads(step)


def writes(step: Step) -> tuple[Buffer, ...]:
    if isinstance(step, Launch):
        return step.args[len(step.kernel.inputs) :]
    return step.outputs if isinstance(step, LoopFunction) else ()


def map_stages(steps: Steps, change: Callable[[LoopFunction], Step]) -> Steps:
    """The steps, with each stage among them or inside them replaced by what `change` makes of it."""
    inside = partial(map_stages, change=change)
    return tuple(change(step) if isinstance(step, LoopFunction) else with_blocks(step, inside) for step in steps)


def rewrite_steps(steps: Steps, rewriter: Rewriter) -> Steps:
    def one(step: Step) -> Step:
        assert not isinstance(step, Launch), "a compiled step is never rewritten"
        if isinstance(step, LoopFunction):
            return step.rewritten(rewriter)
        return with_blocks(replace(step, value=rewriter.expr(step.value)), lambda block: tuple(map(one, block)))

    return tuple(map(one, steps))
