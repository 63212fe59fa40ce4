"""Linear models."""

from collections.abc import Sequence

from compiler.ir.expr import Buffer, select
from compiler.ir.tensor import compute, require
from compiler.ops.ml.common import as_rows, class_labels, dot_products, float_table, weight_rows
from compiler.ops.ml.scores import best_labels, for_two_classes, transformed
from compiler.ops.registry import operator


def linear_scores(x: Buffer, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Buffer:
    """Returns `count` scores for each row of `x`."""
    weights = weight_rows("coefficients", coefficients, count, x.shape[1])
    offsets = float_table("intercepts", intercepts or [0] * count, count)
    return dot_products(x, weights, lambda product, n: product + offsets[n])


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Buffer,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Buffer:
    return transformed(linear_scores(as_rows(x), coefficients, intercepts, targets), post_transform)


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Buffer,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Buffer, Buffer]:
    """Returns the labels and the scores. `multi_class` only records how the model was trained."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(labels)
    is_valid = len(labels) == max(count, 2)
    require(is_valid, f"it needs a class for each intercept or two for one, but has {len(labels)} for {count}")
    scores = linear_scores(as_rows(x), coefficients, intercepts, count)
    if count > 1:
        return best_labels(scores, labels), transformed(scores, post_transform)
    rows, (negative, positive) = scores.shape[0], labels.tolist()
    chosen = compute([rows], lambda i: select(scores[i[0], 0] > 0, positive, negative))
    return chosen, for_two_classes(rows, lambda row: scores[row, 0], post_transform, is_probability=True)
