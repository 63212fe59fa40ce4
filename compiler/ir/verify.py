"""Checks the IR's invariants between passes. A failure is a bug of ours, and names the pass that caused it."""

from collections.abc import Iterator

from compiler.errors import CompilerBug
from compiler.ir import loops
from compiler.ir.expr import Apply, Buffer, Expr, Guard, Load, Local, Scope, index
from compiler.ir.graph import Function
from compiler.ir.loops import Block, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, product
from compiler.ir.steps import Definition, all_steps, reads, writes
from compiler.ir.traverse import find, walk


def verify(item: Function | Definition | LoopFunction, after: str) -> None:
    match item:
        case Function():
            faults = _function_faults(item)
        case Definition():
            faults = _definition_faults(item)
        case LoopFunction():
            faults = _loop_function_faults(item)
    if fault := next(faults, None):
        raise CompilerBug(f"The IR is broken after the pass {after!r}: {fault}.")


def verify_device_kernel(kernel: LoopFunction, max_threads: int, shared_bytes: int) -> None:
    """Checks the rules that a device's kernel must follow, beyond those of any loop function."""
    if fault := next(_device_kernel_faults(kernel, max_threads, shared_bytes), None):
        raise CompilerBug(f"The IR is broken after the pass 'schedule': in {kernel.name}, {fault}.")


def _function_faults(function: Function) -> Iterator[str]:
    defined: dict[tuple[str, str], Buffer] = {}

    def undefined(buffers: tuple[Buffer, ...]) -> list[str]:
        return [x.name for x in buffers if defined.get((x.name, x.device)) != x]

    def define(buffers: tuple[Buffer, ...]) -> Iterator[str]:
        for buffer in buffers:
            if (buffer.name, buffer.device) in defined:
                yield f"{buffer.name!r} is defined twice"
            defined[buffer.name, buffer.device] = buffer

    yield from define((*function.inputs, *function.constants))
    for buffer, data in function.constants.items():
        if (data.dtype, data.shape) != (buffer.dtype.numpy, buffer.shape):
            yield f"the constant {buffer.name!r} is {buffer.type}, but its data is {data.dtype}{list(data.shape)}"
    for call in function.calls:
        yield from (f"{call.op} reads {name!r}, which is not defined" for name in undefined(call.reads))
        own = call.definition
        if [b.type for b in call.given + call.results] != [b.type for b in own.params + own.results]:
            yield f"the types of the {call.op} that gives {call.results[0].name!r} are not those of its definition"
        yield from define(call.results)
    yield from (f"the output {name!r} is not defined" for name in undefined(function.outputs))


def _definition_faults(definition: Definition) -> Iterator[str]:
    written = {*definition.params, *definition.constants}
    for step in all_steps(definition.steps):
        yield from (f"{b.name!r} is read before it is written" for b in reads(step) if b not in written)
        written.update(writes(step))
        if isinstance(step, LoopFunction):
            yield from _loop_function_faults(step)
    yield from (f"the result {b.name!r} is never written" for b in definition.results if b not in written)


def _loop_function_faults(function: LoopFunction) -> Iterator[str]:
    if (compute := function.compute) and product(compute.shape) != compute.output.size:
        yield f"the stage that gives {compute.output.name!r} does not cover it"
    stmts = list(loops.statements(function.body))
    if any(isinstance(stmt, loops.For) and stmt.parallel and (stmt,) != function.body for stmt in stmts):
        yield f"{function.name} has a parallel loop that is not its whole body"
    yield from (f"in {function.name}, {fault}" for fault in _block_faults(function.body, set(), set(function.outputs)))


def _device_kernel_faults(kernel: LoopFunction, max_threads: int, shared_bytes: int) -> Iterator[str]:
    match kernel.task_loop.body if kernel.task_loop else kernel.body:
        case (*before, loops.BlockProgram()) if all(isinstance(x, loops.Let) for x in before):
            return
        case (*before, loops.Threads(axis, body)) if all(isinstance(x, loops.Let | loops.Allocate) for x in before):
            pass
        case _:
            yield "a block is not its indices, its shared memory and then its threads"
            return
    if not isinstance(axis.extent, int) or not 0 < axis.extent <= max_threads:
        yield f"a block has {axis.extent} threads, and may have {max_threads}"
    if (used := loops.shared_bytes(x.buffer for x in before if isinstance(x, loops.Allocate))) > shared_bytes:
        yield f"a block shares {used} bytes, and may share {shared_bytes}"
    if any(isinstance(x, loops.Allocate) and x.buffer.scope != Scope.SHARED for x in before):
        yield "a block allocates memory that is not shared"
    kinds = {type(stmt) for stmt in loops.statements(body)}
    yield from (f"a thread has a {x.__name__}" for x in (loops.Compute, loops.Prefetch, loops.Threads) if x in kinds)
    if loops.While in kinds and kinds & {loops.Barrier, loops.Instruction}:
        yield "threads that work together have a while loop, which a fault could make endless"
    yield from (f"{node} is a vector" for node in walk(*loops.expressions(body)) if node.lanes > 1)
    yield from _divergent_barriers(body, {axis})


def _divergent_barriers(block: Block, varying: set[Axis]) -> Iterator[str]:
    def varies(value: Expr) -> bool:
        return bool(value.variables & varying or find(value, Load) or find(value, Local))

    for stmt in block:
        match stmt:
            case loops.Let(axis, size) if varies(index(size)):
                varying = varying | {axis}
            case loops.For() | loops.If() if any(isinstance(x, loops.Barrier) for x in loops.statements((stmt,))):
                if varies(control := next(loops.expressions((stmt,)))):
                    yield f"a barrier depends on {control}, which may differ between threads"
                for inner in [stmt.body] if isinstance(stmt, loops.For) else [stmt.then, stmt.otherwise]:
                    yield from _divergent_barriers(inner, varying)
            case loops.Outlined(_, body):
                yield from _divergent_barriers(body, varying)


def _block_faults(block: Block, scope: set[Axis | Local], writable: set[Buffer]) -> Iterator[str]:
    scope, writable = set(scope), set(writable)
    for stmt in block:
        match stmt:
            case loops.Compute(target, _, value) | loops.Store(target, value):
                inner = scope.union(stmt.axes) if isinstance(stmt, loops.Compute) else scope
                yield from _expr_faults(target, inner)
                yield from _expr_faults(value, inner)
                if target.buffer not in writable:
                    yield f"{target.buffer.name!r} is written, but is no output"
                if target.dtype != value.dtype:
                    yield f"{target} is {target.dtype}, but is given {value.dtype}"
                if len(find(value, Reduce)) > (1 if isinstance(stmt, loops.Compute) else 0):
                    yield f"{target} is given too many reductions"
            case loops.For(axis, body) | loops.Threads(axis, body):
                yield from _expr_faults(index(axis.extent), scope)
                yield from [f"the loop over {axis} is inside itself"] if axis in scope else []
                yield from _block_faults(body, scope | {axis}, writable)
            case loops.Group(_, body):
                results = (each.output for each in loops.statements(body) if isinstance(each, loops.Compute))
                yield from _block_faults(body, scope, writable | {y for y in results if y.scope == Scope.LOCAL})
            case loops.While(condition, body):
                yield from [*_expr_faults(condition, scope), *_block_faults(body, scope, writable)]
            case loops.If(condition, then, otherwise):
                yield from [*_expr_faults(condition, scope), *_block_faults(then, scope, writable)]
                yield from _block_faults(otherwise, scope, writable)
            case loops.Outlined(_, body) | loops.BlockProgram(_, _, body):
                yield from _block_faults(body, {each for each in scope if isinstance(each, Axis)}, writable)
            case loops.Let(axis, size):
                yield from _expr_faults(index(size), scope)
                scope.add(axis)
            case loops.Declare(local, value) | loops.Assign(local, value):
                yield from _expr_faults(value, scope)
                if (local.dtype, local.lanes) != (value.dtype, value.lanes):
                    yield f"{local} is given a value of another type"
                scope.add(local)
            case loops.Allocate(buffer):
                writable.add(buffer)
            case loops.Prefetch() | loops.Instruction():
                yield from (fault for each in loops.expressions((stmt,)) for fault in _expr_faults(each, scope))
                written = stmt.writes if isinstance(stmt, loops.Instruction) else ()
                for buffer in (x.buffer for x in written if x.buffer not in writable):
                    yield f"{buffer.name!r} is written, but is no output"


def _expr_faults(expr: Expr, scope: set[Axis | Local]) -> Iterator[str]:
    for axis in (var for var in expr.variables if isinstance(var, Axis) and var not in scope):
        yield f"{axis} is used outside its loop"
    for node in walk(expr):
        if isinstance(node, Local) and node not in scope:
            yield f"{node} is used where it is not declared"
        if isinstance(node, Apply) and len({arg.dtype for arg in node.args}) > 1:
            yield f"{node} mixes types"
        if isinstance(node, Guard) and any(find(branch, Reduce) for branch in (node.then, node.otherwise)):
            yield f"{node} guards a reduction, which is computed either way"
        if isinstance(node, Reduce) and any(isinstance(v, Axis) for a in node.axes for v in index(a.extent).variables):
            yield f"the extent of {node} depends on a loop"
