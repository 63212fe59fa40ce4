"""Makes constant weights safe for x86's older dot product of bytes, which adds neighbouring products in 16 bits.

Whatever the other factor is, a set of products fits in 16 bits if its positive weights add up to at most 128, and its
negative ones too. Few sets of trained weights break that rule. The weights that would are replaced by zeros, and
**spill** into a list of extra steps, of which each vector of columns has its own:

    weights      90  80 | -70  60 |  5 -9 |  -3  40          two steps of four terms, in pairs
    kept         90   0 | -70  60 |  5 -9 |  -3  40
    spilled       0  80 |   0   0                            one more step, on the terms of the first

The sum is exact. If the weights allow it, the pairs of two steps are added in 16 bits too, and are widened together.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from compiler.ir import sizes
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import (
    Buffer,
    Cast,
    Check,
    Derived,
    Expr,
    Load,
    OnExpr,
    OnSize,
    cast,
    index,
    maximum,
    minimum,
    select,
    trusted_index,
)
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten
from compiler.ir.printer import digest
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Var, extents, largest
from compiler.ir.traverse import find, replace_all, substitute
from compiler.lower.choices import Choices
from compiler.lower.constants import Constants
from compiler.lower.contraction import Contraction, contraction_of, stored
from compiler.lower.segments import Segment

GROUP = 4
_MOST_WEIGHT = 128  # 255 times this fits in 16 bits, with either sign.
_SAMPLED_COLUMNS = 128
_STEPS_TO_START = 4  # Starting a list of spills takes as long as this many of its steps.


@dataclass(frozen=True, eq=False, repr=False)
class SafePairs(Cast):
    """Widens weights, and promises that no pair of neighbours along the innermost term can saturate."""

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return type(self)(expr(self.value), self.dtype)


class SafeQuads(SafePairs):
    """It promises the same for a pair together with the one a step later. The steps go in twos."""


SAFE_CASTS = {1: SafePairs, 2: SafeQuads}
"""They go by the number of steps that are added in 16 bits."""


@dataclass(frozen=True, eq=False, repr=False)
class Spills(Derived):
    """The sum of `term` over the `member`s of the first `count` entries of a list. It is the same list for `width`
    neighbouring columns. Only the schedule of contractions can compute it, within its tiles."""

    count: Expr
    entry: Axis
    member: Axis
    width: int
    term: Expr

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.count.variables | self.term.variables - {self.entry, self.member}


class SaturatingDot(NamedTuple):
    """The instruction's lanes, and its cycles for one product, by the number of steps that are added in 16 bits."""

    width: int
    cycles: Mapping[int, float]


class _Depth(NamedTuple):
    """The number of steps that are added in 16 bits, as an option for tuning."""

    steps: int

    def __repr__(self) -> str:
        return f"{2 * self.steps} products in 16 bits"


def spill_weights(segment: Segment, dot: SaturatingDot, choices: Choices) -> Segment:
    def rewritten(stage: LoopFunction) -> LoopFunction:
        if not ((c := contraction_of(stage)) and (costs := estimates(c, dot, segment.constants))):
            return stage
        depths = [_Depth(steps) for steps in sorted(costs, key=costs.__getitem__)]
        steps = choices.pick("algorithm", stage, depths[0], lambda: depths).steps
        return stage.computing(_Weights(c, steps, segment.constants).with_spills(dot.width))

    return segment.of([rewritten(stage) for stage in segment.stages])


def estimates(c: Contraction, dot: SaturatingDot, constants: Constants) -> dict[int, float]:
    """The cycles for one product, spills included, for each number of steps that can be added in 16 bits. There are
    none unless the contraction has the instruction's operands, with the terms of `a` in order, and constant weights."""
    is_fixed = all(isinstance(var, Axis) for var in c.b.variables) and isinstance(c.batches * c.n * c.k, int)
    is_weight = is_fixed and c.batches * c.k != 0 and all(x.buffer in constants for x in find(c.b, Load))
    if not (is_weight and c.columns and (stored(c.a).dtype, stored(c.b).dtype) == (DType.UINT8, DType.INT8)):
        return {}
    if not (isinstance(a := stored(c.a), Load) and sizes.stride(a.offset, c.reduction.axes[-1]) == 1):
        return {}

    def cycles(steps: int) -> float:
        _, counts, _ = _lists(_Weights(c, steps, constants, _SAMPLED_COLUMNS).spilled(), dot.width)
        extra = counts.mean() + _STEPS_TO_START * counts.any()
        return dot.cycles[steps] + dot.cycles[1] * float(extra) * GROUP / largest(c.k)

    is_sound = c.reduction.dtype == DType.INT32 and not find(c.b, Check)
    return {steps: cycles(steps) for steps in dot.cycles if is_sound and c.reduction.shape[-1] % (steps * GROUP) == 0}


def without_spills(c: Contraction) -> tuple[Contraction, Spills | None]:
    """The contraction without its spills, and those apart."""
    for spills in find(c.compute.value, Spills):
        value = replace_all(c.compute.value, {c.reduction + spills: c.reduction})
        return replace(c, compute=replace(c.compute, value=value)), spills
    return c, None


class _Weights:
    """A contraction's weights, or those of a `sample` of its columns, with an axis for each part of a position."""

    def __init__(self, c: Contraction, steps: int, constants: Constants, sample: int | None = None) -> None:
        self.c, self.steps, self.constants = c, steps, constants
        *outer, term = c.reduction.axes
        spacing = max(largest(c.n) // sample, 1) if sample else 1
        column = Axis(c.column.name, c.n // spacing)
        run = Axis("run", term.extent // (steps * GROUP))
        self.step, pair, self.half = Axis("step", steps), Axis("pair", 2), Axis("half", 2)
        self.axes = (*c.batch, column, *outer, run, self.step, pair, self.half)
        position = flatten(self.axes[-4:], extents(self.axes[-4:]))
        self.given = substitute(stored(c.b), {c.column: column.index * spacing, term: position})
        self.name = f"kept~{digest(f'{extents(self.axes)} {self.given}')}"

    def kept(self) -> Expr:
        """A weight is kept if it is safe together with those before it in its set."""
        terms = []
        for number in range(2 * self.steps):
            weight = cast(substitute(self.given, {self.step: number // 2, self.half: number % 2}), DType.INT16)
            terms.append(select(index(self.step.index * 2 + self.half) >= number, weight, 0))
        above, below = (reduce(Expr.__add__, (side(x, 0) for x in terms)) for side in (maximum, minimum))
        return select((above <= _MOST_WEIGHT) & (below >= -_MOST_WEIGHT), self.given, 0)

    def spilled(self) -> Array:
        """The weights that are not kept, by batch, column, step and member."""
        data = self.constants.computed(self._stage(self.given - self.kept()))
        return data.reshape(largest(self.c.batches), -1, largest(self.c.k) // GROUP, GROUP)

    def with_spills(self, width: int) -> Compute:
        c, b = self.c, stored(self.c.b)
        places, counts, values = _lists(self.spilled(), width)
        if places.size:
            self.constants.derive(stage := self._stage(self.kept()))
            axes = (*c.batch, c.column, *c.reduction.axes)
            b = stage.outputs[0][flatten(axes, extents(axes))]
        total: Expr = Reduce("add", c.reduction.axes, c.a * SAFE_CASTS[self.steps](b, DType.INT32))
        if places.size:
            total += self._spills(places, counts, values, width)
        return replace(c.compute, value=replace_all(c.compute.value, {c.reduction: total}))

    def _spills(self, places: Array, counts: Array, values: Array, width: int) -> Spills:
        """The lists have room for a power of two of entries, so that layers of one shape mostly share a kernel."""
        c, room = self.c, 1 << (len(places) - 1).bit_length()

        def table(part: str, data: Array, length: int) -> Buffer:
            padded = np.pad(data.reshape(-1), (0, length - data.size))
            return self.constants.given(f"{self.name}~{width}~{part}", padded)

        starts = table("starts", np.cumsum([0, *counts.flat], dtype=np.int32), counts.size + 1)
        number = flatten((*c.batch, c.column.index // width), (*extents(c.batch), counts.shape[-1]))
        entry, member = Axis("entry", room), Axis("member", GROUP)
        at = trusted_index(starts[number], room + 1) + entry
        shape = [*map(largest, c.reduction.shape[:-1]), largest(c.reduction.shape[-1]) // GROUP]
        indices = table("terms", np.stack(np.unravel_index(places, shape), 1).astype(np.int32), room * len(shape))
        *outer, step = (trusted_index(indices[at * len(shape) + n], extent) for n, extent in enumerate(shape))
        a = substitute(c.a, dict(zip(c.reduction.axes, [*outer, step * GROUP + member])))
        b = table("weights", values, room * width * GROUP)[(at * width + c.column.index % width) * GROUP + member]
        return Spills(starts[number + 1] - starts[number], entry, member, width, a * SafePairs(b, DType.INT32))

    def _stage(self, value: Expr) -> LoopFunction:
        result = Buffer(self.name, DType.INT8, (sizes.product(extents(self.axes)),))
        place = result[flatten([axis.index for axis in self.axes], extents(self.axes))]
        return LoopFunction("kept", (result,), (Compute(place, self.axes, value),))


def _lists(spilled: Array, width: int) -> tuple[Array, Array, Array]:
    """The entries of all lists in order: the step of each, their number in each list, and the weights of each.

    Two spilled weights may be an unsafe pair themselves. The second of them then gets an entry of its own."""
    batches, columns, steps, _ = spilled.shape
    words = np.pad(spilled.view(np.int32)[..., 0], ((0, 0), (0, -columns % width), (0, 0)))
    by_list = words.reshape(-1, width, steps)
    lists, places = np.nonzero(by_list.any(1))
    pairs = np.ascontiguousarray(by_list[lists, :, places]).view(np.int8).reshape(-1, 2 * width, 2)
    again = pairs * (np.abs(pairs.sum(-1, keepdims=True)) > _MOST_WEIGHT) * np.array([0, 1], np.int8)
    both = np.stack([pairs - again, again], 1)
    entries, layers = np.nonzero(both.any((2, 3)))
    counts = np.bincount(lists[entries], minlength=len(by_list)).reshape(batches, -1)
    return places[entries], counts, both[entries, layers]
