"""The inputs that a bundle is verified on: the user's samples, or seeded ones."""

import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
import numpy.lib.format as npy

from compiler.bundle.trial_sizes import trial_sizes
from compiler.errors import InvalidSamples, did_you_mean
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import Expr
from compiler.ir.sizes import Dim, Var, value_at
from compiler.ir.types import Port, Signature

_FEW = 8  # An integer input with no more elements than this is likely a shape or a count.


@dataclass(frozen=True)
class Case:
    """One value for each input, and the sizes that they give the named dimensions."""

    name: str
    dims: Mapping[str, int]
    feeds: Mapping[str, Array]


def seeded_cases(signature: Signature, index_limits: Mapping[str, int], conditions: Sequence[Expr] = ()) -> list[Case]:
    """Inputs at each of the `trial_sizes`, as far as those differ. They are always the same.

    Integers of unknown use are ones, which are valid as a mask, a count and a divisor. Ones would hide a mix-up of
    elements, so a last case varies them. The oracle may refuse that case, and the others stand without it.
    """
    choices = trial_sizes(signature.dims, conditions)
    cases: list[Case] = []
    for seed, (name, sizes) in enumerate(choices.items()):
        named = {dim.name: size for dim, size in sizes.items()}
        shapes = [_shape_at(port, sizes) for port in signature.inputs]
        if any(case.dims == named for case in cases) or any(extent < 0 for shape in shapes for extent in shape):
            continue
        random = np.random.default_rng(seed)
        feeds = {
            port.name: _seeded(port, shape, index_limits.get(port.name), random)
            for port, shape in zip(signature.inputs, shapes)
        }
        cases.append(Case(name, named, feeds))
    unknown = [port for port in signature.inputs if port.name not in index_limits and _is_plain_integer(port)]
    if cases and (varied := _varied(unknown, cases[0], np.random.default_rng(len(choices)))):
        cases.append(Case("varied integers", cases[0].dims, {**cases[0].feeds, **varied}))
    return cases


def _is_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def _is_plain_integer(port: Port) -> bool:
    return port.type.dtype.is_integer and not _is_mask(port)


def _varied(ports: Sequence[Port], case: Case, random: np.random.Generator) -> dict[str, Array]:
    """Bytes are pixels or quantised values, and get their whole range. None gets a zero, which might divide."""
    varied = {}
    for port in ports:
        dtype, ones = port.type.dtype, case.feeds[port.name]
        if ones.size > _FEW:
            low, high = (int(dtype.lowest), int(dtype.highest)) if dtype.bytes == 1 else (1, 9)
            values = random.integers(low, high, ones.shape, dtype.numpy, endpoint=True)
            varied[port.name] = np.where(values == 0, ones, values)
    return varied


def _shape_at(port: Port, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(value_at(extent, sizes) for extent in port.type.shape)


def _seeded(port: Port, shape: tuple[int, ...], index_limit: int | None, random: np.random.Generator) -> Array:
    dtype = port.type.dtype
    if _is_mask(port) and index_limit is None:
        values = _padding_mask(shape, random)
    elif dtype.is_float:
        values = random.standard_normal(shape, np.float64 if dtype is DType.FLOAT64 else np.float32)
    elif dtype is DType.BOOL:
        values = np.asarray(random.random(shape) < 0.75)
        values.flat[:1] = True
    elif index_limit is not None:
        values = random.integers(min(max(index_limit, 1), int(dtype.highest) + 1), size=shape)
    else:
        values = np.ones(shape)
    return np.asarray(values, dtype.numpy)


def _padding_mask(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Ones, and then up to half a row of zeros, as after sequences of different lengths."""
    if not shape:
        return np.ones(shape)
    length = shape[-1]
    padding = random.integers(min(1, length // 2), length // 2 + 1, size=(*shape[:-1], 1))
    return np.arange(length) < length - padding


def read_samples(path: Path, signature: Signature) -> list[Case]:
    """The cases in an `.npz` whose keys are `INPUT` or `N/INPUT`, checked against the signature.

    It needs no bundle, so a compile can call it as soon as it knows the signature.
    """
    ports = {port.name: port for port in signature.inputs}
    groups: dict[int | None, dict[str, Array]] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                number, port = _parse_key(member.filename.removesuffix(".npy"), ports)
                groups.setdefault(number, {})[port.name] = _read_array(archive, member, port)
    except OSError as error:
        raise InvalidSamples(f"The samples cannot be read: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise InvalidSamples(f"The samples are not an .npz file ({error}). Write them with numpy.savez.") from None
    if not groups:
        raise InvalidSamples(f"The samples hold no arrays. The inputs are {list(ports)}.")
    if None in groups and len(groups) > 1:
        raise InvalidSamples("The samples mix keys of the forms INPUT and N/INPUT. Use one form.")
    return [_checked(f"sample {n or 0}", groups[n], signature) for n in sorted(groups, key=lambda n: n or 0)]


def _parse_key(key: str, ports: Mapping[str, Port]) -> tuple[int | None, Port]:
    if key in ports:
        return None, ports[key]
    number, slash, name = key.partition("/")
    numbered = bool(slash) and number.isdecimal() and len(number) < 10
    if numbered and name in ports:
        return int(number), ports[name]
    hint = did_you_mean(name if numbered else key, ports)
    raise InvalidSamples(f"The samples' key {key!r} names no input of the library. {hint}")


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, port: Port) -> Array:
    """Checks the array's header first, so that no pickle is read and nothing larger than the input is unpacked."""
    key = member.filename.removesuffix(".npy")
    try:
        with archive.open(member) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            if dtype != port.type.dtype.numpy:
                raise InvalidSamples(f"The sample {key!r} is {dtype}; the input is {port.type}.")
            if len(shape) != port.type.rank or math.prod(shape) * dtype.itemsize > port.type.max_bytes:
                most = "" if port.type.shape == port.type.max_shape else f", at most {list(port.type.max_shape)}"
                raise InvalidSamples(f"The sample {key!r} has shape {list(shape)}; the input is {port.type}{most}.")
            file.seek(0)
            return np.asarray(npy.read_array(file, allow_pickle=False), order="C")
    except (ValueError, TokenError) as error:
        raise InvalidSamples(f"The sample {key!r} is not a numpy array: {error}.") from None


def _checked(name: str, feeds: Mapping[str, Array], signature: Signature) -> Case:
    if missing := [port.name for port in signature.inputs if port.name not in feeds]:
        raise InvalidSamples(f"In {name}, these inputs are missing: {missing}.")
    sizes: dict[Var, int] = {}
    for port in signature.inputs:
        for extent, size in zip(port.type.shape, feeds[port.name].shape):
            if isinstance(extent, Dim) and sizes.setdefault(extent, size) not in range(extent.low, extent.high + 1):
                raise InvalidSamples(
                    f"In {name}, input {port.name!r} makes {extent.name!r} {size}; "
                    f"its range is {extent.low}..{extent.high}."
                )
    for port in signature.inputs:
        if (given := feeds[port.name].shape) != (expected := _shape_at(port, sizes)):
            raise InvalidSamples(
                f"In {name}, input {port.name!r} has shape {list(given)}; it must have shape {list(expected)}."
            )
    return Case(name, {dim.name: sizes[dim] for dim in signature.dims}, feeds)
