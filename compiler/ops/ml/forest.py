"""A forest of decision trees as arrays, and its reduction to one kind of test.

ONNX's nodes have seven kinds of test, and each may send NaN either way. `simplified` turns them all into

    second if not (sign * feature <= threshold) else first

so that a step down a tree needs no branch. `x < t` becomes `x <= t'`, where `t'` is the float just below `t`. `x >= t`
becomes `-x <= -t`. NaN fails every comparison, and so goes to the second child; a node that sends it the other way
gets the opposite test, with its children swapped. A test for a set of values becomes a binary search among them.

Forests may have millions of nodes, so the work is done on whole arrays.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np

from compiler.ir.dtypes import Array
from compiler.ir.tensor import require

_MOST_EXACT_MEMBER = 30


class Mode(IntEnum):
    """The kinds of test, as TreeEnsemble numbers them."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Branches:
    """The inner nodes of all trees. `children` has a row for each, with the child for a true test first.

    A child, like a root, is the number of a branch or else `~n` for leaf `n`. Branches may share children."""

    features: Array
    modes: Array
    thresholds: Array
    is_nan_true: Array
    children: Array

    def joined(self, others: Self) -> Self:
        return type(self)(*(np.concatenate([getattr(self, x.name), getattr(others, x.name)]) for x in fields(self)))


@dataclass(frozen=True)
class Weights:
    """What the leaves give: entry `n` adds `values[n]` to the score `targets[n]` of a row that reaches `leaves[n]`."""

    leaves: Array
    targets: Array
    values: Array


@dataclass(frozen=True)
class Forest:
    """`members` has the values of each branch whose mode is BRANCH_MEMBER."""

    roots: Array
    branches: Branches
    leaf_count: int
    weights: Weights
    members: Mapping[int, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Tests:
    """Branches that all have the module's one kind of test."""

    features: Array
    is_negated: Array
    thresholds: Array
    children: Array


def simplified(forest: Forest) -> Tests:
    _require_no_cycle(forest.branches.children)
    branches = _without_sets(forest) if (forest.branches.modes >= Mode.BRANCH_EQ).any() else forest.branches
    is_negated = np.isin(branches.modes, [Mode.BRANCH_GTE, Mode.BRANCH_GT])
    is_strict = np.isin(branches.modes, [Mode.BRANCH_LT, Mode.BRANCH_GT])
    thresholds = np.where(is_negated, -branches.thresholds, branches.thresholds)
    thresholds = np.where(is_strict, _just_below(thresholds), thresholds)

    # The opposite of `x <= t` is `-x < -t`. No number is at most NaN, so the opposite of that test always holds.
    is_flipped = branches.is_nan_true
    opposites = np.where(np.isnan(thresholds), np.inf, _just_below(-thresholds))
    return Tests(
        branches.features,
        is_negated ^ is_flipped,
        np.where(is_flipped, opposites, thresholds),
        np.where(is_flipped[:, None], branches.children[:, ::-1], branches.children),
    )


def _just_below(values: Array) -> Array:
    """Returns each `t'` for which `x <= t'` means `x < t`. For minus infinity that is NaN, which no `x` is at most."""
    with np.errstate(over="ignore"):
        return np.where(values == -np.inf, np.nan, np.nextafter(values, -np.inf))


def _require_no_cycle(children: Array) -> None:
    """Removes the branches that have no parent, level by level. Any that are left are on a cycle, or below one."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parents == 0)
    while level.size:
        below = children[level]
        below, edges = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= edges
        level = below[parents[below] == 0]
    require(not parents.any(), "a tree has a cycle")


def _without_sets(forest: Forest) -> Branches:
    """Replaces the tests for equality and membership by comparisons.

    Converters write a categorical split as a chain of equalities that share their true child. It becomes one search."""
    old = forest.branches
    is_set, is_inverted = old.modes >= Mode.BRANCH_EQ, old.modes == Mode.BRANCH_NEQ
    inside, outside = np.where(is_inverted[:, None], old.children[:, ::-1], old.children).T
    is_nan_inside = old.is_nan_true & ~is_inverted  # NaN differs from everything, whatever the node says of it.
    following = np.maximum(outside, 0)
    is_link = is_set & (old.modes != Mode.BRANCH_MEMBER)
    is_continued = is_link & (outside >= 0) & is_link[following]
    is_continued &= (old.features == old.features[following]) & (inside == inside[following])
    entered = np.concatenate([forest.roots, inside, outside[~is_continued]])
    heads = np.intersect1d(entered, np.flatnonzero(is_set))

    searches, entries = _Searches(len(old.children)), []
    for head in heads:
        chain = [head]
        while is_continued[chain[-1]]:
            chain.append(outside[chain[-1]])
        bounds = _member_bounds(forest.members[head]) if head in forest.members else _bounds(old.thresholds[chain])
        outcomes = outside[chain[-1]], inside[head]
        entries.append(searches.add(old.features[head], bounds, outcomes, is_nan_inside[chain].any()))

    # Each head becomes a copy of its search's first branch. The later links of a chain can no longer be reached.
    new = replace(old, modes=np.where(is_set, Mode.BRANCH_LEQ, old.modes)).joined(searches.branches(old.thresholds))
    for column in fields(new):
        getattr(new, column.name)[heads] = getattr(new, column.name)[entries]
    return new


def _bounds(values: Array) -> Array:
    """Returns ascending bounds that cut the numbers into intervals, of which every second holds just one of `values`.

    An interval includes its upper bound. If NaN is the only value, no number is at most either bound."""
    values = np.unique(values[:1] if np.isnan(values).all() else values[~np.isnan(values)])
    return np.stack([_just_below(values), values], axis=1).ravel()


def _member_bounds(values: Array) -> Array:
    """Returns `_bounds` for BRANCH_MEMBER. Unless all the members are small and not negative, onnxruntime first rounds
    the feature toward zero, so each member's interval holds all the numbers that are rounded to it."""
    numbers = np.unique(values[~np.isnan(values)])
    if ((numbers >= 0) & (numbers <= _MOST_EXACT_MEMBER)).all() or (numbers != np.trunc(numbers)).any():
        return _bounds(values)
    lows = np.fmin(_just_below(numbers), np.where(numbers > 0, np.inf, numbers - 1))
    highs = np.fmax(numbers, np.where(numbers < 0, -np.inf, _just_below(numbers + 1)))
    return np.stack([lows, highs], axis=1).ravel()


class _Searches:
    """Collects the branches of binary searches, and numbers them from `first` on."""

    def __init__(self, first: int) -> None:
        self._first = first
        self._rows: list[tuple[Any, ...]] = []

    def add(self, feature: int, bounds: Array, outcomes: Sequence[int], is_nan_inside: bool) -> int:
        """Adds a search among the intervals between `bounds`, and returns its first branch.

        The intervals lead in turn to `outcomes[0]` and `outcomes[1]`."""
        nan_interval = int(is_nan_inside)

        def search(low: int, high: int) -> int:
            if low == high:
                return outcomes[low % 2]
            middle = (low + high) // 2
            children = search(low, middle), search(middle + 1, high)
            self._rows.append((feature, bounds[middle], nan_interval <= middle, children))
            return self._first + len(self._rows) - 1

        return search(0, len(bounds))

    def branches(self, like: Array) -> Branches:
        """Returns the branches, with thresholds of the same type as `like`."""
        features, thresholds, is_nan_true, children = ([row[n] for row in self._rows] for n in range(4))
        return Branches(
            np.array(features, np.int64),
            np.full(len(features), Mode.BRANCH_LEQ),
            np.array(thresholds, like.dtype),
            np.array(is_nan_true, bool),
            np.array(children, np.int64).reshape(-1, 2),
        )
