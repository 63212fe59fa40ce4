"""Tree ensembles. `tree_attributes` reads a forest, `traversal` scores it, and here the scores become results."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import FALSE, TRUE, Buffer, Expr, cast, const, equal, same, select
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, converted, require, table
from compiler.ops.common import FLOATS, one_of, require_dtype
from compiler.ops.ml.common import as_rows, class_labels
from compiler.ops.ml.forest import Forest
from compiler.ops.ml.scores import POST_TRANSFORMS, best_labels, for_two_classes, transformed
from compiler.ops.ml.traversal import IDENTITIES, forest_scores
from compiler.ops.ml.tree_attributes import IndexedNodes, NumberedNodes, floats_of, require_targets
from compiler.ops.registry import operator

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
"""Each has the primitive that combines its weights. They are in the order in which TreeEnsemble numbers them."""

IsScored = Callable[[Size, Size], Expr]
"""Tells whether any of the leaves that a row reaches has a weight for a class."""


@operator("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    x: Buffer, *, nodes: IndexedNodes, n_targets: int, aggregate_function: int = 1, post_transform: int = 0
) -> Buffer:
    require_dtype("the features", FLOATS, x)
    aggregate = list(_AGGREGATES)[one_of("aggregate_function", aggregate_function, range(len(_AGGREGATES)))]
    transform = POST_TRANSFORMS[one_of("post_transform", post_transform, range(len(POST_TRANSFORMS)))]
    return transformed(_aggregated(as_rows(x, x.dtype), nodes.forest(x.dtype), n_targets, aggregate), transform)


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Buffer,
    *,
    nodes: NumberedNodes,
    n_targets: int,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: np.ndarray | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: np.ndarray | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
) -> Buffer:
    dtype = nodes.working_type(x.dtype)
    weights = floats_of("target_weights", target_weights, target_weights_as_tensor, dtype)
    forest, _ = nodes.forest(target_treeids, target_nodeids, target_ids, weights)
    aggregate = one_of("aggregate_function", aggregate_function, _AGGREGATES)
    scores = _aggregated(as_rows(x, dtype), forest, n_targets, aggregate)
    base = floats_of("base_values", base_values, base_values_as_tensor, dtype)
    require(len(base) in (0, n_targets), f"there are {len(base)} base values for {n_targets} targets")
    if base.any():
        raw, offsets = scores, table(base)
        scores = compute(raw.shape, lambda i: raw[i] + offsets[i[1]])
    return transformed(converted(scores, DType.FLOAT32), post_transform)


def _aggregated(x: Buffer, forest: Forest, targets: int, aggregate: str) -> Buffer:
    """Returns the forest's scores. A target that no leaf gives a weight has a score of 0."""
    require_targets(forest, targets)
    combine = _AGGREGATES[aggregate]
    scores = forest_scores(x, forest, targets, combine)
    if aggregate == "SUM":
        return scores
    if aggregate == "AVERAGE":
        return compute(scores.shape, lambda i: scores[i] / len(forest.roots))
    return compute(scores.shape, lambda i: select(equal(scores[i], IDENTITIES[combine]), 0, scores[i]))


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Buffer,
    *,
    nodes: NumberedNodes,
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: np.ndarray | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    base_values: Sequence[float] = (),
    base_values_as_tensor: np.ndarray | None = None,
    post_transform: str = "NONE",
) -> tuple[Buffer, Buffer]:
    """Returns the labels and the scores. With fewer than three classes, the rules are onnxruntime's."""
    labels, dtype = class_labels(classlabels_int64s, classlabels_strings), nodes.working_type(x.dtype)
    weights = floats_of("class_weights", class_weights, class_weights_as_tensor, dtype)
    base = floats_of("base_values", base_values, base_values_as_tensor, dtype)
    require(len(base) <= len(labels), f"there are {len(base)} base values for {len(labels)} classes")
    forest, leaf_trees = nodes.forest(class_treeids, class_nodeids, class_ids, weights)
    require_targets(forest, len(labels))
    x = as_rows(x, dtype)
    if len(labels) == 2:
        return _two_classes(x, forest, leaf_trees, labels, base, post_transform)

    sums, offsets = forest_scores(x, forest, len(labels), "add"), table(np.pad(base, (0, len(labels) - len(base))))
    scores = compute(sums.shape, lambda i: sums[i] + offsets[i[1]])
    if len(labels) == 1:
        chosen = compute(x.shape[:1], lambda i: cast(scores[i[0], 0] > 0, DType.INT64))
    else:
        is_scored = _scored_classes(x, forest, leaf_trees, len(labels), always=len(base))
        chosen = best_labels(compute(sums.shape, lambda i: select(is_scored(*i), scores[i], -np.inf)), labels)
    return chosen, transformed(converted(scores, DType.FLOAT32), post_transform)


def _two_classes(
    x: Buffer, forest: Forest, leaf_trees: Array, labels: Array, base: Array, post_transform: str
) -> tuple[Buffer, Buffer]:
    """Converters give weights to the first class only, and mean them as the second's score. That score is a
    probability if no weight is negative, and otherwise a margin. The other cases do as onnxruntime does."""
    rows, used = x.shape[0], np.unique(forest.weights.targets)
    sums = forest_scores(x, forest, int(used.max(initial=0)) + 1, "add")
    is_scored = _scored_classes(x, forest, leaf_trees, 2)

    def pair(row: Size) -> tuple[Expr, Expr]:
        first: Expr = sums[row, 0] + base[0].item() if len(base) else sums[row, 0]
        second: Expr = sums[row, 1] if 1 in used else const(0, x.dtype)
        if len(base) == 2:
            second = sums[row, 0] + base[1].item()
            first = select(is_scored(row, 1), -second, first)
        return select(is_scored(row, 0), first, 0), select(is_scored(row, 1), second, 0)

    is_probability = len(used) == 1 and not (forest.weights.values < 0).any()
    negative, positive = labels.tolist() if len(used) == 1 else (0, 1)

    def label(i: Shape) -> Expr:
        first, second = pair(i[0])
        return select(select(is_scored(i[0], 1), second, first) > (0.5 if is_probability else 0), positive, negative)

    def from_both() -> Buffer:
        scores = compute([rows, 2], lambda i: cast(select(same(i[1], 0), *pair(i[0])), DType.FLOAT32))
        return transformed(scores, post_transform)

    def from_first() -> Buffer:
        return for_two_classes(
            rows, lambda row: cast(pair(row)[0], DType.FLOAT32), post_transform, is_probability=is_probability
        )

    chosen = compute([rows], label)
    if len(base) == 2 or is_scored(0, 1) is TRUE:
        return chosen, from_both()
    if is_scored(0, 1) is FALSE:
        return chosen, from_first()
    both, first = from_both(), from_first()
    return chosen, compute([rows, 2], lambda i: select(is_scored(i[0], 1), both[i], first[i]))


def _scored_classes(x: Buffer, forest: Forest, leaf_trees: Array, classes: int, always: int = 0) -> IsScored:
    """onnxruntime tells a class without a weight from one whose weights add up to 0. The first `always` classes count
    as scored. In a converter's model the answer is the same for every row; otherwise the forest is walked again."""
    leaves, targets = np.divmod(np.unique(forest.weights.leaves * classes + forest.weights.targets), classes)
    _, trees, leaf_counts = np.unique(leaf_trees, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(trees[leaves] * classes + targets, return_counts=True)
    is_certain = np.arange(classes) < always
    is_certain[pairs[counts == leaf_counts[pairs // classes]] % classes] = True  # All of some tree's leaves have it.

    certain, hits = table(is_certain), None
    if not is_certain[targets].all():
        ones = replace(forest.weights, values=np.ones_like(forest.weights.values))
        hits = forest_scores(x, replace(forest, weights=ones), classes, "add")

    def is_scored(row: Size, target: Size) -> Expr:
        known = const(is_certain[target], DType.BOOL) if isinstance(target, int) else certain[target]
        return TRUE if is_certain.all() else known | (hits[row, target] > 0) if hits else known

    return is_scored
