"""Measures how far rounding alone moves a model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.ir.dtypes import Array
from compiler.verify.compare import distance, holds_floats, largest_finite, resolution_of, scale_of
from compiler.verify.oracle.answers import Refused, Tensors
from compiler.verify.oracle.nodewise import Nodewise, Run
from compiler.verify.oracle.noise import MARGIN, Noise

_NARROW = 2.0**-8  # A slack below this share of an output's scale hides no fault that matters.
_RELATIVE = 1e-4  # Any tolerance covers this share of a value.
_FAR = 16  # An error of this many times the slack cannot come from rounding.
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Sensitivity:
    """A precise run's outputs, and how far runs with noise moved each. A change of shape counts as infinitely far."""

    centre: Tensors
    spreads: Mapping[str, float]

    @property
    def slacks(self) -> dict[str, float]:
        return {name: MARGIN * spread for name, spread in self.spreads.items()}

    @property
    def shares(self) -> dict[str, float]:
        """The spreads, as shares of each output's largest value, up to 1."""
        peaks = {name: largest_finite(values) for name, values in self.centre.items()}
        return {y: spread / peaks[y] if spread < peaks[y] else float(spread > 0) for y, spread in self.spreads.items()}

    def is_narrow(self, name: str) -> bool:
        """Whether a fault would still show beside the output's slack."""
        return self.slacks[name] <= self._narrow(name)

    def is_far(self, name: str, got: Array) -> bool:
        """Whether a library's output is off by much more than rounding can explain."""
        return farthest(got, self.centre[name]) > max(_FAR * self.slacks[name], self._narrow(name))

    def _narrow(self, name: str) -> float:
        values = self.centre[name]
        return max(_NARROW, 4 * float(resolution_of(values).eps)) * scale_of(values) if holds_floats(values) else 0


def measure(oracle: Nodewise, feeds: Tensors, names: Sequence[str], runs: int) -> Sensitivity:
    centre, spreads = oracle.outputs(feeds, names, Run()), dict.fromkeys(names, 0.0)
    for number in range(runs):
        try:
            moved = oracle.outputs(feeds, names, Run(noise=Noise(number, oracle.facts.roundings)))
        except Refused:  # The noise has pushed an index out of its range.
            return Sensitivity(centre, dict.fromkeys(names, np.inf))
        spreads = {name: max(spread, farthest(moved[name], centre[name])) for name, spread in spreads.items()}
    return Sensitivity(centre, spreads)


def farthest(a: Array, b: Array) -> float:
    """Returns the largest distance that no relative tolerance covers, so that a mask's own rounding does not count."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return np.inf
    share, found = max(_RELATIVE, float(resolution_of(a).eps)) if holds_floats(a) else 0, 0.0
    for left, right in zip(*(np.array_split(x.ravel(), x.size // _CHUNK + 1) for x in (a, b))):
        apart = distance(left, right)
        with np.errstate(invalid="ignore"):
            found = max(found, float(np.max(apart, initial=0, where=~(apart < share * np.abs(right)))))
    return found
