"""Computes a forest's scores, by walking tables in loops whose size does not depend on the forest's.

Each node has a **slot** in the tables, and the two children of a branch lie side by side. So one step is

    slot = first_child[slot] + not (row[column[slot]] <= threshold[slot])

with no jump for the CPU to mispredict. A leaf has a threshold of NaN and names the slot before its own, so that a walk
which has reached it stays there. Each step must wait for the loads of the step before it. A **group** of trees is
therefore walked in lockstep, which keeps the CPU busy even on a single row. A task takes a block of rows through one
group after another, so a group's nodes stay in the cache for the whole block.

The leaves' weights are combined in the trees' order, as onnxruntime does on one thread. Votes often tie, and then the
order of the sum decides the class.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np

from compiler.ir import sizes
from compiler.ir.builder import Builder
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import TRUE, Buffer, Expr, apply, cast, check, equal, index, non_negative, trusted_index
from compiler.ir.sizes import Size
from compiler.ir.tensor import declare, procedure, require, table
from compiler.ops.ml.forest import Forest, simplified

IDENTITIES = {"add": 0.0, "min": np.inf, "max": -np.inf}
"""For each way to combine weights, this is the score of a target that no leaf has given a weight."""

_UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_MOST_TREES_IN_GROUP = 10  # x86-64 has registers for this many slots, beside the addresses that a step needs.
_ROWS_PER_TASK = 128


def forest_scores(x: Buffer, forest: Forest, targets: int, combine: str) -> Buffer:
    """Returns the scores of each row of `x`. `combine` is a key of `IDENTITIES`."""
    tables = _Tables(forest, targets, combine)
    rows, features = x.shape
    needed = int(forest.branches.features.max(initial=-1)) + 1
    require(non_negative(features - needed), f"the trees read {needed} features, but a row has {features}")
    scores = declare(x.dtype, [rows, targets])
    with procedure(scores) as b, b.tasks("block", [sizes.ceil_divide(rows, _ROWS_PER_TASK)]) as (block,):
        start = block * _ROWS_PER_TASK
        count = sizes.least(rows - start, _ROWS_PER_TASK)
        columns = b.allocate("columns", x.dtype, [min(sizes.largest(rows), _ROWS_PER_TASK), 1 + tables.signs.size])
        with b.loop("row", count) as row:
            b.store(columns[row, 0], 0)
            with b.loop("column", tables.signs.size) as column:
                feature = x[start + row, trusted_index(tables.features[column], features)]
                b.store(columns[row, 1 + column], feature * tables.signs[column])
            with b.loop("target", targets) as target:
                b.store(scores[start + row, target], IDENTITIES[combine])
        with b.loop("group", tables.groups) as group, b.loop("row", count) as row:
            tables.add_weights(b, scores, start + row, tables.walk(b, group, columns, row))
    return scores


class _Tables:
    """The constants that a forest is compiled to, and the code that reads them.

    A **column** is a feature or its negative. Leaves, and only leaves, read column 0, which holds no feature. The first
    slots are the roots, and fill whole groups."""

    def __init__(self, forest: Forest, targets: int, combine: str) -> None:
        tests, trees = simplified(forest), len(forest.roots)
        self._combine, self.groups = combine, -(-trees // _MOST_TREES_IN_GROUP)
        self._group_size = -(-trees // self.groups)
        padding = self.groups * self._group_size - trees  # Each of these trees is a leaf without weights.
        nodes = np.concatenate([forest.roots, np.full(padding, ~forest.leaf_count), tests.children.ravel()])
        is_branch = nodes >= 0
        branches = nodes[is_branch]

        signed, column_of = np.unique(2 * tests.features + tests.is_negated, return_inverse=True)
        links = np.stack([np.zeros(len(nodes), np.int32), np.arange(-1, len(nodes) - 1, dtype=np.int32)], axis=1)
        links[is_branch] = np.stack([1 + column_of[branches], trees + padding + 2 * branches], axis=1)
        thresholds = np.full(len(nodes), np.nan, tests.thresholds.dtype)
        thresholds[is_branch] = tests.thresholds[branches]

        self.features, self.signs = table(signed // 2), table((1 - signed % 2 * 2).astype(thresholds.dtype))
        self._links, self._thresholds = table(links), table(thresholds)
        leaves = np.where(is_branch, forest.leaf_count, ~nodes)
        weights, columns = _leaf_rows(forest, targets, combine)
        self._weights, self._targets = table(weights[leaves]), None if columns is None else table(columns[leaves])

    def walk(self, b: Builder, group: Size, columns: Buffer, row: Size) -> list[Size]:
        """Emits the walk of one row down the trees of a group, and returns the slots of the leaves that it reaches."""
        slots = [b.local("slot", index(group * self._group_size + tree)) for tree in range(self._group_size)]

        def following(slot: Expr) -> Expr:
            # The check also ends a basic block. Without it, LLVM joins the walks into gathers, which are half as fast.
            at = self._slot(check(slot < self._thresholds.size, slot, "the table of a tree is damaged"))
            passes = columns[row, trusted_index(self._links[at, 0], columns.shape[1])] <= self._thresholds[at]
            return cast(self._links[at, 1], DType.INT64) + cast(~passes, DType.INT64)

        is_walking = b.local("is_walking", TRUE)
        with b.repeat_while(is_walking):
            for slot in slots:
                b.assign(slot, following(slot))
            next_columns: list[Expr] = [self._links[self._slot(slot), 0] for slot in slots]
            b.assign(is_walking, ~equal(reduce(or_, next_columns), 0))
        return list(map(self._slot, slots))

    def add_weights(self, b: Builder, scores: Buffer, row: Size, leaves: Sequence[Size]) -> None:
        """Emits the combining of the weights in the slots `leaves` with a row's scores."""

        def combined(total: Expr, weight: Expr) -> Expr:
            return apply(self._combine, total, weight)

        width = self._weights.shape[1]
        if self._targets is None:
            with b.loop("target", width) as target:
                weights: list[Expr] = [self._weights[leaf, target] for leaf in leaves]
                b.store(scores[row, target], reduce(combined, [scores[row, target], *weights]))
            return
        for leaf in leaves:
            with b.loop("entry", width) as entry:
                score = scores[row, trusted_index(self._targets[leaf, entry], scores.shape[1])]
                b.store(score, combined(score, self._weights[leaf, entry]))

    def _slot(self, number: Expr) -> Size:
        return trusted_index(number, self._thresholds.size)


def _leaf_rows(forest: Forest, targets: int, combine: str) -> tuple[Array, Array | None]:
    """Returns a row of weights for each leaf, and a last row that changes no score.

    If leaves have weights for most targets, as in a random forest, a row has a weight for every target. Otherwise, as
    in boosting with a tree for each class, it has only the leaf's own, and a second array names their targets."""
    entries, rows = forest.weights, forest.leaf_count + 1
    counts = np.bincount(entries.leaves, minlength=rows)
    width = max(int(counts.max()), 1)
    if 2 * width >= targets:
        dense = np.full((rows, targets), IDENTITIES[combine], entries.values.dtype)
        _UFUNCS[combine].at(dense.reshape(-1), entries.leaves * targets + entries.targets, entries.values)
        return dense, None
    order = np.argsort(entries.leaves, kind="stable")
    leaves = entries.leaves[order]
    places = leaves, np.arange(len(order)) - (np.cumsum(counts) - counts)[leaves]
    weights, columns = np.full((rows, width), IDENTITIES[combine], entries.values.dtype), np.zeros((rows, width), "i4")
    weights[places], columns[places] = entries.values[order], entries.targets[order]
    return weights, columns
