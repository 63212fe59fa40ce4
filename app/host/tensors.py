"""Turns the protocol's tensors into arrays and back. A value that its type cannot hold is refused, and never wraps."""

import math
import reprlib
from functools import cached_property
from itertools import chain
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from pydantic import BaseModel
from pydantic_core import to_json

from app.host.limits import Refusal
from app.host.messages import Input, Result

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

_DATATYPES = {
    "bool": "BOOL",
    **{name: name.upper() for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
}

# The protocol has no narrower integers than these. Floats of 8 bits, which it also lacks, travel as float32.
_WIDENED = {"int4": "int8", "uint4": "uint8"}

# JSON has no numbers for these. Strings keep it valid, and numpy reads them as floats in both of the usual clients.
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")

_EXACT_INTEGERS = 1 << 53  # Beyond this, a number that is written with a point or an exponent may have been rounded.
_VALUES_AT_ONCE = 1 << 16  # As Python's objects, values take many times the memory of their array or their text.


class Port(BaseModel):
    """An input or an output, as the manifest describes it."""

    name: str
    dtype: str
    shape: list[int | str]
    kind: Literal["strings", "maps"] | None = None
    labels: list[int | str] = []

    @cached_property
    def datatype(self) -> str:
        return "BYTES" if self.kind == "strings" else _DATATYPES[self._sent.name]

    def describe(self) -> dict[str, Any]:
        """Returns the tensor's metadata. The protocol has no maps, so ZipMap's are a matrix with their keys beside."""
        shape = [size if isinstance(size, int) else -1 for size in self.shape]
        labels = {"parameters": {"labels": to_json(self.labels).decode()}} if self.kind == "maps" else {}
        return {"name": self.name, "datatype": self.datatype, "shape": shape, **labels}

    def read(self, given: Input) -> Array:
        """Nothing is allocated for the shape that `given` states, but only for the data that it has."""
        if given.datatype != self.datatype:
            raise self._refusal(f"has the datatype {given.datatype!r}; it must be {self.datatype}")
        sizes = zip(given.shape, self.shape)
        if len(given.shape) != len(self.shape) or any(size != own for size, own in sizes if isinstance(own, int)):
            raise self._refusal(f"has shape {given.shape}; it must have shape [{', '.join(map(str, self.shape))}]")
        flat = self._from_bytes(given) if isinstance(given.data, memoryview) else self._from_json(given)
        try:
            return self._narrowed(flat).reshape(given.shape)
        except ValueError:  # An empty tensor's other sizes can be anything.
            raise self._refusal(f"has shape {given.shape}, which is too large") from None

    def write(self, output: Array, is_binary: bool) -> Result:
        flat = output.reshape(-1) if self.kind == "strings" else output.reshape(-1).astype(self._sent, copy=False)
        data = [self._to_bytes(flat)] if is_binary else _to_json(flat)
        return Result(self.describe() | {"shape": output.shape}, data, is_binary)

    @cached_property
    def _own(self) -> np.dtype[Any]:
        return _dtype(self.dtype)

    @cached_property
    def _sent(self) -> np.dtype[Any]:
        """The type in which the values travel."""
        return _dtype(self.dtype if self.dtype in _DATATYPES else _WIDENED.get(self.dtype, "float32"))

    def _to_bytes(self, flat: Array) -> bytes | memoryview:
        if self.kind != "strings":
            return flat.view(np.uint8).data
        return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, flat))

    def _from_bytes(self, given: Input) -> Array:
        if len(given.data) != (size := math.prod(given.shape) * self._sent.itemsize):
            raise self._refusal(f"has {len(given.data)} bytes of data, and its shape {given.shape} takes {size}")
        flat = np.frombuffer(given.data, self._sent)
        if self.dtype == "bool" and (most := flat.view(np.uint8).max(initial=0)) > 1:
            raise self._cannot_hold(int(most))
        return flat

    def _from_json(self, given: Input) -> Array:
        values = self._flattened(given.data if isinstance(given.data, list) else [given.data], given.shape)
        if len(values) != (count := math.prod(given.shape)):
            raise self._refusal(f"has {len(values)} values, and its shape {given.shape} takes {count}")
        return self._floats(values) if "float" in self.dtype else self._integers(values)

    def _flattened(self, data: list[Any], shape: list[int]) -> list[Any]:
        if not (data and isinstance(data[0], list)):
            return data
        values: list[Any] = [data]
        for size in shape:
            if not all(isinstance(row, list) and len(row) == size for row in values):
                raise self._refusal(f"has data that is neither flat, nor nested as its shape {shape} says")
            values = list(chain.from_iterable(values))
        return values

    def _floats(self, values: list[Any]) -> Array:
        if not set(map(type, values)) <= {float, int}:
            for value in values:
                if type(value) not in (float, int) and value not in _NOT_FINITE:
                    raise self._cannot_hold(value)
        try:
            return np.array(values, np.float64)
        except OverflowError:
            raise self._cannot_hold(max((it for it in values if isinstance(it, int)), key=abs)) from None

    def _integers(self, values: list[Any]) -> Array:
        is_bool = self.dtype == "bool"
        kinds = {int, bool} if is_bool else {int}
        if not set(map(type, values)) <= kinds:
            for value in values:
                is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_INTEGERS
                if not (type(value) in kinds or is_whole):
                    raise self._cannot_hold(value)
            values = list(map(int, values))
        low, high = (0, 1) if is_bool else (np.iinfo(self._sent).min, np.iinfo(self._sent).max)
        for value in (min(values, default=0), max(values, default=0)):
            if not low <= value <= high:
                raise self._cannot_hold(value)
        return np.array(values, self._sent)

    def _narrowed(self, flat: Array) -> Array:
        """Converts to the port's own type. A float may be rounded, but a finite one must stay finite."""
        if flat.dtype == self._own:
            return flat
        with np.errstate(all="ignore"):
            narrow = flat.astype(self._own)
            back = narrow.astype(flat.dtype)
        is_lost = np.isfinite(flat) & ~np.isfinite(back) if "float" in self.dtype else back != flat
        if is_lost.any():
            raise self._cannot_hold(flat[is_lost.argmax()].item())
        return narrow

    def _cannot_hold(self, value: object) -> Refusal:
        if value is None:  # KServe's client writes this for NaN and for both infinities.
            return self._refusal('has a null. Send NaN and infinity as binary data, or as "NaN" and "Infinity"')
        return self._refusal(f"has the value {reprlib.repr(value)}, which {self.dtype} cannot hold")

    def _refusal(self, fault: str) -> Refusal:
        return Refusal(f"Input {self.name!r} {fault}.")


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def _to_json(flat: Array) -> list[bytes | memoryview]:
    """Returns pieces of text that together are the items of a JSON array."""
    pieces: list[bytes | memoryview] = []
    for start in range(0, len(flat), _VALUES_AT_ONCE):
        text = to_json(flat[start : start + _VALUES_AT_ONCE].tolist(), inf_nan_mode="strings")
        pieces += [b"," if start else b"", memoryview(text)[1:-1]]
    return pieces
