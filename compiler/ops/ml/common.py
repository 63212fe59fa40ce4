"""What the operators of `ai.onnx.ml` share: rows of features, weights held in attributes, and class labels."""

from collections.abc import Callable, Sequence

import numpy as np

from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import Buffer, Expr, trusted_index
from compiler.ir.sizes import Size
from compiler.ir.tensor import Unsupported, compute, converted, reduce, require, table
from compiler.ops.common import require_dtype, require_equal, show
from compiler.ops.shaping import reshaped

NUMBERS = DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64


def as_rows(x: Buffer, dtype: DType = DType.FLOAT32) -> Buffer:
    """Returns the features as a matrix of `dtype` with a row for each example. A vector is one example."""
    require_dtype("the features", NUMBERS, x)
    require(x.rank in (1, 2), f"the features must be a vector or a matrix, but have shape {show(x.shape)}")
    return converted(x if x.rank == 2 else reshaped(x, [1, *x.shape]), dtype)


def float_table(name: str, values: Sequence[float], length: int) -> Buffer:
    require(len(values) == length, f"{name} must have {length} values, but has {len(values)}")
    return table(np.array(values, np.float32))


def weight_rows(name: str, values: Sequence[float], count: int, features: Size) -> Buffer:
    """Returns an attribute's values as a matrix of `count` rows, each with a value for every feature."""
    require(count > 0 and len(values) % count == 0, f"the {len(values)} values of {name} do not make {count} rows")
    require_equal(features, len(values) // count, f"the number of features and the length of a row of {name}")
    return table(np.array(values, np.float32).reshape(count, len(values) // count))


def dot_products(x: Buffer, weights: Buffer, finish: Callable[[Expr, Size], Expr]) -> Buffer:
    """Multiplies each row of `x` by each row `n` of `weights`, and gives `finish(product, n)`."""
    count, depth = weights.shape
    return compute(
        [x.shape[0], count], lambda i: finish(reduce("add", [depth], lambda k: x[i[0], *k] * weights[i[1], *k]), i[1])
    )


def refuse_strings(*attributes: Sequence[str] | None) -> None:
    """The frontend replaces strings by numbers wherever it can, so any that reach a definition cannot be compiled."""
    if any(attributes):
        raise Unsupported("it works on strings, which are taken only as class labels in the model's main graph")


def class_labels(numbers: Sequence[int], strings: Sequence[str]) -> Array:
    refuse_strings(strings)
    require(len(numbers) > 0, "it needs class labels")
    return np.array(numbers, np.int64)


def label_at(labels: Array, position: Expr) -> Expr:
    return table(labels)[trusted_index(position, len(labels))]
