"""Divides the inputs into those that calibration sees and those that accuracy is measured on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from compiler.ir.graph import Module
from compiler.ir.sizes import Dim, value_at, variables
from compiler.ir.types import Signature
from compiler.verify.cases.case import Case, Seeder
from compiler.verify.cases.cost import modest_sizes
from compiler.verify.cases.sizes import TYPICAL, Sizes, as_labelled
from compiler.verify.model_analysis import facts_of

SEEDED = "seeded"
"""The name of a seeded case begins so."""

_HELD_OUT_EVERY = 3
_MOST_HELD_OUT = 64
_SEEDED_CASES, _FIRST_SEED = 8, 1000


@dataclass(frozen=True)
class Split:
    source: Literal["samples", "seeded"]
    calibration: Sequence[Case]
    held_out: Sequence[Case]


def split_samples(samples: Sequence[Case], signature: Signature) -> Split:
    """Holds out the last third. Neighbouring samples are often alike, as crops of one picture are, and would flatter
    the calibration if they were on both sides. A single sample is first cut along its batch, if that can vary."""
    cases = samples if samples[1:] else list(_pieces(samples[0], signature))
    held = min(-(-len(cases) // _HELD_OUT_EVERY), _MOST_HELD_OUT)
    return Split("samples", cases[:-held], cases[-held:])


def seeded_split(module: Module, *, calibrates: bool) -> Split:
    """Returns seeded cases at the typical sizes. State is as it is when a sequence begins."""
    signature, named = module.signature, modest_sizes(module)
    choices = [named[name] for name in TYPICAL if name in named] or list(named.values())[:1]
    if not choices:
        return Split("seeded", [], [])
    initial: Sizes = {dim: value_at(size, choices[-1]) for dim, size in signature.initial}
    sizes = {**as_labelled(signature, {**choices[-1], **initial}), **initial}
    seeder = Seeder(signature, facts_of(module, ()))

    def case(number: int) -> Case:
        seeded = seeder.case(f"{SEEDED} {number}", sizes, _FIRST_SEED + number)
        return seeded.changed(seeded.name, {x.name: np.zeros_like(seeded.feeds[x.name]) for x, _ in signature.state})

    cases = [case(number) for number in range(_SEEDED_CASES * (1 + calibrates))]
    return Split("seeded", cases[_SEEDED_CASES:], cases[:_SEEDED_CASES])


def _pieces(case: Case, signature: Signature) -> Iterator[Case]:
    """Cuts a case into equal parts along a dimension that some input begins with, and that no formula depends on."""
    batch = next((x.type.shape[0] for x in signature.inputs if x.type.rank), None)
    batches = {batch, *(dim for dim, size in signature.presumed if size is batch)}
    others = [size for x in signature.inputs for size in x.type.shape[1:]]
    others += [size for x in signature.inputs for size in x.type.shape[:1] if size not in batches]
    if not isinstance(batch, Dim) or any(batches & variables(size) for size in others):
        yield case
        return
    cut = [x.name for x in signature.inputs if x.type.rank and x.type.shape[0] in batches]
    rows = case.dims[batch.name]
    count = min(rows // max(batch.low, 1), 2 * _HELD_OUT_EVERY)
    if count < 2 or any(len(case.feeds[name]) != rows for name in cut):
        yield case
        return
    for part in np.array_split(np.arange(rows), count):
        dims = {**case.dims, **{dim.name: len(part) for dim in batches if isinstance(dim, Dim)}}
        feeds = {**case.feeds, **{name: case.feeds[name][part] for name in cut}}
        yield Case(f"{case.name}, rows {part[0]} to {part[-1]}", dims, feeds)
