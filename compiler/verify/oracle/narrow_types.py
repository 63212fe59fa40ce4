"""Passes the types that numpy lacks to and from onnxruntime, whose `run` takes only numpy's own."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnxruntime import InferenceSession, OrtValue

from compiler.ir.dtypes import DTYPE_OF_CODE, Array, DType, pack_nibbles, unpack_nibbles


def run_method(session: InferenceSession) -> Callable[[list[str], dict[str, Array]], Any]:
    """Returns the session's `run`, or a stand-in for it if an input or an output has one of those types."""
    ports = [*session.get_inputs(), *session.get_outputs()]
    is_narrow = any(
        port.type.startswith(("tensor(bfloat16", "tensor(float8", "tensor(int4", "tensor(uint4")) for port in ports
    )
    return partial(_run_on_bytes, session) if is_narrow else session.run


def _run_on_bytes(session: InferenceSession, names: list[str], feeds: dict[str, Array]) -> list[Array]:
    dense = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    values = {name: _as_value(array) for name, array in dense.items()}
    return list(map(_as_array, session.run_with_ort_values(names, values)))


def _as_value(array: Array) -> OrtValue:
    """The value may share the array's memory, so the array must outlive it."""
    dtype = DType(array.dtype.name)
    if not dtype.is_nibble:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), dtype.code)
    value, packed = OrtValue.ortvalue_from_shape_and_type(array.shape, dtype.code), pack_nibbles(array)
    ctypes.memmove(value.data_ptr(), packed.ctypes.data, packed.nbytes)
    return value


def _as_array(value: OrtValue) -> Array:
    dtype, shape = DTYPE_OF_CODE[value.element_type()], value.shape()
    array = np.empty(value.tensor_size_in_bytes(), np.uint8) if dtype.is_nibble else np.empty(shape, dtype.numpy)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return unpack_nibbles(array, dtype, shape) if dtype.is_nibble else array
