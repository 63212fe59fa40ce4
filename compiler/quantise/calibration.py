"""Gathers statistics of the activations that weights multiply, from runs of the float model."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

import numpy as np

from compiler.ir.dtypes import Array
from compiler.quantise.forms import BLOCK
from compiler.quantise.trials import Trials
from compiler.verify.cases.case import Case

Activation = tuple[str, int]
"""A tensor's name, and the axis of its channels."""

_MOST_EXAMPLES, _EXAMPLES_OF_A_CASE = 128, 16
_MOST_CORRELATED = 1024  # Products of channels are summed within spans of so many, which bounds their memory.


class Statistics:
    """For each channel, the least and the greatest value and the sum of the squares. The range always includes 0.

    `examples` are some of the rows themselves. `grams` has a matrix for each of the `spans` of channels, with the sum
    of the products of each two channels."""

    def __init__(self, channels: int, *, correlates: bool) -> None:
        self.rows = 0
        self.low, self.high, self.squares = np.zeros((3, channels))
        self.examples = np.zeros((0, channels), np.float32)
        self.grams = [np.zeros((x.stop - x.start,) * 2, np.float32) for x in spans(channels) if correlates]

    def add(self, rows: Array) -> None:
        rows = np.asarray(rows, np.float32)
        if not np.isfinite(rows).all():
            rows = np.nan_to_num(rows, nan=0, posinf=0, neginf=0)
        self.rows += len(rows)
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self.squares += np.einsum("rc,rc->c", rows, rows, dtype=np.float64)
        if len(self.examples) < _MOST_EXAMPLES:
            picked = np.random.default_rng(self.rows).permutation(len(rows))[:_EXAMPLES_OF_A_CASE]
            self.examples = np.concatenate([self.examples, rows[picked]])
        for gram, span in zip(self.grams, spans(rows.shape[1])):
            gram += rows[:, span].T @ rows[:, span]

    @property
    def power(self) -> Array:
        """The mean square of each channel."""
        return np.asarray(self.squares / self.rows)


def spans(channels: int) -> list[slice]:
    """Cuts the channels into equal runs of whole blocks."""
    blocks = np.linspace(0, -(-channels // BLOCK), -(-channels // _MOST_CORRELATED) + 1).astype(int)
    return [slice(start * BLOCK, min(end * BLOCK, channels)) for start, end in pairwise(blocks.tolist())]


def calibrate(
    trials: Trials, cases: Sequence[Case], wanted: Sequence[Activation], correlated: Collection[Activation]
) -> Mapping[Activation, Statistics]:
    """An activation that is empty in every case gets no statistics."""
    found: dict[Activation, Statistics] = {}
    names = list(dict.fromkeys(name for name, _ in wanted))
    for tensors in trials.float_results(cases, names) if cases and names else ():
        for name, axis in dict.fromkeys(wanted):
            if (x := np.moveaxis(tensors[name], axis, -1)).size:
                if (name, axis) not in found:
                    found[name, axis] = Statistics(x.shape[-1], correlates=(name, axis) in correlated)
                with np.errstate(over="ignore", invalid="ignore"):
                    found[name, axis].add(x.reshape(-1, x.shape[-1]))
    return found
