"""The schedule of plain loops: a thread for each task.

An operator cuts its tasks for a few cores, so two kinds of nest are cut further:

    for i: y[i] = x[i]                         A leading nest that fills a result is a kernel of its own.
    for j: for c: y[at[j], c] += new[j, c]     Updates that differ in `c` never meet, so each `c` is a task.
"""

from dataclasses import dataclass, replace
from itertools import takewhile

from compiler.ir import loops, sizes
from compiler.ir.expr import Buffer, Load
from compiler.ir.loops import Allocate, Block, Compute, For, If, Let, LoopFunction, Stmt, Store
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Axis, Dim, Size, Var, ceil_divide, product
from compiler.ir.traverse import on_loads, walk
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.gpu.builder import GpuBuilder, block_size
from compiler.spec import Precision
from compiler.target import GpuTarget

_THREADS = 64  # Tasks are few and long, and small blocks spread them over more of the device.
_MOST_PRIVATE_BYTES = 256
_WORKSPACE_BYTES = 64 << 20  # If the arrays would take more, a thread takes several tasks in turn.


@dataclass(frozen=True)
class ThreadPerTask(Config[GpuBuilder]):
    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        s.avoided |= {stmt.axis.name for stmt in loops.statements(stage.body) if isinstance(stmt, For | Let)}
        fill, axes, body = _tasks_of(stage)
        s.before += [fill] if fill else []
        if axes:
            _thread_per_task(s, axes, body)

    def describe(self, stage: LoopFunction) -> str:
        tasks = product(axis.extent for axis in _tasks_of(stage)[1])
        who = "One thread runs" if tasks == 1 else f"A thread for each of {tasks} tasks runs"
        return f"{who} plain loops, as the operator defines them."


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[ThreadPerTask]:
    if not (stage.compute or stage.group):
        yield 0, ThreadPerTask()


def _tasks_of(stage: LoopFunction) -> tuple[Compute | None, tuple[Axis, ...], Block]:
    """The leading nest that fills a result, if any, and then the axes and the body of the tasks that are left."""
    loop = stage.task_loop or For(Axis("task", 1), stage.body)
    lets = tuple(takewhile(lambda stmt: isinstance(stmt, Let), loop.body))
    rest = loop.body[len(lets) :]
    fill = _as_compute(rest[0], loop.axis, lets) if rest else None
    if fill and not rest[1:]:
        return fill, (), ()
    columns, rest = _without_columns(rest[1:] if fill else rest)
    return fill, (loop.axis, *columns), lets + rest


def _thread_per_task(s: GpuBuilder, axes: tuple[Axis, ...], body: Block) -> None:
    shape = [axis.extent for axis in axes]
    tasks = product(shape)
    allocated = [stmt.buffer for stmt in loops.statements(body) if isinstance(stmt, Allocate)]
    large = [buffer for buffer in allocated if buffer.type.max_bytes > _MOST_PRIVATE_BYTES]
    each = sum(max(sizes.typical(_length(x)), 1) * x.dtype.bytes for x in large)
    most = max(_WORKSPACE_BYTES // each, 1) if large else 1
    workers = sizes.least(tasks, most) if large else tasks
    threads = min(block_size(s.target, workers), _THREADS)
    with (
        s.tasks("block", [ceil_divide(workers, threads)]) as (block,),
        s.threads(threads) as thread,
        s.if_below("worker", block * threads + thread, workers) as worker,
        s.loop("turn", 1 if workers == tasks else ceil_divide(tasks - worker, most)) as turn,
    ):
        indices = unflatten(s.let("number", turn * most + worker, tasks), shape)
        s.add(*(Let(axis, index) for axis, index in zip(axes, indices) if axis.extent != 1))
        s.add(*_in_workspaces(s, body, large, worker, workers))


def _length(array: Buffer) -> Size:
    return array.size if array.type.is_open else array.type.max_bytes // array.dtype.bytes


def _in_workspaces(s: GpuBuilder, body: Block, large: list[Buffer], worker: Size, workers: Size) -> Block:
    """Moves the `large` arrays to the arena, interleaved so that threads which keep in step read neighbours."""
    spaces = {x: s.workspace("arrays", x.dtype, (_length(x), workers)) for x in large}
    body = loops.without(body, lambda stmt: isinstance(stmt, Allocate) and stmt.buffer in spaces)
    return loops.rewrite(body, on_loads(lambda x: spaces[x.buffer][x.offset, worker] if x.buffer in spaces else x))


def _nest(stmt: Stmt) -> tuple[list[For | If], Store] | None:
    """Matches loops and tests around a single store, which reads no other element of the buffer that it writes."""
    around: list[For | If] = []
    inner = stmt
    while True:
        match inner:
            case For(axis, (only,)) if all(isinstance(x, Dim | sizes.Binary) for x in sizes.atoms(axis.extent)):
                around.append(inner)
            case If(_, (only,), ()):
                around.append(inner)
            case Store(target):
                own = {
                    x for x in walk(*loops.expressions((stmt,))) if isinstance(x, Load) and x.buffer is target.buffer
                }
                return (around, inner) if own == {target} else None
            case _:
                return None
        inner = only


def _as_compute(stmt: Stmt, task: Axis, lets: Block) -> Compute | None:
    """The nest of all the tasks together as one `Compute`, provided that it writes no element twice."""
    around, store = _nest(stmt) or ([], None)
    axes = [task, *(each.axis for each in around if isinstance(each, For))]
    if not store or not around or len(axes) <= len(around) or store.target in walk(store.value):
        return None
    named: dict[Var, Size] = {}
    for let in lets:
        assert isinstance(let, Let)
        named[let.axis] = sizes.substitute(let.value, named)
    compute = Compute(store.target, (), store.value).over(axes, named)
    reach: Size = 0
    for axis in reversed([axis for axis in axes if axis.extent != 1]):
        step = sizes.stride(compute.target.offset, axis)
        if step is None or not sizes.never_negative(step - 1 - reach):
            return None
        reach += step * (axis.extent - 1)
    return compute


def _without_columns(body: Block) -> tuple[tuple[Axis, ...], Block]:
    """Takes out of a lone nest the inner loops that never write the same element. Gives their axes, and the rest."""
    if len(body) != 1 or not (nest := _nest(body[0])):
        return (), body
    around, store = nest
    columns: tuple[Axis, ...] = ()
    while around and isinstance(innermost := around[-1], For):
        wider = (innermost.axis, *columns)
        shape = [axis.extent for axis in wider]
        if store.target.offset % product(shape) != flatten(wider, shape):
            break
        columns, around = wider, around[:-1]
    rest: Block = (store,)
    for each in reversed(around):
        rest = (replace(each, body=rest) if isinstance(each, For) else replace(each, then=rest),)
    return columns, rest
