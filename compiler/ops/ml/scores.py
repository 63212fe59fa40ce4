"""Turns a model's raw scores into its results: the attribute `post_transform`, and the choice of a class."""

import math
from collections.abc import Callable

from compiler.ir.dtypes import Array
from compiler.ir.expr import Buffer, Expr, apply, same, select
from compiler.ir.reductions import ARG_MAX
from compiler.ir.sizes import Size
from compiler.ir.tensor import Unsupported, compute
from compiler.ops.activations import sigmoid
from compiler.ops.common import elementwise, one_of
from compiler.ops.elementwise import is_nan
from compiler.ops.ml.common import label_at
from compiler.ops.normalization import softmax_over
from compiler.ops.reductions import position_of, reduced

POST_TRANSFORMS = "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"
"""They are in the order in which onnxruntime reads TreeEnsemble's numbers. ONNX's text swaps LOGISTIC and SOFTMAX."""

_WINITZKI = 0.147  # This is the constant in Winitzki's approximation of the inverse error function.
_ZERO_SCORE = 1e-7  # SOFTMAX_ZERO takes a score of at most this magnitude for zero.


def transformed(scores: Buffer, post_transform: str) -> Buffer:
    """Applies the transform to each row. As in onnxruntime, only PROBIT has an effect on a single column."""
    one_of("post_transform", post_transform, POST_TRANSFORMS)
    if post_transform == "PROBIT":
        return elementwise(_probit, scores)
    if post_transform == "NONE" or scores.shape[1] == 1:
        return scores
    if post_transform == "LOGISTIC":
        return elementwise(sigmoid, scores)
    return softmax_over(scores, [1]) if post_transform == "SOFTMAX" else _softmax_of_nonzero(scores)


def for_two_classes(rows: Size, score: Callable[[Size], Expr], post_transform: str, *, is_probability: bool) -> Buffer:
    """Returns a column for each of two classes, from a model that scores only the second.

    The first class gets the complement of a probability, or else the negated score. Only LOGISTIC is applied."""
    if one_of("post_transform", post_transform, POST_TRANSFORMS) == "PROBIT":
        raise Unsupported("PROBIT of one score for two classes leaves the second class's result undefined")

    def element(row: Size, is_first: Expr) -> Expr:
        if post_transform == "LOGISTIC":
            return sigmoid(select(is_first, -score(row), score(row)))
        return select(is_first, 1 - score(row) if is_probability else -score(row), score(row))

    return compute([rows, 2], lambda i: element(i[0], same(i[1], 0)))


def best_labels(scores: Buffer, labels: Array) -> Buffer:
    """Returns the label of each row's highest score. The first class wins a tie."""

    def comparable(row: Size, column: Size) -> Expr:
        """onnxruntime starts from the first score and moves only to a greater one, so NaN wins only in that place."""
        score = scores[row, column]
        return select(is_nan(score) & ~same(column, 0), -math.inf, score) if score.dtype.is_float else score

    best = position_of(ARG_MAX, compute(scores.shape, lambda i: comparable(*i)), [1])
    return compute(scores.shape[:1], lambda i: label_at(labels, best[i[0], 0]))


def _probit(probability: Expr) -> Expr:
    """Approximates the normal distribution's quantile to about 0.2%, by the formula that onnxruntime uses."""
    centred = 2 * probability - 1
    log = apply("log", (1 - centred) * (1 + centred))
    half = 2 / (math.pi * _WINITZKI) + log / 2
    magnitude = apply("sqrt", apply("sqrt", half * half - log * (1 / _WINITZKI)) - half)
    return math.sqrt(2) * select(centred < 0, -magnitude, magnitude)


def _softmax_of_nonzero(scores: Buffer) -> Buffer:
    """A softmax in which a score of zero stays zero, and adds nothing to the sum."""

    def is_counted(score: Expr) -> Expr:
        return abs(score) > _ZERO_SCORE

    def power(score: Expr, top: Expr) -> Expr:
        return select(is_counted(score), apply("exp", score - top), score * apply("exp", -top))

    powers = elementwise(power, scores, reduced("max", scores.shape, [1], lambda i: scores[i]))
    total = reduced("add", scores.shape, [1], lambda i: select(is_counted(scores[i]), powers[i], 0))
    return elementwise(Expr.__truediv__, powers, total)
