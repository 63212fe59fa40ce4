"""Has a state grow in place, if a run keeps its first positions and writes new ones after them.

    present[h, t, d] = guard(t < kept, past[h, t, d], new[h, t - kept, d])
    becomes      for u < length - kept:  state[h, kept + u, d] = new[h, u, d]

That is a Concat or a cache's update, whichever operator it came from. `past` and `present` are then one memory, which
`ir.state` describes, and the readers of `present` read that.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.ir import sizes
from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Cast, Expr, Guard, Load, NonNegative, cast, index
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size
from compiler.ir.state import BLOCK, Growth
from compiler.ir.steps import Definition, Overwrite, Step, all_steps, reads, rewrite_steps
from compiler.ir.traverse import find, on_loads, substitute
from compiler.lower.contraction import stored

_Readers = Mapping[Buffer, Sequence[Step]]


@dataclass(frozen=True)
class _Extension:
    """The `stage` keeps so many positions of `past` along `axis`, and computes `rest` from there on.

    For a float16 state, that stage gives a float32 twin, and `narrowing` turns the twin into the output."""

    past: Buffer
    stage: LoopFunction
    compute: Compute
    axis: int
    kept: Size
    rest: Expr
    narrowing: Step | None


def grow_in_place(
    definition: Definition, state: Sequence[tuple[Buffer, Buffer]]
) -> tuple[Definition, dict[str, Growth]]:
    """Also returns how each state lies that now grows, by the name of its output."""
    if not state:
        return definition, {}
    readers = defaultdict[Buffer, list[Step]](list)
    for step in all_steps(definition.steps):
        for buffer in reads(step):
            readers[buffer].append(step)
    growths: dict[str, Growth] = {}
    presents: dict[Buffer, Buffer] = {}
    replacements: dict[Step | None, Sequence[Step]] = {}
    for past, present in state:
        if (found := _extension(past, present, readers)) and found.stage in definition.steps:
            lanes = BLOCK if _is_column(found.compute.output, found.axis, readers) else 1
            growth = growths[present.name] = Growth(found.axis, lanes)
            presents |= {found.compute.output: present, present: present}
            replacements |= {found.narrowing: (), found.stage: _appending(found, present, growth)}

    def from_state(load: Load) -> Expr:
        present = presents.get(load.buffer)
        return cast(growths[present.name].element(present, load.indices), load.dtype) if present else load

    steps = tuple(new for step in definition.steps for new in replacements.get(step, (step,)))
    results = tuple(growths[y.name].memory(y) if y in presents else y for y in definition.results)
    return replace(definition, results=results, steps=rewrite_steps(steps, on_loads(from_state))), growths


def _extension(past: Buffer, present: Buffer, readers: _Readers) -> _Extension | None:
    match readers[past]:
        case [LoopFunction(compute=Compute(target, axes, Guard(NonNegative(size), old, rest)) as compute) as stage]:
            pass
        case _:
            return None
    narrowing = next((x for x in readers[compute.output] if _narrows(x, compute.output, present)), None)
    is_copy = (
        len(axes) == past.rank and stored(old) is past[target.indices] and old.dtype in (past.dtype, DType.FLOAT32)
    )
    if not (is_copy and (compute.output is present or narrowing)) or any(x.buffer is past for x in find(rest, Load)):
        return None
    for n, axis in enumerate(axes):
        kept = size + axis + 1
        is_alone = all(a == b for position, (a, b) in enumerate(zip(past.shape, present.shape)) if position != n)
        if is_alone and sizes.variables(kept).isdisjoint(axes[n:]) and sizes.never_negative(kept):
            return _Extension(past, stage, compute, n, kept, rest, narrowing)
    return None


def _narrows(step: Step, twin: Buffer, present: Buffer) -> bool:
    match step:
        case LoopFunction(compute=Compute(target, _, Cast(Load() as load))) if target.buffer is present:
            return load.buffer is twin and load.indices == target.indices
    return False


def _is_column(buffer: Buffer, position: int, readers: _Readers) -> bool:
    """Whether a reduction gives a result for each index of this axis, as for attention's keys (and not its values).

    The axis is followed through the stages that come before the reduction, such as a transpose."""
    computes = (step.compute for step in readers[buffer] if isinstance(step, LoopFunction) and step.compute)
    for compute, load in ((each, x) for each in computes for x in find(each.value, Load) if x.buffer is buffer):
        moved = [n for n, axis in enumerate(compute.axes) if axis in sizes.variables(load.indices[position])]
        if moved and (compute.reduction is not None or _is_column(compute.output, moved[-1], readers)):
            return True
    return False


def _appending(found: _Extension, present: Buffer, growth: Growth) -> list[Step]:
    """The steps that write the new positions. Where the run may keep fewer than there are, they first say how many."""
    axes, b, origins = found.compute.axes, Builder(), found.stage.origins
    outer, along, inner = axes[: found.axis], axes[found.axis], axes[found.axis + 1 :]
    with b.loops("i", sizes.extents(outer)) as before:
        start = sizes.substitute(found.kept, dict(zip(outer, before)))
        with b.loop("position", along.extent - start) as step, b.loops("j", sizes.extents(inner)) as after:
            at = (*before, start + step, *after)
            b.store(growth.element(present, at), cast(substitute(found.rest, dict(zip(axes, at))), present.dtype))
    rounds_to = present.dtype.value if found.narrowing else None
    writer = LoopFunction("append", (growth.memory(present),), b.body, rounds_to=rounds_to, origins=origins)
    if found.kept == found.past.shape[found.axis]:
        return [writer]
    varying: tuple[Axis, ...] = tuple(axis for axis in outer if axis in sizes.variables(found.kept))
    least, value = Buffer(f"{present.name}~kept", DType.INT64, ()), index(found.kept)
    finding = Compute(least[()], (), Reduce("min", varying, value) if varying else value)
    return [
        LoopFunction("compute", (least,), (finding,), origins=origins),
        Overwrite(least[()], present.name, origins=origins),
        writer,
    ]
