"""Keeps float32 where a definition would round a computed value to float16. The same holds for bfloat16.

An operator computes in float32 and narrows its results, as the model's types say. Done after every node, that makes a
square overflow from 256 on, and loses an angle's last digits before its sine is taken. So a float16 buffer that holds
a computed value is made **wide**: it becomes float32. One that only holds copies of float16 data stays narrow, and a
`Rounding`, which is a Cast of the model's own, still rounds.
"""

from collections.abc import Iterable, Set
from dataclasses import replace

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Cast, Check, Expr, Guard, Load, Rounding, Select, cast, check, guard, select
from compiler.ir.loops import Compute, Store, statements
from compiler.ir.steps import Definition, rewrite_steps, stages
from compiler.ir.traverse import Rewriter


def as_wide(buffer: Buffer, suffix: str = "") -> Buffer:
    return replace(buffer, name=buffer.name + suffix, dtype=DType.FLOAT32)


def widened(definition: Definition, wide_params: Iterable[Buffer] = ()) -> Definition:
    """The definition with these parameters, and every buffer that holds a computed value, in float32."""
    stmts = (stmt for stage in stages(definition.steps) for stmt in statements(stage.body))
    stores = [stmt for stmt in stmts if isinstance(stmt, Compute | Store) and stmt.target.dtype.is_half]
    wide = set(wide_params)
    while more := {x.target.buffer for x in stores if x.target.buffer not in wide and _is_wide(x.value, wide)}:
        wide |= more  # A loop's state may be narrow at first, and wide from the second trip on.
    if not wide:
        return definition
    params = tuple(as_wide(x) if x in wide else x for x in definition.params)
    results = tuple(as_wide(x) if x in wide else x for x in definition.results)
    return Definition(params, results, rewrite_steps(definition.steps, _Widening(wide)), definition.constants)


def _is_wide(value: Expr, wide: Set[Buffer]) -> bool:
    """Whether rounding this expression to its own type of 16 bits could lose digits or range."""
    match value:
        case Load(buffer):
            return buffer in wide
        case Cast(inner) if not isinstance(value, Rounding):
            return inner.dtype.bytes > 1
        case Select(_, then, otherwise) | Guard(_, then, otherwise):
            return _is_wide(then, wide) or _is_wide(otherwise, wide)
        case Check(_, inner):
            return _is_wide(inner, wide)
    return False


class _Widening(Rewriter):
    def __init__(self, wide: Set[Buffer]) -> None:
        super().__init__()
        self._wide = wide

    def expr(self, node: Expr) -> Expr:
        if not (node.dtype.is_half and _is_wide(node, self._wide)):
            return super().expr(node)
        match node:
            case Load(buffer, indices):
                return Load(as_wide(buffer), tuple(map(self.size, indices)))
            case Select(condition, then, otherwise) | Guard(condition, then, otherwise):
                choose = select if isinstance(node, Select) else guard
                return choose(self.expr(condition), *(self.stored(x, DType.FLOAT32) for x in (then, otherwise)))
            case Check(condition, inner, message):
                return check(self.expr(condition), self.expr(inner), message)
        assert isinstance(node, Cast)
        return self.stored(node.value, DType.FLOAT32)

    def stored(self, value: Expr, dtype: DType) -> Expr:
        return cast(self.expr(value), dtype)
