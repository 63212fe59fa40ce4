"""Statements, and the loop functions made of them.

    Stmt = Compute                        a whole tensor at once, until a schedule turns it into loops
         | Group                          several of those, a few rows at a time
         | For | While | If | Outlined
         | Let | Declare | Allocate       names that last to the end of their block
         | Assign | Store | Prefetch | Instruction
         | Threads | Barrier              on a device, where a task is a block of threads
         | BlockProgram                   on a device, where a block works on whole tiles

A **stage** is a loop function as an operator defines it: one `Compute`, or plain loops. A **kernel** is what fusion
makes of stages, and a schedule rewrites until no `Compute` is left.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from compiler.ir.attributes import Attributed
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, Load, Local, Scope, index
from compiler.ir.origins import Traced
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Dim, Shape, Size, Var, extents, least_at, product, typical
from compiler.ir.traverse import Rewriter, Substitution, find, replace_all, substitute, walk

Block: TypeAlias = "tuple[Stmt, ...]"

SHARED_ALIGNMENT = 16


@dataclass(frozen=True)
class Compute:
    """`target = value` at every point of the axes, in any order. The value holds at most one `Reduce`.

    As a whole stage, it fills its output densely: the target's offset is the row-major position among the axes. After
    the passes of `lower.in_place`, a stage may fill only a part of it.
    """

    target: Load
    axes: tuple[Axis, ...]
    value: Expr

    @property
    def output(self) -> Buffer:
        return self.target.buffer

    @property
    def shape(self) -> Shape:
        return extents(self.axes)

    @cached_property
    def reduction(self) -> Reduce | None:
        return next(iter(find(self.value, Reduce)), None)

    @property
    def summed(self) -> tuple[Axis, ...]:
        """The axes of the reduction."""
        return () if self.reduction is None else self.reduction.axes

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.summed

    @property
    def steps(self) -> int:
        """The number of points that the loops visit, at typical sizes."""
        return typical(product(extents(self.all_axes)))

    def at(self, indices: Shape) -> Expr:
        """The value at one point."""
        return substitute(self.value, dict(zip(self.axes, indices, strict=True)))

    def over(self, axes: Iterable[Axis], values: Mapping[Var, Size]) -> Compute:
        """The same computation over new `axes`. `values` gives each old axis in terms of the new ones."""
        return replace(self.rewritten(Substitution(values)), axes=tuple(axes))

    def replacing(self, old: Expr, new: Expr) -> Compute:
        """The same computation, with `new` wherever its value has `old`."""
        return Compute(self.target, self.axes, replace_all(self.value, {old: new}))

    def rewritten(self, rewriter: Rewriter) -> Compute:
        place = _rewritten_target(self.target, rewriter)
        return Compute(place, self.axes, rewriter.stored(self.value, place.dtype))


@dataclass(frozen=True)
class Group:
    """Stages whose results each have this many `rows`, and in which a row needs only the same row of earlier results.

    Only the last result is stored whole. The others are local, and a schedule keeps just a task's current rows, as
    Halide's `compute_at` does. In a group with contractions, the stages between two contractions form a subgroup."""

    rows: Size
    body: Block


@dataclass(frozen=True)
class For:
    """A loop. The iterations of a `parallel` one are independent, and it must be a kernel's outermost loop."""

    axis: Axis
    body: Block
    parallel: bool = False


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Block


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Outlined:
    """Statements that are emitted as a separate function, so that no surrounding code competes for registers."""

    name: str
    body: Block


@dataclass(frozen=True)
class Let:
    """Names an index, which must lie below the axis's extent."""

    axis: Axis
    value: Size


@dataclass(frozen=True)
class Declare:
    local: Local
    value: Expr


@dataclass(frozen=True)
class Allocate:
    """Uninitialised memory that belongs to one task."""

    buffer: Buffer


@dataclass(frozen=True)
class Assign:
    local: Local
    value: Expr


@dataclass(frozen=True)
class Store:
    """Writes a scalar to `target`, or a vector to `target` and the elements after it."""

    target: Load
    value: Expr


@dataclass(frozen=True)
class Prefetch:
    """Prefetches a line into the second-level cache. The target may lie outside its buffer."""

    target: Load


@dataclass(frozen=True)
class Threads:
    """All threads of a task run the body. Memory allocated before it is shared, and memory inside it is private."""

    axis: Axis
    body: Block


@dataclass(frozen=True)
class BlockProgram:
    """The `warps` of a task run the body as one program on whole tiles, and Triton decides what each thread does.

    A tile is a local buffer whose extents are powers of two, and a `Compute` gives it a value. A nest of `Threads`
    stores all of a tile's lanes at once. A loop may have the loads of so many `stages` under way.

    A program that `starts_early` may be launched while the previous kernel still runs, and itself waits for that."""

    warps: int
    stages: int
    body: Block
    starts_early: bool = False


@dataclass(frozen=True)
class Barrier:
    """Waits for every thread of the task. Afterwards, each thread sees what the others stored in shared memory."""


@dataclass(frozen=True)
class Instruction:
    """A helper function that stands for an instruction of the hardware, and takes operands of this `dtype`.

    It is passed the addresses of the places that it `writes`, then of those that it only `reads`, and then `values`."""

    name: str
    dtype: DType
    writes: tuple[Load, ...]
    reads: tuple[Load, ...] = ()
    values: tuple[Expr, ...] = ()
    width: int = 1
    """Above 1, the instruction works on a matrix in memory, whose rows are evenly spaced and have so many elements."""


WithBody: TypeAlias = Group | For | While | Outlined | Threads | BlockProgram
Stmt: TypeAlias = WithBody | If | Compute | Let | Declare | Allocate | Assign | Store | Prefetch | Barrier | Instruction


@dataclass(frozen=True, eq=False)
class LoopFunction(Attributed, Traced):
    """A stage or a kernel. It writes `outputs`, and reads the other global buffers and weights in its body."""

    name: str
    outputs: tuple[Buffer, ...]
    body: Block
    algorithm: str | None = None
    """The fast algorithm, such as Winograd's, that this stage is a step of, if a pass has rewritten its operator."""
    rounds_to: str | None = None
    """The precision to which it rounds the factors of a product, if the spec has allowed that."""
    innermost: str | None = None
    """The name of the axis that must lie innermost in its result, whatever layout its operands have."""

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        buffers = dict.fromkeys(node.buffer for node in walk(*expressions(self.body)) if isinstance(node, Load))
        return tuple(x for x in buffers if x.scope in (Scope.GLOBAL, Scope.WEIGHTS) and x not in self.outputs)

    @property
    def params(self) -> tuple[Buffer, ...]:
        return self.inputs + self.outputs

    @cached_property
    def dims(self) -> frozenset[Dim]:
        """The run-time sizes that it depends on."""
        return frozenset(var for var in variables_in(self.body) if isinstance(var, Dim))

    @property
    def compute(self) -> Compute | None:
        """The body, where it is a single `Compute`."""
        return self.body[0] if len(self.body) == 1 and isinstance(self.body[0], Compute) else None

    @property
    def group(self) -> Group | None:
        """The body, where it is a single `Group`."""
        return self.body[0] if len(self.body) == 1 and isinstance(self.body[0], Group) else None

    @property
    def task_loop(self) -> For | None:
        """The parallel loop that is the whole body, or None if the function is a single task."""
        match self.body:
            case (For(parallel=True) as loop,):
                return loop
        return None

    @property
    def block_program(self) -> BlockProgram | None:
        """What each task runs, if this is a kernel that Triton builds."""
        body = self.task_loop.body if self.task_loop else self.body
        return body[-1] if body and isinstance(body[-1], BlockProgram) else None

    def loads_of(self, buffer: Buffer) -> list[Load]:
        return [node for node in walk(*expressions(self.body)) if isinstance(node, Load) and node.buffer is buffer]

    def computing(self, compute: Compute) -> LoopFunction:
        """This function with `compute` as its body, and the buffer that `compute` writes as its output."""
        return replace(self, outputs=(compute.output,), body=(compute,))

    def rewritten(self, rewriter: Rewriter) -> LoopFunction:
        outputs = tuple(_rewritten_target(output[[0] * output.rank], rewriter).buffer for output in self.outputs)
        return replace(self, outputs=outputs, body=rewrite(self.body, rewriter))


def statements(block: Block) -> Iterator[Stmt]:
    """Every statement, outer ones first."""
    for stmt in block:
        yield stmt
        if isinstance(stmt, WithBody):
            yield from statements(stmt.body)
        elif isinstance(stmt, If):
            yield from statements(stmt.then + stmt.otherwise)


def expressions(block: Block) -> Iterator[Expr]:
    """The outermost expressions of every statement. Extents and named indices count as `Index` values."""
    for stmt in statements(block):
        match stmt:
            case Compute(target, _, value):
                yield from (value, target, *map(index, stmt.shape))
            case For(axis):
                yield index(axis.extent)
            case Let(_, size):
                yield index(size)
            case While(value) | If(value) | Declare(_, value) | Assign(_, value) | Prefetch(value):
                yield value
            case Store(target, value):
                yield from (value, target)
            case Instruction(_, _, writes, reads, values):
                yield from (*values, *writes, *reads)


def variables_in(block: Block) -> frozenset[Var]:
    """Every axis and dimension that the statements use, including the axes of their own loops."""
    exprs = list(expressions(block))
    exprs += [index(node.offset) for node in walk(*exprs) if isinstance(node, Load)]
    return frozenset().union(*(expr.variables for expr in exprs))


def shared_bytes(buffers: Iterable[Buffer]) -> int:
    """The bytes of a block's shared memory that the buffers take, when each is aligned."""
    return sum(-(-max(buffer.type.max_bytes, 1) // SHARED_ALIGNMENT) * SHARED_ALIGNMENT for buffer in buffers)


def rewrite(block: Block, rewriter: Rewriter) -> Block:
    """Applies the rewriter to every expression and size."""

    def one(stmt: Stmt) -> Stmt:
        match stmt:
            case Compute():
                return stmt.rewritten(rewriter)
            case Group(rows, body):
                return Group(rewriter.size(rows), rewrite(body, rewriter))
            case For(axis, body, parallel):
                resized = Axis(axis.name, rewriter.size(axis.extent))
                if resized is not axis:
                    body = rewrite(body, Substitution({axis: resized}))
                return For(resized, rewrite(body, rewriter), parallel)
            case While(condition, body):
                return While(rewriter.expr(condition), rewrite(body, rewriter))
            case If(condition, then, otherwise):
                return If(rewriter.expr(condition), rewrite(then, rewriter), rewrite(otherwise, rewriter))
            case Outlined(name, body):
                return Outlined(name, rewrite(body, rewriter))
            case Let(axis, size):
                return Let(axis, rewriter.size(size))
            case Declare(local, value) | Assign(local, value):
                return type(stmt)(local, rewriter.stored(value, local.dtype))
            case Allocate(buffer):
                return Allocate(_rewritten_target(buffer[[0] * buffer.rank], rewriter).buffer)
            case Store(target, value):
                place = _rewritten_target(target, rewriter)
                return Store(place, rewriter.stored(value, place.dtype))
            case Prefetch(target):
                return Prefetch(_rewritten_target(target, rewriter))
            case Threads(axis, body):
                return Threads(axis, rewrite(body, rewriter))
            case BlockProgram(warps, stages, body, starts_early):
                return BlockProgram(warps, stages, rewrite(body, rewriter), starts_early)
            case Barrier():
                return stmt
            case Instruction(name, dtype, writes, reads, values, width):
                written, read = (tuple(_rewritten_target(x, rewriter) for x in places) for places in (writes, reads))
                return Instruction(name, dtype, written, read, tuple(map(rewriter.expr, values)), width)

    return tuple(map(one, block))


def without(block: Block, is_dropped: Callable[[Stmt], bool]) -> Block:
    """The block without the statements that `is_dropped` selects, at any depth."""

    def one(stmt: Stmt) -> Stmt:
        match stmt:
            case For() | While() | Outlined() | Threads():
                return replace(stmt, body=without(stmt.body, is_dropped))
            case If(condition, then, otherwise):
                return If(condition, without(then, is_dropped), without(otherwise, is_dropped))
        return stmt

    return tuple(one(stmt) for stmt in block if not is_dropped(stmt))


def _rewritten_target(target: Load, rewriter: Rewriter) -> Load:
    moved = rewriter.expr(target)
    assert isinstance(moved, Load), f"{target} is written to, but became {moved}"
    return moved


def least_steps(block: Block, known: Mapping[Var, int]) -> int:
    """A lower bound on the points that the block's loops visit, when the `known` variables have these values."""

    def steps(stmt: Stmt) -> int:
        match stmt:
            case Compute():
                return math.prod(least_at(axis.extent, known) for axis in stmt.all_axes)
            case For(axis, body):
                return least_at(axis.extent, known) * max(least_steps(body, known), 1)
        return 0

    return sum(map(steps, block))
