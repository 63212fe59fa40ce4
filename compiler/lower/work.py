"""How much work a loop function does, at typical sizes."""

from collections.abc import Iterable

from compiler.ir import loops, sizes
from compiler.ir.expr import Apply, Buffer, Expr
from compiler.ir.traverse import find, replace_all
from compiler.lower.algorithms.transforms import Shortcut


def flops(block: loops.Block) -> int:
    """A primitive or an instruction counts as one, whatever its type. The body of a `while` counts once."""
    return sum(map(_flops, block))


def bytes_of(buffers: Iterable[Buffer]) -> int:
    return sum(max(sizes.typical(buffer.size), 0) * buffer.dtype.bytes for buffer in buffers)


def tasks_of(kernel: loops.LoopFunction) -> int:
    return max(sizes.typical(kernel.task_loop.axis.extent), 1) if kernel.task_loop else 1


def _flops(stmt: loops.Stmt) -> int:
    match stmt:
        case loops.Compute(_, _, value):
            summed = 0 if stmt.reduction is None else _primitives(stmt.reduction)
            once = (_primitives(value) - summed) * sizes.typical(sizes.product(stmt.shape))
            return once if stmt.reduction is None else once + (summed + 1) * stmt.steps
        case loops.For(axis, body) | loops.Threads(axis, body):
            return max(sizes.typical(axis.extent), 0) * flops(body)
        case loops.While(_, body) | loops.Outlined(_, body) | loops.Group(_, body):
            return flops(body)
        case loops.If(_, then, otherwise):
            return max(flops(then), flops(otherwise))
        case loops.Declare(_, value) | loops.Assign(_, value) | loops.Store(_, value):
            return _primitives(value)
        case loops.Instruction(values=values):
            return 1 + sum(map(_primitives, values))
    return 0


def _primitives(value: Expr) -> int:
    """The plain sum behind a shortcut is seldom computed, and does not count."""
    taken = replace_all(value, {each: each.fast for each in find(value, Shortcut)})
    return len(find(taken, Apply))
