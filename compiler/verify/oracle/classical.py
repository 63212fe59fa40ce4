"""What verification must know of the classical models of `ai.onnx.ml`, which is how they round."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.frontend.ports.labels import ML_DOMAIN
from compiler.ir.dtypes import Array
from compiler.verify.compare import largest_finite
from compiler.verify.oracle.families import is_float
from compiler.verify.oracle.graphs import Node
from compiler.verify.oracle.noise import MARGIN, ROUNDING, Noise
from compiler.verify.oracle.precise import Apply

_EXACT = "ArrayFeatureExtractor", "Binarizer", "FeatureVectorizer", "Imputer", "LabelEncoder", "OneHotEncoder"


def is_classical(node: Node) -> bool:
    return bool(node.proto.domain == ML_DOMAIN)


def with_noise(node: Node, operands: Sequence[Any], apply: Apply, noise: Noise) -> Sequence[Any]:
    """Returns the node's results by `apply`, disturbed by as much as a right implementation may round them.

    A tree compares its features exactly, so they get no noise. With noise, a wrong turn at a threshold would pass."""
    op, place = node.origin.op, node.place
    if node.proto.op_type in _EXACT:
        return apply(operands)
    is_tree = node.proto.op_type.startswith("TreeEnsemble")
    results = apply(operands if is_tree else noise.on_operands(op, place, operands))
    if node.proto.op_type.endswith("Classifier") and len(results) == 2 and all(y is not None for y in results):
        results = [_with_ties_turned(node, *results, is_upward=noise.is_upward), results[1]]
    # A classifier's softmax or sigmoid may flush its tiniest scores, as the operators of those names do.
    return [noise.flushed(y) if is_float(y) else y for y in noise.on_results(op, place, results)]


def _with_ties_turned(node: Node, chosen: Array, scores: Array, *, is_upward: bool) -> Array:
    """Where classes tie but for rounding, gives the highest of their labels if `is_upward`, and else the lowest.

    A forest's votes often tie, and the order of their sum then decides. onnxruntime's depends on its threads."""
    labels = np.array([label for x in node.proto.attribute if x.name.startswith("classlabels") for label in x.ints])
    is_by_pairs = node.proto.op_type == "SVMClassifier" and len(labels) > 2  # Its scores do not decide its label.
    if is_by_pairs or scores.shape[1:] != labels.shape:
        return chosen
    is_best = scores >= scores.max(axis=1, keepdims=True) - MARGIN * ROUNDING * largest_finite(scores)
    candidates = np.where(is_best, labels, chosen[:, None])
    return np.where(is_best.sum(axis=1) > 1, candidates.max(axis=1) if is_upward else candidates.min(axis=1), chosen)
