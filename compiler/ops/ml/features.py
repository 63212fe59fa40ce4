"""Operators that scale, fill in, pick and join features."""

from collections.abc import Sequence

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, below, cast, check, equal, guard, select, trusted_index
from compiler.ir.sizes import Shape, Size, product
from compiler.ir.tensor import compute, converted, require, table
from compiler.ops.common import elementwise, one_of, require_broadcast, require_dtype, require_equal, show, working_type
from compiler.ops.elementwise import is_nan
from compiler.ops.ml.common import NUMBERS, as_rows
from compiler.ops.reductions import reduced
from compiler.ops.registry import operator
from compiler.ops.shaping import concat, reshaped


def _per_feature(name: str, values: Sequence[float], dtype: DType, x: Buffer) -> Buffer:
    """Returns an attribute that has one value for all features, or one for each, to be broadcast against `x`."""
    constants = table(np.array(values, dtype.numpy))
    require_broadcast(constants, x.shape, name)
    return constants


@operator("ai.onnx.ml.Scaler")
def scaler(x: Buffer, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Buffer:
    require_dtype("the features", NUMBERS, x)
    dtype = working_type(x.dtype)
    offsets, scales = _per_feature("offset", offset, dtype, x), _per_feature("scale", scale, dtype, x)
    scaled = elementwise(lambda value, shift, factor: (value - shift) * factor, converted(x, dtype), offsets, scales)
    return converted(scaled, DType.FLOAT32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Buffer, *, norm: str = "MAX") -> Buffer:
    """Divides each row by its norm, unless that is 0. MAX is the greatest value, and not the greatest magnitude."""
    rows = as_rows(x)
    match one_of("norm", norm, ["MAX", "L1", "L2"]):
        case "MAX":
            norms = reduced("max", rows.shape, [1], lambda i: select(is_nan(rows[i]), -np.inf, rows[i]))
        case "L1":
            norms = reduced("add", rows.shape, [1], lambda i: abs(rows[i]))
        case _:
            norms = reduced("add", rows.shape, [1], lambda i: rows[i] * rows[i], lambda total: apply("sqrt", total))
    return reshaped(elementwise(lambda value, size: value / select(equal(size, 0), 1, size), rows, norms), x.shape)


@operator("ai.onnx.ml.Imputer")
def imputer(
    x: Buffer,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Buffer:
    require_dtype("the features", NUMBERS, x)
    name, values, missing = (
        ("imputed_value_floats", imputed_value_floats, replaced_value_float)
        if x.dtype.is_float
        else ("imputed_value_int64s", imputed_value_int64s, replaced_value_int64)
    )
    require(len(values) > 0, f"features of {x.dtype} need the attribute {name!r}")

    def filled(value: Expr, fill: Expr) -> Expr:
        return select(is_nan(value) if np.isnan(missing) else equal(value, missing), fill, value)

    return elementwise(filled, x, _per_feature(name, values, x.dtype, x))


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Buffer, *, threshold: float = 0.0) -> Buffer:
    def is_above(value: Expr) -> Expr:
        return check(~is_nan(value), value, "a feature is NaN") > threshold

    require_dtype("the features", NUMBERS, x)
    return compute(x.shape, lambda i: cast(is_above(cast(x[i], working_type(x.dtype))), x.dtype))


@operator("ai.onnx.ml.ArrayFeatureExtractor", moves_data=True)
def array_feature_extractor(x: Buffer, indices: Buffer) -> Buffer:
    """Picks along the last axis, by indices of any shape. A vector gives a matrix of one row."""
    require(x.rank > 0, "the features cannot be a scalar")
    require_dtype("the indices", [DType.INT64], indices)
    flat, (*outer, extent) = reshaped(indices, [indices.size]), x.shape

    def element(i: Shape) -> Expr:
        chosen = flat[i[-1]]
        inside = check((chosen >= 0) & (chosen < extent), chosen, "an index is out of bounds")
        return x[*i[: len(outer)], trusted_index(inside, extent)]

    return compute([*(outer or [1]), indices.size], element)


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*operands: Buffer, inputdimensions: Sequence[int]) -> Buffer:
    """Joins the operands' rows. Each is first cut, or padded with zeros, to its entry in `inputdimensions`."""
    fits = len(inputdimensions) == len(operands) > 0 and min(inputdimensions) >= 0
    require(fits, f"inputdimensions must hold a width for each of {len(operands)} inputs: {show(inputdimensions)}")

    def fitted(x: Buffer, width: Size) -> Buffer:
        rows = as_rows(reshaped(x, [x.shape[0], product(x.shape[1:])]) if x.rank > 2 else x)
        return compute([rows.shape[0], width], lambda i: guard(below(i[1], rows.shape[1]), rows[i], 0))

    return concat(*map(fitted, operands, inputdimensions), axis=1)


@operator("ai.onnx.ml.ZipMap")
def zip_map(x: Buffer, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Buffer:
    """The maps are held as a matrix of their values. The frontend gives their keys to the output that they become."""
    require_dtype("the scores", [DType.FLOAT32], x)
    require(bool(classlabels_int64s) != bool(classlabels_strings), "it needs one list of class labels")
    rows = as_rows(x)
    require_equal(rows.shape[1], len(classlabels_int64s or classlabels_strings), "the numbers of scores and of labels")
    return rows
