"""Merges products that multiply the same operand by different weights, as attention's three projections do.

    q[m, n] = sum(x[m, k] * wq[k, n]) + bq[n]       becomes     qk[m, n] = sum(x[m, k] * w[k, n]), and then
    k[m, n] = sum(x[m, k] * wk[k, n])                                      + bq[n] where n is one of q's columns

The weights are joined at compile time, and the readers take their own columns of the one result. That saves launches,
reads the operand once, and gives a large device more blocks to work on. It takes stages with flat buffers.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from itertools import accumulate

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Check, Expr, Guard, Load, Local, below, guard, non_negative, select
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axes, Axis, extents, product
from compiler.ir.traverse import find, on_loads, replace, replace_all, substitute
from compiler.lower.axes import normalised
from compiler.lower.contraction import Contraction, contraction_of
from compiler.lower.segments import Segment, with_provenance

_MOST_SIBLINGS = 4  # Every column computes the epilogues of all the siblings, and keeps its own.
_MOST_EPILOGUE_LOADS = 16  # The merged kernel takes those of all the siblings, and OpenCL promises it 128 parameters.
_MOST_GROWTH = 2  # A table such as that of packed zero points is spread out when it is joined.


def merge_sibling_products(segment: Segment) -> Segment:
    families: dict[Hashable, list[int]] = defaultdict(list)
    for position, stage in enumerate(segment.stages):
        if (c := contraction_of(stage)) and segment.is_private(stage) and (key := _family(c, segment)):
            families[key, stage.algorithm, stage.rounds_to].append(position)

    stages = dict(enumerate(segment.stages))
    groups = (own[n : n + _MOST_SIBLINGS] for own in families.values() for n in range(0, len(own), _MOST_SIBLINGS))
    for first, *others in (group for group in groups if group[1:]):
        siblings = [stages[first], *map(stages.pop, others)]
        products = [c for stage in siblings if (c := contraction_of(stage))]
        if len(products) < len(siblings) or len({_family(c, segment) for c in products} - {None}) != 1:
            stages |= zip(others, siblings[1:])  # An earlier merge has changed how they read their operand.
            continue
        merged = _Merged(products, segment)
        stages[first] = with_provenance(*siblings).computing(merged.compute)
        for reader in {n for stage in siblings for n in segment.readers[stage.outputs[0]] if n in stages}:
            stage = stages[reader].rewritten(on_loads(merged.moved))
            stages[reader] = stage.computing(normalised(stage.compute)) if stage.compute else stage
    return segment.of([stages[position] for position in sorted(stages)])


def _family(c: Contraction, segment: Segment) -> Hashable | None:
    """What a product's siblings have in common with it, or None if it can have none."""
    if c.batch or not c.columns or not isinstance(c.n, int) or c.compute.axes[-1] is not c.column:
        return None
    epilogue = replace(c.compute.value, c.reduction, Local("sums", c.reduction.dtype, 1))
    if find(epilogue, Check) or len(loads := find(epilogue, Load)) > _MOST_EPILOGUE_LOADS:
        return None
    if any(x.buffer not in segment.constants for x in loads + find(c.b, Load)):
        return None
    weights = _weights(c)
    form = replace_all(c.b, {load: Local(f"weight{n}", load.dtype, 1) for n, load in enumerate(weights)})
    summed = tuple(_summed_axes(c, load) for load in weights)
    is_joinable = all(
        not load.children
        and load.variables <= {c.column, *axes}
        and isinstance(size := product(extents(axes)) * c.n, int)
        and size <= _MOST_GROWTH * sizes.largest(load.buffer.size)
        for load, axes in zip(weights, summed)
    )
    is_unconditional = not find(c.b, Check) and c.column not in form.variables
    key = c.a, c.rows, c.reduction.axes, form, summed, c.compute.output.dtype
    return key if is_joinable and is_unconditional and not _has_guarded_loads(c.b) else None


def _weights(c: Contraction) -> list[Load]:
    return [load for load in find(c.b, Load) if c.column in load.variables]


def _summed_axes(c: Contraction, load: Load) -> Axes:
    return tuple(axis for axis in c.reduction.axes if axis in load.variables)


def _has_guarded_loads(factor: Expr) -> bool:
    return any(find(choice, Load) for choice in find(factor, Guard))


class _Merged:
    """The one product that gives all the columns of the siblings, side by side."""

    def __init__(self, siblings: Sequence[Contraction], segment: Segment) -> None:
        first, self._siblings, self._constants = siblings[0], siblings, segment.constants
        *self._starts, width = accumulate((sizes.largest(c.n) for c in siblings), initial=0)
        self._column = Axis(first.column.name, width)
        axes = (*first.rows, self._column)
        self._result = Buffer(f"{first.compute.output.name}~merged", first.compute.output.dtype, (first.m * width,))

        joined = {own[0]: self._joined(n, own) for n, own in enumerate(zip(*map(_weights, siblings)))}
        total = Reduce("add", first.reduction.axes, first.a * replace_all(first.b, dict[Expr, Expr](joined.items())))
        value = self._chosen(select, [self._epilogue(c, start, total) for c, start in zip(siblings, self._starts)])
        self.compute = Compute(self._result[flatten(axes, extents(axes))], axes, value)

    def moved(self, load: Load) -> Expr:
        """Where an element of a sibling's result lies now."""
        for c, start in zip(self._siblings, self._starts):
            if load.buffer is c.compute.output:
                return self._result[load.offset // c.n * self._column.extent + load.offset % c.n + start]
        return load

    def _joined(self, number: int, loads: Sequence[Load]) -> Load:
        axes = (*_summed_axes(self._siblings[0], loads[0]), self._column)
        weight = Buffer(f"{self._result.name}~weight{number}", loads[0].dtype, (product(extents(axes)),))
        shifted = zip(loads, self._siblings, self._starts)
        value = self._chosen(guard, [substitute(x, {c.column: self._column - start}) for x, c, start in shifted])
        element = weight[flatten(axes, extents(axes))]
        self._constants.derive(LoopFunction("join", (weight,), (Compute(element, axes, value),)))
        return element

    def _epilogue(self, c: Contraction, start: int, total: Expr) -> Expr:
        """It is computed in every column, so it loads only in the sibling's own."""
        hole, own = Local("sums", total.dtype, 1), self._column - start
        value = substitute(replace(c.compute.value, c.reduction, hole), {c.column: own})
        is_own = non_negative(own) & below(own, c.n)
        guarded = on_loads(lambda x: guard(is_own, x, 0) if self._column in x.variables else x).expr(value)
        return replace(guarded, hole, total)

    def _chosen(self, choose: Callable[[Expr, Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
        """The value of the sibling that the column belongs to."""
        earlier = reversed(list(zip(self._starts[1:], values)))
        return reduce(lambda rest, pair: choose(below(self._column, pair[0]), pair[1], rest), earlier, values[-1])
