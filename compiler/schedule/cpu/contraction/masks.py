"""Finds the tiles of a contraction whose sums its epilogue would throw away, as a causal mask does half of them.

    y[m, n] = select(n <= m + past, sum(...), -inf)

Where such a test fails for a tile's first column in each of its rows, it fails for the whole tile.
"""

from collections.abc import Iterator, Mapping

from compiler.ir import sizes
from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import FALSE, TRUE, Apply, Cast, Expr, Index, NonNegative, Select
from compiler.ir.guards import all_of
from compiler.ir.offsets import point
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, Var
from compiler.ir.traverse import find, replace, substitute
from compiler.lower.contraction import Contraction


def is_visible(s: Builder, c: Contraction, batch: Mapping[Var, Size], row: Size, rows: Size, column: Size) -> Expr:
    """Writes the test of whether any sum may count, in so many `rows` from `row` on, and from `column` on."""
    if (test := _mask(c)) is TRUE:
        return TRUE
    found = s.local("is_visible", FALSE)
    with s.loop("line", rows) as line:
        s.assign(found, found | substitute(test, {**batch, **point(c.rows, row + line), c.column: column}))
    return found


def _mask(c: Contraction) -> Expr:
    """A condition without which the sum is not used, and which stays false along the columns once it has failed."""
    value = c.compute.value
    # A choice under a guard is left alone, since its condition may load what only that guard makes safe.
    for choice in _unguarded_choices(value):
        if not find(choice.condition, Reduce) and not find(replace(value, choice, choice.otherwise), Reduce):
            return all_of(test for test in _conjuncts(choice.condition) if _ends_along(test, c.column))
    return TRUE


def _unguarded_choices(value: Expr) -> Iterator[Select]:
    """The choices on the way from the result down to the sum."""
    while isinstance(value, Select | Apply | Cast):
        if isinstance(value, Select):
            yield value
        value = next((part for part in value.parts[0] if find(part, Reduce)), FALSE)


def _conjuncts(condition: Expr) -> list[Expr]:
    is_and = isinstance(condition, Apply) and condition.op == "and"
    return [test for part in condition.parts[0] for test in _conjuncts(part)] if is_and else [condition]


def _ends_along(test: Expr, column: Axis) -> bool:
    match test:
        case NonNegative(size):
            return sizes.stride(size, column) == -1
        case Apply("less" | "at_most", (Index(size) | Cast(Index(size), DType.INT32), limit)):
            return size is column and column not in limit.variables
    return False
