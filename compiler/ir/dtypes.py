"""Element types."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from compiler.ir.cached import cached_property

Array = NDArray[Any]


class DType(StrEnum):
    """An element type, named as numpy and ml_dtypes name it."""

    BOOL = "bool"
    INT4 = "int4"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT4 = "uint4"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    BFLOAT16 = "bfloat16"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz"
    FLOAT8_E8M0FNU = "float8_e8m0fnu"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.value)

    @cached_property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self

    @property
    def is_half(self) -> bool:
        """Whether this is a float of 16 bits. A computed value of such a type stays in float32: see `widening`."""
        return self.endswith("float16")

    @property
    def is_float8(self) -> bool:
        return self.startswith("float8")

    @cached_property
    def is_storage(self) -> bool:
        """Whether this is a float that is narrower than float32, and so is cast to float32 for any arithmetic."""
        return self.is_half or self.is_float8

    @property
    def finfo(self) -> "np.finfo[Any]":
        """The range and the precision of a float."""
        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]

    @property
    def _iinfo(self) -> "np.iinfo[Any]":
        return ml_dtypes.iinfo(self.numpy)  # type: ignore[no-untyped-call, return-value]

    @property
    def is_integer(self) -> bool:
        return "int" in self

    @property
    def is_nibble(self) -> bool:
        """Whether this is an integer of 4 bits. As in ml_dtypes, an element is the low half of a byte of its own."""
        return self.endswith("int4")

    @property
    def is_signed(self) -> bool:
        return self.startswith("int") or self.is_float

    @cached_property
    def lowest(self) -> int | float:
        """The value that no other is below: minus infinity for floats."""
        return -np.inf if self.is_float else int(self._iinfo.min) if self.is_integer else False

    @cached_property
    def highest(self) -> int | float:
        return np.inf if self.is_float else int(self._iinfo.max) if self.is_integer else True

    @property
    def code(self) -> int:
        """The number that ONNX gives this type, which the bundle's C API uses too."""
        return next(code for code, dtype in DTYPE_OF_CODE.items() if dtype is self)


DTYPE_OF_CODE = {
    1: DType.FLOAT32,
    2: DType.UINT8,
    3: DType.INT8,
    4: DType.UINT16,
    5: DType.INT16,
    6: DType.INT32,
    7: DType.INT64,
    9: DType.BOOL,
    10: DType.FLOAT16,
    11: DType.FLOAT64,
    12: DType.UINT32,
    13: DType.UINT64,
    16: DType.BFLOAT16,
    17: DType.FLOAT8_E4M3FN,
    18: DType.FLOAT8_E4M3FNUZ,
    19: DType.FLOAT8_E5M2,
    20: DType.FLOAT8_E5M2FNUZ,
    21: DType.UINT4,
    22: DType.INT4,
    24: DType.FLOAT8_E8M0FNU,
}

_STORAGE_TYPES = frozenset(dtype.numpy for dtype in DType if dtype.is_storage)


def bits_of(value: float, dtype: DType) -> int:
    """Returns the bits that hold the number in this type."""
    return int(np.array(value, dtype.numpy).view(f"u{dtype.bytes}"))


def convert(array: Array, dtype: DType) -> Array:
    """Casts as generated code does. Floats truncate to int64 first, integers wrap, and storage types go via float32.

    A float that is too large becomes infinite, or NaN in a type without infinities. float8_e8m0fnu, which holds only
    powers of two, takes the exponent of the float32 as it is."""
    with np.errstate(all="ignore"):
        if dtype.is_storage or array.dtype in _STORAGE_TYPES:
            array = array.astype(np.float32)
        if dtype == DType.FLOAT8_E8M0FNU:
            return np.asarray(array.view(np.uint32) >> 23).astype(np.uint8).view(dtype.numpy)
        if array.dtype.kind == "f" and dtype.is_integer:
            wide = array.astype(np.float64)
            signed = np.where(np.abs(wide) < 2.0**63, wide, -(2.0**63)).astype(np.int64)
            if dtype == DType.UINT64:
                return np.where((wide >= 2.0**63) & (wide < 2.0**64), wide.astype(np.uint64), signed.astype(np.uint64))
            array = signed
        return array.astype(dtype.numpy)


def recode_bfloat16(array: Array) -> Array:
    """Converts float32 to the uint16 bits of the nearest bfloat16, or such bits back to float32."""
    if array.dtype == np.uint16:
        return np.asarray(array.view(ml_dtypes.bfloat16), np.float32)
    return array.astype(ml_dtypes.bfloat16).view(np.uint16)


def pack_nibbles(array: Array) -> Array:
    """Returns the bytes in which ONNX stores a tensor of 4 bits: two elements in each, the first in the low half."""
    halves = np.pad(array.reshape(-1).view(np.uint8) & 15, (0, array.size % 2))
    return np.asarray(halves[::2] | halves[1::2] << 4)


def unpack_nibbles(packed: Array, dtype: DType, shape: Sequence[int]) -> Array:
    halves = np.stack([packed & 15, packed >> 4], -1).reshape(-1)
    return halves[: math.prod(shape)].view(dtype.numpy).reshape(shape)
