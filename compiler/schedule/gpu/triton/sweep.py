"""Triton's schedule of a large stage whose operands lie as its result does: elementwise work, a pool, a depthwise
convolution, or the sum of a product's splits. Such a stage waits for memory, and Triton moves 16 bytes at once.

A tile's columns run along the innermost axis, and its rows along all the others. Each thread sums its own results.
"""

import math
from dataclasses import dataclass
from itertools import product

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Expr, Load, apply
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, ceil_divide, extents, largest, typical
from compiler.ir.traverse import find, replace, substitute
from compiler.schedule.common.builder import is_constant
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.triton.program import Span, Tiles, block_program, covering, on_tile, require_printable
from compiler.spec import Precision
from compiler.target import GpuTarget

FEWEST_RESULTS = 1 << 14
"""A smaller stage is as fast in our own kernels, which take a small part of the time to build."""

_MOST_TERMS = 64
_MOST_UNROLLED = 16  # The loads of this many terms are under way at once.
_WARPS = 4
_LINE = 64  # This many elements of 16 bits fill a cache line.


@dataclass(frozen=True)
class TritonSweep(Config[GpuBuilder]):
    rows: int
    columns: int
    warps: int

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        assert stage.compute
        compute = s.pack_for_vectors(stage.compute, False)
        *outer, inner = compute.axes
        i, j = Axis("m", self.rows), Axis("n", self.columns)
        grid = [ceil_divide(sizes.product(extents(outer)), self.rows), ceil_divide(inner.extent, self.columns)]
        s.avoided |= {"m", "n"}
        with s.tasks("at", grid) as (down, across), block_program(s, self.warps) as t:
            spans = Span(tuple(outer), i, down * self.rows), Span((inner,), j, across * self.columns)
            value = compute.value
            if compute.reduction is not None:
                value = replace(value, compute.reduction, _reduced(t, compute.reduction, spans))
            t.store(compute.target, value, {}, *spans)

    def describe(self, stage: LoopFunction) -> str:
        return f"A sweep in Triton, in blocks of {self.rows}x{self.columns} results with {self.warps} warps."


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[TritonSweep]:
    if not ((compute := stage.compute) and _is_sweep(compute)):
        return
    require_printable(stage)
    *outer, inner = compute.shape
    m, n = max(typical(sizes.product(outer)), 1), max(typical(inner), 1)
    warps = min(_WARPS, target.attrs.max_threads // target.warp)
    best = min(max(m * n / target.busy_threads, 2), 8)
    for each, columns in product((1, 2, 4, 8, 16), (1 << bits for bits in range(12))):
        rows = each * warps * target.warp // columns
        is_least = (each, columns) == (1, warps * target.warp)
        if is_least or (1 <= rows <= covering(sizes.product(outer), 1) and columns <= covering(inner, 1)):
            waste = math.ceil(m / rows) * rows * math.ceil(n / columns) * columns / (m * n)
            misfit = abs(math.log2(each / best)) + abs(math.log2(columns / _LINE)) / 4
            yield waste * (1 + misfit / 4), TritonSweep(rows, columns, warps)


def _is_sweep(compute: Compute) -> bool:
    if not compute.axes or typical(sizes.product(compute.shape)) < FEWEST_RESULTS:
        return False
    if (reduction := compute.reduction) is not None:
        is_fixed = all(isinstance(extent, int) for extent in reduction.shape)
        is_plain = isinstance(reduction.op, str) and reduction.dtype == DType.FLOAT32
        if not (is_fixed and is_plain and 0 < largest(sizes.product(reduction.shape)) <= _MOST_TERMS):
            return False
    places = [compute.target, *(load for load in find(compute.value, Load) if not is_constant(load))]
    return all(not x.children and sizes.stride(x.offset, compute.axes[-1]) in (0, 1) for x in places)


def _reduced(t: Tiles, reduction: Reduce, spans: tuple[Span, Span]) -> Expr:
    """Loops over the outer axes of the reduction, and writes out the terms along the inner ones."""
    shape = [largest(extent) for extent in reduction.shape]
    cut = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= _MOST_UNROLLED)
    looped, unrolled = reduction.axes[:cut], reduction.axes[cut:]
    terms = [substitute(reduction.body, dict(zip(unrolled, at))) for at in product(*map(range, shape[cut:]))]
    total = t.new("total", [span.lanes for span in spans], reduction.identity[0])
    value: Expr = total
    for term in terms:
        if reduction.op == "add" and isinstance(term, Apply) and term.op == "mul":
            value = apply("fma", *term.args, value)
        else:
            (value,) = reduction.combine((value,), (term,))
    with t.s.over(looped, "k") as at:
        t.set(total, on_tile(value, at, *spans))
    return total
