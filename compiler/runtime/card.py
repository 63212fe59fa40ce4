"""Passes tensors that lie on an NVIDIA card to and from other libraries, by DLPack. model.py loads this file when a run
is first given such a tensor."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

_CPU, _CUDA = 1, 2  # These are DLPack's kinds of device.
_DEFAULT_STREAM = 1  # DLPack and CUDA both give the legacy default stream this number.
_MOST_IDLE = 8  # So many unused allocations of each size are kept for later runs.
_TYPE_CODES = {
    **{f"int{bits}": 0 for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 1 for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 2 for bits in (16, 32, 64)},
    "bfloat16": 4,
    "bool": 6,
    **{f"float8_{name}": code for code, name in enumerate(("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), 10)},
}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceArray:
    """A dense tensor on the card. `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy."""

    def __init__(self, card: "Card", address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: Any) -> None:
        self.address, self.shape, self.dtype = address, shape, dtype
        self._card, self._owner = card, owner

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> _Array:
        """Returns a copy in the host's memory."""
        array = np.empty(self.shape, self.dtype)
        self._card.copy(array.ctypes.data, self.address, self.nbytes)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _Array:
        if copy is False:
            raise ValueError("The tensor is on a card, and numpy cannot have it without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)}, on CUDA device {self._card.index})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._card.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """The run has ended, so no stream need wait. numpy makes the capsule, for an array that it never reads. The
        deleter is then C, which unlike a callback of ctypes is safe while Python shuts down."""
        if dl_device is not None and dl_device[0] == _CPU and copy is not False:
            return self.numpy().__dlpack__()
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("The tensor can stay on its own card, or be copied to the host.")
        if copy:
            return self._card.duplicate(self).__dlpack__(stream=stream)
        self._owner.is_reusable &= stream in (None, _DEFAULT_STREAM)
        capsule = np.asarray(_Disguise(self)).__dlpack__()
        tensor = _capsule_pointer(capsule, b"dltensor").contents
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _type_code(self.dtype)
        return capsule


class _Disguise:
    """Shows numpy a tensor on the card as one of unsigned integers on the host, and keeps it alive."""

    def __init__(self, array: DeviceArray) -> None:
        self._array = array
        layout = {"shape": array.shape, "typestr": f"=u{array.dtype.itemsize}", "data": (array.address, False)}
        self.__array_interface__ = {"version": 3, **layout}


class _Allocation:
    """A later run is ordered only after the default stream. So memory that another stream may still be reading is not
    used again, but freed, which waits for the card."""

    def __init__(self, address: int, room: int) -> None:
        self.address, self.room, self.is_reusable = address, room, True


class Card:
    """The card's memory, as one context uses it. `facts` are the manifest's `card`, and `library` is model.py's."""

    def __init__(self, library: Any, facts: Mapping[str, Any]) -> None:
        status, pointer, size = ctypes.c_int32, ctypes.c_void_p, ctypes.c_size_t
        self.index: int = facts["index"]
        self.stream = pointer(_DEFAULT_STREAM)
        self.run = library.function("run_on_stream", status)
        self.wait = library.function("wait", status, pointer)
        self._library, self._inputs, self._outputs = library, set(facts["inputs"]), set(facts["outputs"])
        self._allocate = library.function("device_allocate", status, pointer, size, pointer)
        self._copy = library.function("device_copy", status, pointer, pointer, pointer, size)
        free = library.function("device_free", None, pointer, pointer)
        self._free: Callable[[int], None] = lambda address: free(library.model, address)
        self._idle: dict[int, list[int]] = defaultdict(list)
        weakref.finalize(self, _free_all, self._free, self._idle).atexit = False

    def copy(self, to: int, source: int, count: int) -> None:
        self._library.check(self._copy(self._library.model, to, source, count))

    def input(self, name: str, value: Any, dtype: np.dtype[Any], rank: int) -> "DeviceArray | _Array":
        """Borrows a tensor, or copies it to the host if the model reads it there."""
        is_own = type(value) is DeviceArray and value.dtype == dtype and value.ndim == rank
        array: DeviceArray = value if is_own else self._imported(name, value, dtype, rank)
        return array if name in self._inputs else array.numpy()

    def _imported(self, name: str, value: Any, dtype: np.dtype[Any], rank: int) -> DeviceArray:
        try:
            capsule = value.__dlpack__(stream=_DEFAULT_STREAM)
        except (BufferError, RuntimeError, TypeError) as error:
            raise ValueError(f"Input {name!r} cannot be shared by DLPack: {error}") from None
        tensor = _capsule_pointer(capsule, b"dltensor").contents
        shape, kind = tuple(tensor.shape[: tensor.ndim]), (tensor.code, tensor.bits, tensor.lanes)
        if tensor.device_id != self.index:
            raise ValueError(f"Input {name!r} is on CUDA device {tensor.device_id}; the model is on {self.index}.")
        if kind != (_type_code(dtype), 8 * dtype.itemsize, 1):
            found = (x for x, code in _TYPE_CODES.items() if code == tensor.code and _bits(x) == tensor.bits)
            raise ValueError(f"Input {name!r} is {next(found, 'of an unknown type')}; it must be {dtype}.")
        if len(shape) != rank:
            raise ValueError(f"Input {name!r} has shape {list(shape)}; it must have rank {rank}.")
        strides = tensor.strides[:rank] if tensor.strides and 0 not in shape else []
        for axis, step in enumerate(strides):
            if shape[axis] > 1 and step != math.prod(shape[axis + 1 :]):
                raise ValueError(f"Input {name!r} is on the card, and is not dense. Make it contiguous first.")
        # The capsule is never marked as used, so it frees the tensor itself when the array is dropped.
        return DeviceArray(self, (tensor.data or 0) + tensor.byte_offset, shape, dtype, capsule)

    def output(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "DeviceArray | _Array":
        """New memory for an output: on the card, unless the model computes it on the host."""
        if name not in self._outputs or _type_code(dtype) is None:
            return np.empty(shape, dtype)
        return self._empty(shape, dtype)

    def upload(self, array: _Array) -> DeviceArray:
        if _type_code(array.dtype) is None or not array.dtype.isnative:
            raise ValueError(f"DLPack has no type {array.dtype}.")
        copy = self._empty(array.shape, array.dtype)
        self.copy(copy.address, array.ctypes.data, array.nbytes)
        return copy

    def duplicate(self, array: DeviceArray) -> DeviceArray:
        copy = self._empty(array.shape, array.dtype)
        self.copy(copy.address, array.address, array.nbytes)
        return copy

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        room = 1 << max(math.prod(shape) * dtype.itemsize - 1, 255).bit_length()
        try:
            address = self._idle[room].pop()
        except IndexError:
            made = ctypes.c_void_p()
            self._library.check(self._allocate(self._library.model, room, ctypes.byref(made)))
            address = made.value or 0
        array = DeviceArray(self, address, shape, dtype, allocation := _Allocation(address, room))
        weakref.finalize(array, self._take_back, allocation).atexit = False
        return array

    def _take_back(self, allocation: _Allocation) -> None:
        if allocation.is_reusable and len(idle := self._idle[allocation.room]) < _MOST_IDLE:
            idle.append(allocation.address)
        else:
            self._free(allocation.address)


def _free_all(free: Callable[[int], None], idle: Mapping[int, list[int]]) -> None:
    for address in (each for own in idle.values() for each in own):
        free(address)


@cache  # numpy takes microseconds to name a type, which is a noticeable part of a short run.
def _type_code(dtype: np.dtype[Any]) -> int | None:
    return _TYPE_CODES.get(dtype.name)


def _bits(name: str) -> int:
    return next((bits for bits in (16, 32, 64) if name.endswith(str(bits))), 8)
