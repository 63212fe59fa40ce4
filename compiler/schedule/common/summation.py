"""Reductions whose rounding error does not grow with their length.

Each addition rounds to the last place of the running sum, so the error of one long chain grows with the number of
terms. Where the terms are alike the errors all lean one way, and the mean of a megapixel is off by a percent. So a long
sum is cut into short **runs**. Each run starts from zero, and is then added to the total by Kahan's method, which
keeps what that addition rounded away as a **carry** for the next one:

    for each run:
        partial = 0
        for each term of the run: partial += term
        total, carry = total + (partial + carry)
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from compiler.ir import sizes
from compiler.ir.builder import Builder
from compiler.ir.expr import Expr, Load, Local, const, select
from compiler.ir.loops import Declare
from compiler.ir.reductions import Accumulators, Reduce
from compiler.ir.sizes import Axis, Shape, Size, ceil_divide
from compiler.ir.vector import broadcast, load_lanes
from compiler.schedule.common.vectorize import vectorize

LONGEST_CHAIN = 32
"""A sum of no more terms than this is one plain chain of additions."""
_RUN = 16

PRODUCT_RUN = 256
"""The terms that a register tile adds up before it stores them. It is what onnxruntime's tiles take."""

TermsAt = Callable[[Shape], Iterable[tuple[int, Accumulators]]]
"""Gives the terms at one point of a loop nest, each set with the number of the reduction that it belongs to."""


@dataclass(frozen=True)
class Runs:
    """A nest of loops, cut into runs. A run takes `chunk` steps of the loop at `cut`, and all of those inside it."""

    extents: Shape
    cut: int
    chunk: int

    @classmethod
    def of(cls, extents: Shape, most: int) -> Self:
        """The fewest runs of at most this many steps."""
        cut = len(extents) - 1
        while cut > 0 and sizes.largest(extents[cut]) <= most:
            most, cut = most // max(sizes.largest(extents[cut]), 1), cut - 1
        extent = extents[cut]
        return cls(extents, cut, math.ceil(extent / math.ceil(extent / most)) if isinstance(extent, int) else most)

    @property
    def counts(self) -> Shape:
        """The extents of the loops that go from run to run."""
        return (*self.extents[: self.cut], ceil_divide(self.extents[self.cut], self.chunk))

    @contextmanager
    def steps(self, s: Builder, run: Shape) -> Iterator[Shape]:
        """The loops within one run. It gives the indices into the whole nest."""
        start = run[-1] * self.chunk
        with s.loops("k", [part(self.extents[self.cut], start, self.chunk), *self.extents[self.cut + 1 :]]) as at:
            yield (*run[:-1], start + at[0], *at[1:])


def part(extent: Size, start: Size, most: int) -> Size:
    """The length of the part that begins at `start`, where the extent is cut into parts of `most`."""
    return most if extent % most == 0 else sizes.least(extent - start, most)


def most_steps(extents: Shape) -> int:
    return math.prod(max(sizes.largest(extent), 0) for extent in extents)


def combine(s: Builder, reduction: Reduce, left: Accumulators, right: Accumulators) -> Accumulators:
    """Merges two sets of accumulators, which may be vectors. Several results go into registers, as they share work."""
    if isinstance(reduction.op, str):
        return reduction.combine(left, right)
    scalars = tuple(Local(f"operand{n}", value.dtype, 1) for n, value in enumerate(left + right))
    held, lane = dict[Expr, Expr](zip(scalars, left + right)), Axis("lane", left[0].lanes)
    merged = reduction.combine(scalars[: len(left)], scalars[len(left) :])
    return tuple(s.local("merged", vectorize(value, lane, held)) for value in merged)


def accumulate(
    s: Builder,
    reduction: Reduce,
    extents: Shape,
    terms: TermsAt,
    terms_per_step: int = 1,
    longest_chain: int = LONGEST_CHAIN,
) -> list[Accumulators]:
    """Writes the loops of one or more reductions of this kind that go in step, and returns the registers of each.

    `terms_per_step` says how many terms each of them gets at one point."""
    partials: dict[int, tuple[Local, ...]] = {}

    def add_terms(at: Shape) -> None:
        for number, values in terms(at):
            if number not in partials:
                partials[number] = tuple(Local(s.fresh("partial"), value.dtype, value.lanes) for value in values)
            for register, value in zip(partials[number], combine(s, reduction, partials[number], values)):
                s.assign(register, value)

    def starts() -> list[Declare]:
        pairs = (pair for held in partials.values() for pair in zip(held, reduction.identity))
        return [Declare(register, broadcast(identity, register.lanes)) for register, identity in pairs]

    is_short = most_steps(extents) <= max(longest_chain // terms_per_step, 1)
    if reduction.op != "add" or not reduction.dtype.is_float or is_short:
        with s.capture() as loops, s.loops("k", extents) as at:
            add_terms(at)
        s.add(*starts(), *loops)
        return list(partials.values())

    runs, dtype = Runs.of(extents, max(_RUN // terms_per_step, 1)), reduction.dtype
    with s.capture() as outer, s.loops("run", runs.counts) as run:
        with s.capture() as inner, runs.steps(s, run) as at:
            add_terms(at)
        s.add(*starts(), *inner)
        totals, carries = (
            [Local(s.fresh(name), dtype, each.lanes) for (each,) in partials.values()] for name in ("total", "carry")
        )
        for total, carry, (partial,) in zip(totals, carries, partials.values()):
            for register, value in zip((total, carry), compensated(s, total, carry, partial)):
                s.assign(register, value)
    s.add(*(Declare(each, broadcast(const(0, dtype), each.lanes)) for each in (*totals, *carries)), *outer)
    return [(total,) for total in totals]


def compensated(s: Builder, total: Expr, carry: Expr, term: Expr) -> tuple[Local, Local]:
    """One step of Kahan's summation: the new total and the new carry. A total that is not finite carries nothing."""
    zero, infinity = (broadcast(const(value, total.dtype), total.lanes) for value in (0, math.inf))
    addend = s.local("addend", term + carry)
    new = s.local("sum", total + addend)
    return new, s.local("lost", select(abs(new) < infinity, addend - (new - total), zero))


def add_run(s: Builder, total: Load, carry: Load | None, run: Expr) -> None:
    """Adds a run's sum to a total that lies in memory. A sum of few runs needs no carry."""
    held = load_lanes(total, run.lanes)
    if carry is None:
        s.store(total, held + run)
        return
    for place, value in zip((total, carry), compensated(s, held, load_lanes(carry, run.lanes), run)):
        s.store(place, value)
