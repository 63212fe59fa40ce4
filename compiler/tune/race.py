"""Decides whether one library is faster than another by more than the noise.

A machine's speed drifts, so the two take turns, and each pair of turns gives one ratio. The verdict is a sign test on
those ratios. It assumes nothing of the noise, which is far from normal when a neighbour takes the core."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from compiler.ir.origins import Origin
from compiler.tune.trials import Profile, Trial, Workload

_SLOW_SECONDS = 0.06  # A model that runs several times within this time gets that many times the pairs.
_MOST_TIMES_MORE = 3
_LEAST_GAIN = 1.005  # Where a library happens to lie in memory changes its speed by about this much.


@dataclass(frozen=True)
class Gain:
    """The ratios of the old time to the new one, in pairs of turns."""

    ratios: Sequence[float]

    @property
    def speedup(self) -> float:
        return statistics.median(self.ratios)

    @property
    def chance(self) -> float:
        """How likely an equally fast library would be to win this many of the pairs, or more."""
        pairs, wins = len(self.ratios), sum(ratio > 1 for ratio in self.ratios)
        return sum(math.comb(pairs, n) for n in range(wins, pairs + 1)) / (1 << pairs)

    def holds(self, most_chance: float) -> bool:
        return self.speedup >= _LEAST_GAIN and self.chance <= most_chance


@dataclass(frozen=True)
class Race:
    old: Trial
    new: Trial
    pairs: Sequence[tuple[Profile, Profile]]

    @classmethod
    def run(cls, workload: Workload, old: Trial, new: Trial, least_pairs: int) -> "Race":
        """A quick model gets more pairs. The order alternates, so that a steady drift favours neither."""

        def pair(is_reversed: bool) -> tuple[Profile, Profile]:
            first, second = map(workload.profile, (new, old) if is_reversed else (old, new))
            return (second, first) if is_reversed else (first, second)

        first = pair(is_reversed=False)
        more = min(int(_SLOW_SECONDS / max(sum(first[0].values()), 1e-9)), _MOST_TIMES_MORE)
        return cls(old, new, [first, *(pair(n % 2 == 1) for n in range(1, least_pairs * max(more, 1)))])

    @property
    def whole(self) -> Gain:
        return Gain([_ratio(sum(old.values()), sum(new.values())) for old, new in self.pairs])

    def on(self, nodes: Collection[Origin]) -> Gain:
        """The gain in the kernels of these nodes."""
        return Gain([_ratio(self.old.seconds_for(nodes, a), self.new.seconds_for(nodes, b)) for a, b in self.pairs])


def _ratio(old: float, new: float) -> float:
    return old / new if new else 1.0
