"""Passes bfloat16 and the 8-bit floats to and from onnxruntime, whose `run` takes only numpy's own types."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnxruntime import InferenceSession, OrtValue

from compiler.ir.dtypes import DTYPE_OF_CODE, Array, DType


def run_method(session: InferenceSession) -> Callable[[list[str], dict[str, Array]], Any]:
    """Returns the session's `run`, or a stand-in for it if an input or an output has one of those types."""
    ports = [*session.get_inputs(), *session.get_outputs()]
    is_narrow = any(port.type.startswith(("tensor(bfloat16", "tensor(float8")) for port in ports)
    return partial(_run_on_bytes, session) if is_narrow else session.run


def _run_on_bytes(session: InferenceSession, names: list[str], feeds: dict[str, Array]) -> list[Array]:
    dense = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    values = {name: _as_value(array) for name, array in dense.items()}
    return list(map(_as_array, session.run_with_ort_values(names, values)))


def _as_value(array: Array) -> OrtValue:
    """The value shares the array's memory, so the array must outlive it."""
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), DType(array.dtype.name).code)


def _as_array(value: OrtValue) -> Array:
    array = np.empty(value.shape(), DTYPE_OF_CODE[value.element_type()].numpy)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
