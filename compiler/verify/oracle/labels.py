"""Turns an output of strings or maps back into the tensor that the C API gives, which is what verification compares."""

from typing import Any

import numpy as np

from compiler.ir.dtypes import Array
from compiler.ir.types import Labels


def as_tensor(value: Any, labels: Labels | None) -> Array:
    """A value that is a tensor of numbers already is returned as it is. A string that is no label becomes -1."""
    if labels and isinstance(value, list):
        rows = [[row[key] for key in labels.values] for row in value]
        return np.array(rows, np.float32).reshape(len(rows), len(labels.values))
    array = np.asarray(value)
    if labels and array.dtype.kind in "OU":
        positions = {label: position for position, label in enumerate(labels.values)}
        return np.array([positions.get(each, -1) for each in array.flat], np.int64).reshape(array.shape)
    return array
