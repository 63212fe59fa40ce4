"""Support vector machines, in the form in which libsvm stores them. Without support vectors, a model is linear."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations

import numpy as np

from compiler.ir.builder import Builder
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import (
    TRUE,
    Buffer,
    Expr,
    apply,
    below,
    cast,
    const,
    equal,
    maximum,
    minimum,
    same,
    select,
    trusted_index,
)
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, declare, procedure, reduce, require, table
from compiler.ops.activations import sigmoid
from compiler.ops.common import elementwise, one_of
from compiler.ops.ml.common import as_rows, class_labels, dot_products, float_table, weight_rows
from compiler.ops.ml.linear import linear_scores
from compiler.ops.ml.scores import best_labels, for_two_classes, transformed
from compiler.ops.registry import operator

# These three are libsvm's. The iteration stops early, so other values would give other probabilities.
_LEAST_PROBABILITY = 1e-7
_COUPLING_TOLERANCE = 0.005
_MOST_COUPLING_ROUNDS = 100


@dataclass(frozen=True, kw_only=True)
class Kernel:
    kernel_type: str = "LINEAR"
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0)
    support_vectors: Sequence[float] = ()

    def values(self, x: Buffer, count: int) -> Buffer:
        """Returns the kernel's value for each row of `x` and each of the `count` support vectors."""
        require(len(self.kernel_params) in (0, 3), "kernel_params must hold gamma, coef0 and the degree")
        gamma, offset, degree = self.kernel_params or (0, 0, 0)
        vectors = weight_rows("support_vectors", self.support_vectors, count, x.shape[1])
        match one_of("kernel_type", self.kernel_type, ["LINEAR", "POLY", "RBF", "SIGMOID"]):
            case "RBF":
                return compute([x.shape[0], count], lambda i: apply("exp", -gamma * _squared_distance(x, vectors, *i)))
            case "POLY":
                return dot_products(x, vectors, lambda dot, _: apply("pow", gamma * dot + offset, degree))
            case "SIGMOID":
                return dot_products(x, vectors, lambda dot, _: apply("tanh", gamma * dot + offset))
        return dot_products(x, vectors, lambda dot, _: dot)


def _squared_distance(a: Buffer, b: Buffer, i: Size, j: Size) -> Expr:
    """Sums the squared differences of two rows. Expanding the square into products would lose small distances."""
    return reduce("add", [b.shape[1]], lambda k: apply("pow", a[i, *k] - b[j, *k], 2))


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Buffer,
    *,
    kernel: Kernel,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Buffer:
    """As in onnxruntime, `post_transform` has no effect."""
    features = kernel.values(as_rows(x), n_supports) if n_supports else as_rows(x)
    scores = linear_scores(features, coefficients, rho[:1], 1)
    return elementwise(lambda score: select(score > 0, const(1, score.dtype), -1), scores) if one_class else scores


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Buffer,
    *,
    kernel: Kernel,
    coefficients: Sequence[float],
    rho: Sequence[float],
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Buffer, Buffer]:
    """Returns the labels and the scores. Each pair of classes has a decision, which is a vote for one of the two.

    The scores are the decisions, or with `prob_a` and `prob_b` the classes' probabilities."""
    labels, x = class_labels(classlabels_ints, classlabels_strings), as_rows(x)
    rows, classes = x.shape[0], len(labels)
    if not any(vectors_per_class):
        scores = linear_scores(x, coefficients, [*rho[:1]] * classes, classes)
        chosen = best_labels(scores, labels)
        if classes == 2 and not prob_a:
            chosen = _second_if_confident(scores, chosen, int(labels[1]), min(coefficients, default=0) >= 0)
        return chosen, transformed(scores, post_transform)

    is_counted = len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0
    require(is_counted, f"vectors_per_class must hold a count for each of {classes} classes, which must be two or more")
    pairs = np.array(list(combinations(range(classes), 2)))
    values, offsets = kernel.values(x, sum(vectors_per_class)), float_table("rho", rho, len(pairs))
    weights = table(_pair_weights(coefficients, vectors_per_class, pairs))
    decisions = dot_products(values, weights, lambda dot, pair: dot + offsets[pair])
    chosen = best_labels(_votes(decisions, table(pairs), classes), labels)
    if prob_a or prob_b:
        slopes, shifts = float_table("prob_a", prob_a, len(pairs)), float_table("prob_b", prob_b, len(pairs))
        pairwise = elementwise(_platt_probability, decisions, slopes, shifts)
        return chosen, transformed(_coupled(pairwise, pairs, classes), post_transform)
    if classes > 2:
        return chosen, transformed(decisions, post_transform)
    is_probability = post_transform != "NONE"
    return chosen, for_two_classes(rows, lambda row: decisions[row, 0], post_transform, is_probability=is_probability)


def _second_if_confident(scores: Buffer, best: Buffer, second: int, has_no_negative_weight: bool) -> Buffer:
    """For a linear model of two classes, onnxruntime chooses the second wherever the higher score is high enough."""

    def label(i: Shape) -> Expr:
        top = maximum(scores[i[0], 0], scores[i[0], 1])
        return select(top >= 0.5 if has_no_negative_weight else top > 0, second, best[i])

    return compute(best.shape, label)


def _pair_weights(coefficients: Sequence[float], counts: Sequence[int], pairs: Array) -> Array:
    """Returns each support vector's weight in each pair's decision, which is 0 unless its class is in the pair.

    The vectors are grouped by class. `coefficients` has a column for each, with a row for each of the other classes."""
    shape = len(counts) - 1, sum(counts)
    message = f"coefficients must have {shape[0] * shape[1]} values, but has {len(coefficients)}"
    require(len(coefficients) == shape[0] * shape[1], message)
    given, weights = np.reshape(coefficients, shape), np.zeros((len(pairs), shape[1]), np.float32)
    spans = [slice(end - count, end) for count, end in zip(counts, accumulate(counts))]
    for row, (first, second) in zip(weights, pairs):
        row[spans[first]], row[spans[second]] = given[second - 1, spans[first]], given[first, spans[second]]
    return weights


def _votes(decisions: Buffer, pairs: Buffer, classes: int) -> Buffer:
    def is_vote_for(row: Size, candidate: Size, pair: Size) -> Expr:
        return cast(equal(select(decisions[row, pair] > 0, pairs[pair, 0], pairs[pair, 1]), candidate), DType.INT32)

    rows, count = decisions.shape
    return compute([rows, classes], lambda i: reduce("add", [count], lambda k: is_vote_for(*i, *k)))


def _platt_probability(decision: Expr, slope: Expr, shift: Expr) -> Expr:
    """Returns the probability of a pair's first class, given that the class is one of the two."""
    return minimum(maximum(sigmoid(-(decision * slope + shift)), _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)


def _coupled(pairwise: Buffer, pairs: Array, classes: int) -> Buffer:
    """Turns the pairs' probabilities into the classes', by the second method of Wu, Lin and Weng (2004).

    With `r[i, j]` the probability of class `i` against `j`, it minimises the sum of all
    `(r[j, i] * p[i] - r[i, j] * p[j]) ** 2` over the `p` that add up to 1. That sum is a quadratic form `p Q p`."""
    rows, numbers = pairwise.shape[0], np.zeros((classes, classes), np.int32)
    numbers[pairs[:, 0], pairs[:, 1]] = np.arange(len(pairs))
    pair_of = table(numbers + numbers.T)

    def against(row: Size, i: Size, j: Size) -> Expr:
        of_first = pairwise[row, trusted_index(pair_of[i, j], len(pairs))]
        return select(same(i, j), 0, select(below(i, j), of_first, 1 - of_first))

    def entry(row: Size, i: Size, j: Size) -> Expr:
        return select(same(i, j), diagonal[row, i], -r[row, j, i] * r[row, i, j])

    r = compute([rows, classes, classes], lambda i: against(*i))
    diagonal = compute(
        [rows, classes], lambda i: reduce("add", [classes], lambda k: apply("pow", r[i[0], *k, i[1]], 2))
    )
    forms, probabilities = compute(r.shape, lambda i: entry(*i)), declare(DType.FLOAT32, [rows, classes])
    with procedure(probabilities) as b, b.tasks("row", [rows]) as (row,):
        p = _minimise(b, forms, row, classes)
        with b.loop("i", classes) as i:
            b.store(probabilities[row, i], p[i])
    return probabilities


def _minimise(b: Builder, forms: Buffer, row: Size, classes: int) -> Buffer:
    """Emits a coordinate descent on `p Q p`, where Q is `forms[row]`, and returns `p`.

    At the minimum, every element of the gradient `Q p` equals the form's value."""
    p, gradient = (b.allocate(name, DType.FLOAT32, [classes]) for name in ("p", "gradient"))
    with b.loop("i", classes) as i:
        b.store(p[i], 1 / classes)
    is_far, rounds = b.local("is_far", TRUE), b.local("rounds", const(0, DType.INT32))
    with b.repeat_while(is_far & (rounds < _MOST_COUPLING_ROUNDS)):
        b.assign(rounds, rounds + 1)
        value, error = (b.local(name, const(0, DType.FLOAT32)) for name in ("value", "error"))
        with b.loop("i", classes) as i:
            b.store(gradient[i], 0)
            with b.loop("j", classes) as j:
                b.store(gradient[i], gradient[i] + forms[row, i, j] * p[j])
            b.assign(value, value + p[i] * gradient[i])
        with b.loop("i", classes) as i:
            b.assign(error, maximum(error, abs(gradient[i] - value)))
        b.assign(is_far, error >= _COUPLING_TOLERANCE / classes)
        with b.when(is_far), b.loop("i", classes) as i:
            step = b.local("step", (value - gradient[i]) / forms[row, i, i])
            total = b.local("total", 1 + step)
            b.assign(value, (value + step * (step * forms[row, i, i] + 2 * gradient[i])) / total / total)
            b.store(p[i], p[i] + step)
            with b.loop("j", classes) as j:
                b.store(gradient[j], (gradient[j] + step * forms[row, i, j]) / total)
                b.store(p[j], p[j] / total)
    return p
