"""Operators that look each element up in a list of categories."""

from collections.abc import Sequence

import numpy as np

from compiler.ir import sizes
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import Buffer, Expr, cast, check, equal, index, select, trusted_index
from compiler.ir.sizes import Shape
from compiler.ir.tensor import compute, declare, procedure, require, table
from compiler.ops.common import require_dtype
from compiler.ops.elementwise import is_nan
from compiler.ops.ml.common import NUMBERS, refuse_strings
from compiler.ops.registry import operator
from compiler.ops.shaping import reshaped

_ELEMENTS_PER_TASK = 1024


def _looked_up(x: Buffer, keys: Array, values: Array, default: float) -> Buffer:
    """Replaces each element by the value of the first key that equals it, or by `default`. NaN equals no key."""
    distinct, firsts = np.unique(keys, return_index=True)
    count = len(distinct)
    ordered, answers = table(distinct), table(values[firsts])
    flat, found = reshaped(x, [x.size]), declare(answers.dtype, [x.size])
    with procedure(found) as b, b.tasks("chunk", [sizes.ceil_divide(x.size, _ELEMENTS_PER_TASK)]) as (chunk,):
        start = chunk * _ELEMENTS_PER_TASK
        with b.loop("i", sizes.least(x.size - start, _ELEMENTS_PER_TASK)) as i:
            # This is a binary search without branches. The last key that is at most the element lies in `width` keys.
            element, first, width = flat[start + i], b.local("first", index(0)), count
            while half := width // 2:
                b.assign(first, select(ordered[trusted_index(first + half, count)] <= element, first + half, first))
                width -= half
            at = trusted_index(first, count)
            b.store(found[start + i], select(equal(ordered[at], element), answers[at], default))
    return reshaped(found, x.shape)


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    x: Buffer, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Buffer:
    """A float is rounded toward zero. An unknown category gives a row of zeros, or without `zeros` ends the run."""
    refuse_strings(cats_strings)
    require_dtype("the features", NUMBERS, x)
    require(len(cats_int64s) > 0, "it needs categories")
    whole = compute(x.shape, lambda i: select(is_nan(x[i]), DType.INT64.lowest, cast(x[i], DType.INT64)))
    # The lists are reversed because onnxruntime gives a repeated category its last position.
    keys, positions = np.array(cats_int64s, np.int64)[::-1], np.arange(len(cats_int64s), dtype=np.int32)[::-1]
    found = _looked_up(whole, keys, positions, -1)

    def element(i: Shape) -> Expr:
        position: Expr = found[i[:-1]]
        if not zeros:
            position = check(position >= 0, position, "a feature is none of the categories")
        return cast(equal(position, i[-1]), DType.FLOAT32)

    return compute([*x.shape, len(keys)], element)


@operator("ai.onnx.ml.LabelEncoder")
def label_encoder(
    x: Buffer,
    *,
    opset: int,
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: np.ndarray | None = None,
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_strings: Sequence[str] = (),
    values_tensor: np.ndarray | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_string: str = "_Unused",
    default_tensor: np.ndarray | None = None,
    classes_strings: Sequence[str] = (),
) -> Buffer:
    """Maps keys to values. Since version 4, a key of NaN matches NaN."""
    refuse_strings(keys_strings, values_strings, classes_strings)
    keys = _one_list("keys", keys_int64s, keys_floats, keys_tensor)
    values = _one_list("values", values_int64s, values_floats, values_tensor)
    require(len(keys) == len(values), f"there are {len(keys)} keys for {len(values)} values")
    require(keys.dtype == x.dtype.numpy, f"the keys are {keys.dtype}, but the input is {x.dtype}")
    default = default_float if values.dtype.kind == "f" else default_int64
    if default_tensor is not None:
        fits = default_tensor.size == 1 and default_tensor.dtype == values.dtype
        require(fits, f"default_tensor must hold one {values.dtype}")
        default = default_tensor.item()
    found = _looked_up(x, keys, values, default)
    if opset >= 4 and len(for_nan := values[np.isnan(keys)]):
        return compute(x.shape, lambda i: select(is_nan(x[i]), for_nan[0].item(), found[i]))
    return found


def _one_list(what: str, integers: Sequence[int], floats: Sequence[float], tensor: Array | None) -> Array:
    lists: list[Array | None] = [np.array(integers, np.int64), np.array(floats, np.float32), tensor]
    given = [each.ravel() for each in lists if each is not None and each.size]
    require(len(given) == 1, f"it needs one list of {what}, but has {len(given)}")
    return given[0]
