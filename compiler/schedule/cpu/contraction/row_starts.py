"""A table of where each row of a contraction's first factor starts, for rows that lie unevenly in memory.

A convolution's row is a pixel, and its offset follows from the row's number only by dividing that by the image's width
and height. Those divisions take longer than a short tile does. So a task divides once, and then counts:

    x, y = first % width, first // width
    for each row of the task:
        starts[row] = y * stride + x
        x += 1, and carry into y
"""

from dataclasses import dataclass
from typing import Self

from compiler.ir import sizes
from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, Load, equal, index, trusted_index
from compiler.ir.offsets import point
from compiler.ir.sizes import Axis, Size, Var
from compiler.ir.traverse import find, on_loads
from compiler.lower.contraction import Contraction


@dataclass(frozen=True)
class RowStarts:
    """`table` has the part of the `load`'s offset that the row axes give, for the rows from `first` on."""

    load: Load
    of_row: Size
    table: Buffer
    first: Size

    @classmethod
    def write(cls, s: Builder, c: Contraction, first: Size, count: Size) -> Self | None:
        """Fills a table for `count` rows. It gives None if they need none, or have no start apart from the terms."""
        loads = [load for load in find(c.a, Load) if is_uneven(c, load)]
        if len(loads) != 1 or (load := loads[0]).children or load.buffer.rank != 1:
            return None
        of_row = load.offset - sizes.substitute(load.offset, dict.fromkeys(c.rows, 0))
        if not sizes.variables(of_row).isdisjoint((*c.batch, *c.reduction.axes)) or not sizes.never_negative(of_row):
            return None
        table = s.allocate("starts", DType.INT64, [sizes.largest(count)])
        counters = {axis: s.local("along", index(at)) for axis, at in point(c.rows, first).items()}
        at: dict[Var, Size] = {axis: trusted_index(counters[axis], axis.extent) for axis in c.rows}

        def count_up(axes: tuple[Axis, ...]) -> None:
            counter = counters[axes[-1]]
            s.assign(counter, counter + 1)
            if axes[:-1]:
                with s.when(equal(counter, index(axes[-1].extent))):
                    s.assign(counter, 0)
                    count_up(axes[:-1])

        with s.loop("line", count) as line:
            s.store(table[line], index(sizes.substitute(of_row, at)))
            count_up(c.rows)
        return cls(load, of_row, table, first)

    def applied(self, factor: Expr, row: Size) -> Expr:
        """The factor, reading at the start that the table has for this row."""
        start = trusted_index(self.table[row - self.first], self.load.buffer.size)
        read = self.load.buffer
        return on_loads(lambda x: read[x.offset - self.of_row + start] if x.buffer is read else x).expr(factor)


def is_uneven(c: Contraction, load: Load) -> bool:
    """Whether the distance between the load's elements for two neighbouring rows varies."""
    row = Axis("row", c.m)
    return sizes.stride(sizes.recombine(sizes.substitute(load.offset, point(c.rows, row))), row) is None
