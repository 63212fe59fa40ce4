"""Reads the user's cases from an `.npz` file, which is not trusted."""

import io
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import numpy.lib.format as npy

from compiler import limits
from compiler.errors import InvalidSamples, did_you_mean
from compiler.ir.dtypes import Array, DType, convert
from compiler.ir.sizes import Dim, Var, value_at
from compiler.ir.types import Port, Signature
from compiler.verify.cases.case import Case
from compiler.verify.cases.sizes import shape_at

_HEADER_BYTES = 4096
_DIRECTORY_BYTES = 320 * limits.SAMPLE_ARRAYS.most

_Members = dict[str, zipfile.ZipInfo]  # The archive's member for each input of a case.


class _Archive(io.BufferedReader):
    """Refuses a large read, which can only be zipfile loading a huge directory before its entries can be counted."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > _DIRECTORY_BYTES:
            raise limits.SAMPLE_ARRAYS.exceeded(f"The list of the samples' arrays takes {size:,} bytes")
        return super().read(size)


def read_samples(path: Path, signature: Signature) -> list[Case]:
    """Returns the cases in an `.npz` whose keys are `INPUT` or `N/INPUT`, checked against the signature."""
    dtypes = {port.name: port.type.dtype for port in signature.inputs}
    with _opened(path) as archive:
        cases = []
        for name, dims, members in _checked_listing(archive, signature):
            arrays = {key: _read_array(archive, each, dtypes[key]) for key, each in members.items()}
            sizes: dict[Var, int] = {dim: dims[dim.name] for dim in signature.dims}
            for port in (port for port, _ in signature.state if port.name not in members):
                arrays[port.name] = np.zeros(shape_at(port, sizes), port.type.dtype.numpy)
            cases.append(Case(name, dims, arrays))
        return cases


def holds_any(path: Path, inputs: Collection[str]) -> bool:
    """Whether an `.npz` has an array for any of these inputs."""
    with _opened(path) as archive:
        keys = list(map(_key, archive.infolist()))
    return any(key in inputs or re.sub(r"^\d+/", "", key) in inputs for key in keys)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with _Archive(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
            yield archive
    except OSError as error:
        raise InvalidSamples(f"The samples cannot be read: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError) as error:
        raise InvalidSamples(f"The samples are not an .npz file ({error}). Write them with numpy.savez.") from None


def _saved_type(dtype: DType) -> DType:
    """Returns the type in which an `.npz` holds such a tensor. Its format cannot name bfloat16 or an 8-bit float."""
    return DType.FLOAT32 if dtype.is_float8 or dtype == DType.BFLOAT16 else dtype


def _checked_listing(archive: zipfile.ZipFile, signature: Signature) -> list[tuple[str, dict[str, int], _Members]]:
    """Returns each case's name, sizes and members. It reads only headers, so nothing is unpacked unless all fits."""
    ports = {port.name: port for port in signature.inputs}
    limits.SAMPLE_ARRAYS.require(len(archive.infolist()), "The samples hold")
    groups: dict[int | None, _Members] = {}
    for member in archive.infolist():
        number, port = _parse_key(_key(member), ports)
        groups.setdefault(number, {})[port.name] = member
    if not groups:
        raise InvalidSamples(f"The samples hold no arrays. The inputs are {list(ports)}.")
    if None in groups and len(groups) > 1:
        raise InvalidSamples("The samples mix keys of the forms INPUT and N/INPUT. Use one form.")
    limits.SAMPLES.require(len(groups), "The samples hold")
    limits.TRIAL_INPUT_BYTES.require(sum(each.file_size for each in archive.infolist()), "Unpacked, the samples take")
    listed = []
    for number, members in sorted(groups.items(), key=lambda group: group[0] or 0):
        name = f"sample {number or 0}"
        shapes = {key: _declared_shape(archive, member, ports[key]) for key, member in members.items()}
        listed.append((name, _dims_of(name, shapes, signature), members))
    return listed


def _key(member: zipfile.ZipInfo) -> str:
    return member.filename.removesuffix(".npy")


def _parse_key(key: str, ports: Mapping[str, Port]) -> tuple[int | None, Port]:
    """Returns the case number and the input that a key names. The number is None for a key without one."""
    if key in ports:
        return None, ports[key]
    number, slash, name = key.partition("/")
    numbered = bool(slash) and number.isdecimal() and len(number) < 10
    if numbered and name in ports:
        return int(number), ports[name]
    hint = did_you_mean(name if numbered else key, ports)
    raise InvalidSamples(f"The samples' key {key!r} names no input of the library. {hint}")


def _declared_shape(archive: zipfile.ZipFile, member: zipfile.ZipInfo, port: Port) -> tuple[int, ...]:
    """Returns the shape in the array's header, which must fit the input, as no pickle does, and the member's size."""
    key = _key(member)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks the others unbounded.
        raise InvalidSamples(f"The sample {key!r} is not compressed as numpy does it. Use numpy.savez_compressed.")
    with archive.open(member) as file:
        head = io.BytesIO(file.read(_HEADER_BYTES))
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(head)
    except Exception as error:  # numpy evaluates the header, and lets through whatever that raises.
        raise InvalidSamples(f"The sample {key!r} is not a numpy array: {error}.") from None
    if dtype != (saved := _saved_type(port.type.dtype)).numpy:
        advice = "" if saved == port.type.dtype else f" Save it as {saved}, since an .npz cannot name that type."
        raise InvalidSamples(f"The sample {key!r} is {dtype}; the input is {port.type}.{advice}")
    size = math.prod(shape) * dtype.itemsize
    if len(shape) != port.type.rank or math.prod(shape) * port.type.dtype.bytes > port.type.max_bytes:
        is_ranged = port.type.shape != port.type.max_shape and not port.type.is_open
        most = f", at most {list(port.type.max_shape)}" if is_ranged else ""
        raise InvalidSamples(f"The sample {key!r} has shape {list(shape)}; the input is {port.type}{most}.")
    if (held := member.file_size - head.tell()) != size:
        raise InvalidSamples(f"The sample {key!r} holds {held} bytes, but {dtype}{list(shape)} takes {size}.")
    return shape


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, dtype: DType) -> Array:
    with archive.open(member) as file:
        array = np.asarray(npy.read_array(file, allow_pickle=False), order="C")
    return array if array.dtype == dtype.numpy else convert(array, dtype)


def _dims_of(name: str, shapes: Mapping[str, tuple[int, ...]], signature: Signature) -> dict[str, int]:
    """Returns the size of each dimension in the case `name`, whose inputs' shapes must fit the signature.

    A case that gives none of the state begins a sequence."""
    begins = all(port.name not in shapes for port, _ in signature.state)
    ports = signature.visible[0] if begins else signature.inputs
    if missing := [port.name for port in ports if port.name not in shapes]:
        raise InvalidSamples(f"In {name}, these inputs are missing: {missing}.")
    sizes: dict[Var, int] = {}
    for port in ports:
        for extent, size in zip(port.type.shape, shapes[port.name]):
            if isinstance(extent, Dim) and sizes.setdefault(extent, size) not in range(extent.low, extent.high + 1):
                allowed = f"its range is {extent.low}..{extent.high}"
                raise InvalidSamples(f"In {name}, input {port.name!r} makes {extent.name!r} {size}; {allowed}.")
    sizes |= {dim: value_at(size, sizes) for dim, size in signature.initial if begins}
    for port in ports:
        if (given := shapes[port.name]) != (expected := shape_at(port, sizes)):
            required = f"it must have shape {list(expected)}"
            raise InvalidSamples(f"In {name}, input {port.name!r} has shape {list(given)}; {required}.")
    return {dim.name: sizes[dim] for dim in signature.dims}
