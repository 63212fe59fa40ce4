"""Triton's schedule of a group of reductions, such as a norm or a softmax. A block holds a few whole rows in its
registers, so it reads each element once. Its sums are trees, whose error does not grow with the length of a row."""

from dataclasses import dataclass

from compiler.ir.dtypes import DType
from compiler.ir.expr import Expr, select
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, ceil_divide, largest, typical
from compiler.ir.traverse import Rewriter, find
from compiler.lower.fusion.rows import row_formula
from compiler.schedule.common.config import Config, Declined, Offers
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.triton.program import Span, block_program, covering, on_tile, require_printable
from compiler.spec import Precision
from compiler.target import GpuTarget

_MOST_PER_THREAD = 32  # A thread holds several values for each of its elements, and has 255 registers.
_BEST_PER_THREAD = 8  # With this many elements, a thread's loads of 16 bits take 16 bytes at once.


@dataclass(frozen=True)
class TritonRows(Config[GpuBuilder]):
    rows: int
    warps: int

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        formula = stage.group and row_formula(stage.group)
        assert formula
        i, j = Axis("m", self.rows), Axis("n", covering(formula.column.extent, 2))
        with s.tasks("at", [ceil_divide(formula.row.extent, self.rows)]) as (block,), block_program(s, self.warps) as t:
            rows, columns = Span((formula.row,), i, block * self.rows), Span((formula.column,), j)

            def reduced(node: Expr) -> Expr:
                if not isinstance(node, Reduce):
                    return node
                terms = select(columns.is_inside, on_tile(node.body, {}, rows, columns), node.identity[0])
                return t.new("reduced", [i], Reduce(node.op, (j,), terms))

            spans = (rows, columns) if formula.column in formula.target.variables else (rows,)
            t.store(formula.target, Rewriter(reduced).expr(formula.value), {}, *spans)

    def describe(self, stage: LoopFunction) -> str:
        assert stage.group
        rows = "a row" if self.rows == 1 else f"{self.rows} rows"
        return f"{len(stage.group.body)} stages in Triton, with {rows} in the registers of {self.warps} warps."


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[TritonRows]:
    if not (stage.group and all(isinstance(stmt, Compute) for stmt in stage.group.body)):
        return
    if not (formula := row_formula(stage.group)):
        raise Declined("Triton takes a group only if each stage has a number for each row, or for each column")
    if any(total.dtype != DType.FLOAT32 for total in find(formula.value, Reduce)):
        raise Declined("our Triton kernels reduce only float32")
    require_printable(stage)
    length, count = covering(formula.column.extent, 2), max(typical(formula.row.extent), 1)
    if length > (most := _MOST_PER_THREAD * target.attrs.max_threads):
        longest = largest(formula.column.extent)
        raise Declined(f"Triton holds a row of up to {most} elements in registers, and these may have {longest}")
    for warps in (x for x in (1, 2, 4, 8) if x * target.warp <= target.attrs.max_threads):
        for rows in (1 << n for n in range(9) if 1 << n <= covering(formula.row.extent, 1)):
            each = rows * length / (warps * target.warp)
            if each <= _MOST_PER_THREAD and (each >= 1 or warps == 1):
                idle = max(target.attrs.multiprocessors / -(-count // rows), 1)
                misfit = max(each / _BEST_PER_THREAD, _BEST_PER_THREAD / each)
                yield idle * misfit + abs(warps - 4) / 8, TritonRows(rows, warps)
