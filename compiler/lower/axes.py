"""Gives each stage the fewest axes over which its offsets are linear.

Once layouts are chosen, a buffer's shape has no meaning left, so buffers become flat. An axis that an index divides
is split, and neighbours that every index treats as one are merged:

    y[i, j] = x[j // 32, i, j % 32]      becomes      y[64 i0 + 32 i1 + i2] = x[4096 i1 + 32 i0 + i2]
    y[i, j, k] = x[i, j, k] + b[k]       becomes      y[64 i0 + i1] = x[64 i0 + i1] + b[i1]
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Expr, Load, NonNegative, non_negative
from compiler.ir.loops import Compute
from compiler.ir.offsets import unflatten
from compiler.ir.sizes import Axes, Axis, Div, Mod, Size, Var
from compiler.ir.traverse import Rewriter, find, on_loads, substitute, walk
from compiler.lower.algorithms.transforms import Entry
from compiler.lower.segments import Segment


def normalise_axes(segment: Segment) -> Segment:
    flattening = on_loads(_flat)
    stages = (stage.rewritten(flattening) for stage in segment.stages)
    return segment.of([stage.computing(normalised(stage.compute)) if stage.compute else stage for stage in stages])


def normalised(compute: Compute) -> Compute:
    """The same work, with its axes split and merged until neither helps any more."""
    compute = _numbered(compute)
    while better := _split(compute) or _merged(compute):
        compute = _numbered(better)
    return compute


def value_at_offset(compute: Compute, offset: Size) -> Expr:
    """The element of a stage's result at a row-major offset."""
    return on_loads(_flat).expr(compute.at(unflatten(offset, compute.shape)))


def _flat(load: Load) -> Load:
    """The load from a buffer of rank 1. Loads of one element become one node, however their indices were spelt."""
    return Buffer(load.buffer.name, load.dtype, (load.buffer.size,), scope=load.buffer.scope)[load.offset]


def _regrouped(compute: Compute, old: Axes, new: Axes, values: Mapping[Var, Size]) -> Compute:
    """The same work, with a run of axes of the result or of the reduction replaced by another."""

    def swapped(axes: Axes) -> Axes:
        start = axes.index(old[0])
        return axes[:start] + new + axes[start + len(old) :]

    if old == new:
        return compute
    if old[0] in compute.axes:
        return compute.over(swapped(compute.axes), values)
    total = compute.reduction
    assert total is not None
    changed = total.over(swapped(total.axes), tuple(substitute(term, values) for term in total.terms))
    return compute.replacing(total, changed)


def _numbered(compute: Compute) -> Compute:
    """Drops the axes of one step, and names the rest by position, so that equal stages are equal objects."""

    def renamed(compute: Compute, axes: Axes, letter: str) -> Compute:
        longer = [axis for axis in axes if axis.extent != 1]
        new = tuple(Axis(f"{letter}{position}", axis.extent) for position, axis in enumerate(longer))
        return _regrouped(compute, axes, new, {**dict.fromkeys(axes, 0), **dict(zip(longer, new))})

    compute = renamed(compute, compute.axes, "i")
    return renamed(compute, compute.summed, "k")


def _divisions(compute: Compute) -> Iterator[Div | Mod]:
    for node in walk(compute.value, compute.target):
        for size in [node.offset] if isinstance(node, Load) else node.parts[1]:
            yield from (atom for atom in sizes.atoms(size) if isinstance(atom, Div | Mod))


def divisions_of(compute: Compute) -> set[Div | Mod]:
    """The divisions in the stage's indices that its own axes take part in."""
    return {atom for atom in _divisions(compute) if not atom.variables.isdisjoint(compute.all_axes)}


def _split(compute: Compute) -> Compute | None:
    """Cuts one axis in two so that a division disappears from the indices, or gives None if no cut does that."""
    # A transform is unrolled until its rows repeat, so its axes must keep their fixed strides.
    unrolled = {axis for entry in find(compute.value, Entry) for axis in entry.variables}
    for division in dict.fromkeys(_divisions(compute)):
        for axis in compute.all_axes:
            step = sizes.stride(division.left, axis)
            if step is None or sizes.bounds(step)[0] < 0 or step == 0:
                continue
            period = division.right // step
            if period in (0, 1, axis.extent) or axis.extent // period * period != axis.extent:
                continue
            if axis in unrolled and not isinstance(period, int):
                continue
            high, low = Axis("high", axis.extent // period), Axis("low", period)
            candidate = _regrouped(compute, (axis,), (high, low), {axis: high * period + low})
            if len(divisions_of(candidate)) < len(divisions_of(compute)):
                return candidate.rewritten(Rewriter(partial(_without_low_part, low, period)))
    return None


def _without_low_part(low: Axis, period: Size, node: Expr) -> Expr:
    """`47 - 24 * high - low >= 0` says no more than `1 - high >= 0`, and the second holds for a whole vector."""
    if isinstance(node, NonNegative) and isinstance(period, int) and low in node.variables:
        coarse = node.size // period
        return node if low in sizes.variables(coarse) else non_negative(coarse)
    return node


def _merged(compute: Compute) -> Compute | None:
    """Joins two neighbouring axes, or gives None. A merge is right if splitting it again restores the stage."""
    for outer, inner in [*pairwise(compute.axes), *pairwise(compute.summed)]:
        both = Axis("both", outer.extent * inner.extent)
        candidate = _regrouped(compute, (outer, inner), (both,), {outer: 0, inner: both})
        if both not in candidate.all_axes:
            continue
        if _regrouped(candidate, (both,), (outer, inner), {both: outer * inner.extent + inner}) == compute:
            return candidate
    return None
