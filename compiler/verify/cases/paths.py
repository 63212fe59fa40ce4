"""Finds sizes that take the paths through the kernels which the seeded sizes leave out.

A schedule writes code of its own for what a tile leaves over: a product whose rows vary has a loop nest for each
remainder. Which of those run depends on the sizes alone, so it can be worked out without running anything. Each kernel
is traced at many candidate sizes at once, with every loop at its first and its last step, where remainders lie.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.ir.dtypes import Array
from compiler.ir.evaluate import evaluate_at
from compiler.ir.expr import Expr, Load, Local, index
from compiler.ir.loops import Block, BlockProgram, For, If, Let, LoopFunction, Outlined, Threads, While, statements
from compiler.ir.sizes import Var
from compiler.ir.steps import Program, launches
from compiler.ir.traverse import walk
from compiler.ir.types import Signature
from compiler.verify.cases.sizes import Cost, Sizes, as_labelled, is_valid, lowest_tried

_REACH = 512  # A dimension's candidates lie within this distance of its least size.
_CANDIDATES = 24  # This many sizes are tried for a dimension, which is more than any tile has rows.
_MOST_CASES = 16


def sizes_for_paths(
    programs: Sequence[Program],
    signature: Signature,
    conditions: Sequence[Expr],
    seeded: Mapping[str, Sizes],
    cost: Cost,
) -> dict[str, Sizes]:
    """Returns further sizes by name, each of which takes a new path. Together they cost no more than one case may."""
    kernels = dict.fromkeys(launch.kernel for program in programs for launch in launches(program.steps))
    varying = [kernel for kernel in kernels if isinstance(kernel, LoopFunction) and kernel.dims]
    candidates = sorted(_candidates(signature, conditions, seeded), key=lambda each: math.prod(each[1].values()))
    if not (varying and candidates):
        return {}
    points = _Points.of([*seeded.values(), *(sizes for _, sizes in candidates)])
    taken_by = np.array([row for kernel in varying for row in _trace(kernel.body, points)])

    untaken, budget = ~taken_by[:, : len(seeded)].any(axis=1), 1.0
    found: dict[str, Sizes] = {}
    for (name, sizes), takes in zip(candidates, taken_by.T[len(seeded) :]):
        if (takes & untaken).any():
            if (budget := budget - cost(sizes)) < 0 or len(found) == _MOST_CASES:
                break
            found[name] = sizes
            untaken &= ~takes
    return found


def _candidates(
    signature: Signature, conditions: Sequence[Expr], seeded: Mapping[str, Sizes]
) -> Iterator[tuple[str, Sizes]]:
    """Yields the smallest and the odd case's sizes, with one dimension at each of the first sizes the model takes."""
    bases = {name: sizes for name, sizes in seeded.items() if name.endswith(("smallest", "odd"))}
    for name, base in bases.items():
        for dim in (dim for dim in signature.dims if dim not in dict(signature.presumed)):
            reach = range(lowest_tried(dim), min(dim.high, dim.low + _REACH) + 1)
            line = [as_labelled(signature, {**base, dim: size}) for size in reach]
            points = _Points.of(line)
            for condition in filter(points.is_known, conditions):
                points = points.where(points.value(condition))
            for sizes in (line[number] for number in points.owners[:_CANDIDATES]):
                if is_valid(signature, sizes):
                    yield f"{name}, {dim.name} = {sizes[dim]}", sizes


@dataclass(frozen=True)
class _Points:
    """The states in which a statement is reached. Each has a value for every variable that is known there, and belongs
    to one of `count` choices of sizes, whose number is in `owners`."""

    values: Mapping[Var, Array]
    owners: Array
    count: int

    @classmethod
    def of(cls, choices: Sequence[Sizes]) -> "_Points":
        values = {dim: np.array([sizes[dim] for sizes in choices]) for dim in choices[0]}
        return cls(values, np.arange(len(choices)), len(choices))

    def is_known(self, value: Expr) -> bool:
        """Whether the value can be computed at these points, which it cannot if it depends on data."""
        return value.variables <= self.values.keys() and not any(isinstance(x, Load | Local) for x in walk(value))

    def value(self, value: Expr) -> Array:
        return np.broadcast_to(evaluate_at(value, self.values), self.owners.shape)

    def where(self, selection: Array) -> "_Points":
        return _Points({var: x[selection] for var, x in self.values.items()}, self.owners[selection], self.count)

    def binding(self, var: Var, values: Array) -> "_Points":
        return _Points({**self.values, var: values}, self.owners, self.count)


def _trace(block: Block, points: _Points) -> Iterator[Array]:
    """Yields, for the block and each block inside it, a mask of the choices of sizes that reach it."""
    yield np.bincount(points.owners, minlength=points.count) > 0
    for stmt in block if points.owners.size else ():
        match stmt:
            case Let(axis, size) if points.is_known(index(size)):
                points = points.binding(axis, points.value(index(size)))
            case For(axis, body) | Threads(axis, body) if points.is_known(index(axis.extent)):
                last = points.value(index(axis.extent)) - 1
                firsts, lasts = (
                    np.flatnonzero(last >= 0),
                    np.flatnonzero((last > 0) & (axis in _control_variables(body))),
                )
                steps = np.concatenate([np.zeros_like(firsts), last[lasts]])
                yield from _trace(body, points.where(np.concatenate([firsts, lasts])).binding(axis, steps))
            case If(condition, then, otherwise) if points.is_known(condition):
                holds = points.value(condition)
                yield from _trace(then, points.where(holds))
                yield from _trace(otherwise, points.where(~holds)) if otherwise else ()
            case If(_, then, otherwise):
                yield from _trace(then + otherwise, points)
            case For(_, body) | Threads(_, body) | While(_, body) | Outlined(_, body) | BlockProgram(_, _, body):
                yield from _trace(body, points)


def _control_variables(block: Block) -> set[Var]:
    """Returns the variables that may decide which of the block's statements run."""
    found: set[Var] = set()
    for stmt in statements(block):
        match stmt:
            case For(axis):
                found |= index(axis.extent).variables
            case Let(_, size):
                found |= index(size).variables
            case If(condition):
                found |= condition.variables
    return found
