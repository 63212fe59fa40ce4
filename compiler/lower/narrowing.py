"""Computes only the part of a private result that is read. It goes from the last stage to the first, so a slice
moves up through every stage that treats its rows apart:

    t[i, j] = sum(x[i, k] * w[k, j])         becomes        t[0, j] = sum(x[7, k] * w[k, j])
    y[j] = tanh(t[7, j])                                    y[j] = tanh(t[0, j])
"""

from collections.abc import Sequence

from compiler.ir import sizes
from compiler.ir.expr import TRUE, Buffer, Check
from compiler.ir.guards import inside
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.sizes import Axis, Size
from compiler.ir.traverse import find, on_loads, substitute
from compiler.lower.in_place.pieces import follows_from_sizes
from compiler.lower.segments import Segment

_MOST_KEPT = 0.75  # A smaller saving is not worth a new shape, whose kernel no other layer would share.


def narrow_results(segment: Segment) -> Segment:
    stages, narrowed = list(segment.stages), []
    for position in reversed(range(len(stages))):
        compute = stages[position].compute
        if not (compute and segment.is_private(stages[position])) or find(compute.value, Check):
            continue
        readers = segment.readers[compute.output]
        loads = [load for reader in readers for load in stages[reader].loads_of(compute.output)]
        parts = [_part([x.indices[n] for x in loads], extent) for n, extent in enumerate(compute.output.shape)]
        axes = [Axis(axis.name, extent) for axis, (_, extent) in zip(compute.axes, parts, strict=True)]
        shape = sizes.extents(axes)
        if sizes.typical(sizes.product(shape)) >= _MOST_KEPT * sizes.typical(compute.output.size):
            continue
        starts = [start for start, _ in parts]
        narrow = Buffer(compute.output.name, compute.output.dtype, shape)
        place = narrow[[axis.index for axis in axes]]
        value = substitute(compute.value, {old: at + new.index for old, new, at in zip(compute.axes, axes, starts)})
        stages[position] = stages[position].computing(Compute(place, tuple(axes), value))
        narrowed.append(narrow.name)
        for reader in readers:
            stages[reader] = _reading(stages[reader], compute.output, narrow, starts)
    return segment.of(stages, dict.fromkeys(narrowed))


def _reading(stage: LoopFunction, old: Buffer, new: Buffer, starts: Sequence[Size]) -> LoopFunction:
    """The stage, reading `new` in place of `old`. `new` holds the part of `old` that begins at `starts`."""
    moved = on_loads(lambda x: new[[i - at for i, at in zip(x.indices, starts)]] if x.buffer is old else x)
    return stage.rewritten(moved)


def _part(indices: Sequence[Size], extent: Size) -> tuple[Size, Size]:
    """The start and length of a range that holds the indices. Under a guard, one may lie outside the extent."""
    if len(set(indices)) == 1 and follows_from_sizes(indices[0]) and inside(indices[:1], [extent]) is TRUE:
        return indices[0], 1
    low = max(min((sizes.bounds(i)[0] for i in indices), default=0), 0)
    high = max((sizes.largest(i) + 1 for i in indices), default=0)
    if isinstance(extent, int):
        high = min(high, extent)
    return (low, high - low) if low < high <= sizes.bounds(extent)[0] else (0, extent)
