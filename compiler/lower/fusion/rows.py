"""Reads a `Group` of reductions as one formula for the element at a row and a column.

    top[r] = max(x[r, k])
    y[r, j] = x[r, j] - top[r]          is          y[row, column] = x[row, column] - max_over(column: x[row, column])

Every reduction in the formula runs over the column axis itself. So an expression inside a reduction is the same node as
that expression outside it, which shows that a norm divides a value by a sum in which the value is a term.
"""

from dataclasses import dataclass
from functools import lru_cache

from compiler.ir.expr import Buffer, Expr, Load
from compiler.ir.loops import Compute, Group
from compiler.ir.offsets import point
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, product
from compiler.ir.traverse import find, replace, replace_all, substitute
from compiler.lower.axes import value_at_offset


@dataclass(frozen=True)
class RowFormula:
    """`target` has no column if the group gives one number for each row. To substitute for the column in `value`,
    first take its reductions out."""

    row: Axis
    column: Axis
    target: Load
    value: Expr


@lru_cache(maxsize=1 << 8)
def row_formula(group: Group) -> RowFormula | None:
    """It is None unless each stage gives a number for each row or for each column, and reads only its own column."""
    stages = [stmt for stmt in group.body if isinstance(stmt, Compute)]
    lengths = {product(stage.reduction.shape) for stage in stages if stage.reduction is not None}
    if len(stages) != len(group.body) or len(lengths) != 1:
        return None
    row, column = Axis("row", group.rows), Axis("column", lengths.pop())
    known: dict[Buffer, tuple[Size, Expr]] = {}
    for stage in stages:
        has_columns = stage.reduction is None and stage.output.size == row.extent * column.extent
        if not (has_columns or stage.output.size == row.extent):
            return None
        offset = row.index * column.extent + column.index if has_columns else row.index
        value = value_at_offset(stage, offset)
        for total in find(value, Reduce):
            if not isinstance(total.op, str):
                return None
            along = Reduce(total.op, (column,), substitute(total.body, point(total.axes, column.index)))
            value = replace(value, total, along)
        earlier = [load for load in find(value, Load) if load.buffer in known]
        if any(load.offset != known[load.buffer][0] for load in earlier):
            return None
        known[stage.output] = offset, replace_all(value, {load: known[load.buffer][1] for load in earlier})
    offset, value = known[stages[-1].output]
    return RowFormula(row, column, stages[-1].output[offset], value)
