"""The schedule of a chain: a task takes a block of lines through each of its stages in turn."""

from math import lcm

from compiler.ir import sizes
from compiler.ir.expr import Expr, Load
from compiler.ir.loops import Allocate, Block, Compute, For, rewrite
from compiler.ir.sizes import ceil_divide, typical
from compiler.ir.traverse import on_loads
from compiler.lower.schedule.contraction import Contraction
from compiler.lower.schedule.product import point, recognise
from compiler.lower.schedule.scheduler import Scheduler
from compiler.lower.schedule.summation import part
from compiler.lower.schedule.sweep import one_row

_MOST_ROWS = 48


def chain(s: Scheduler, body: Block) -> str:
    links = [stmt.buffer for stmt in body if isinstance(stmt, Allocate)]
    products = {stmt: Contraction(s, recognise(stmt), is_chained=True) for stmt in body if isinstance(stmt, Compute)}
    last = list(products.values())[-1].p
    lengths = {link: link.size // last.lines for link in links}

    unit = lcm(*(each.tiles.rows for each in products.values()))
    line_bytes = sum(typical(length) * link.dtype.bytes for link, length in lengths.items())
    wanted = min(max(s.target.attrs.l2_bytes * 5 // 8 // max(line_bytes, 1), unit), max(_MOST_ROWS, unit))
    units = -(-typical(last.height) // unit)
    rows = unit * -(-units // -(-units // (wanted // unit)))

    with s.tasks("at", [last.batches, ceil_divide(last.height, rows)]) as (batch, block):
        first_line = batch * last.height + block * rows
        own = {link: s.allocate("block", link.dtype, [rows * length]) for link, length in lengths.items()}
        with s.capture() as stages:
            for stmt in body:
                if isinstance(stmt, Compute):
                    products[stmt].whole_rows(point(products[stmt].p.batch, batch), block, rows)
                elif isinstance(stmt, For):
                    with s.loop("line", part(last.height, block * rows, rows)) as line:
                        one_row(s, stmt, first_line + line)

        def moved(load: Load) -> Expr:
            if load.buffer not in own:
                return load
            return own[load.buffer][sizes.recombine(load.offset - first_line * lengths[load.buffer])]

        s.add(*rewrite(tuple(stages), on_loads(moved)))
    accounts = [products[x].account if x in products else "Stages along each row." for x in body[len(links) :]]
    return f"A chain, {rows} rows at a time, which stores only its last result. {' '.join(accounts)}"
