"""The files that hold a model's external data.

A model could name any file, whose bytes would then end up in a bundle. So a file is opened only if it really lies in
the model's folder, or, as in a download cache, where the links to the model itself lead.
"""

import math
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data

from compiler.errors import InvalidModel, MissingData
from compiler.ir.dtypes import Array, DType, unpack_nibbles
from compiler.limits import WEIGHT_BYTES, Tally

_SHARED_STORE_MARK = "blobs/.huggingface-shared-blobs"


class DataFiles:
    """Each file is mapped once, however many tensors it holds, and each tensor is a read-only view of it.

    After `require`, `stored_bytes` is the size of the model with its data, and `weights` counts what is read from it.
    """

    def __init__(self, model: Path) -> None:
        self.stored_bytes = model.stat().st_size  # This also refuses links that go round in a circle.
        self._folder, self._allowed = Path(os.path.realpath(model.parent)), _allowed_folders(model)
        self._mapped: dict[Path, mmap.mmap | bytes] = {}
        self.weights = Tally(WEIGHT_BYTES)

    def locations(self, model: onnx.ModelProto) -> list[str]:
        """The files that the model names, relative to its folder."""
        found = {_entries(each).get("location", ""): None for each in all_tensors(model) if uses_external_data(each)}
        for location in found:
            self._checked_path(location)
        return list(found)

    def require(self, model: onnx.ModelProto) -> list[str]:
        """Checks that every file of the model exists, and returns their `locations`."""
        paths = {location: self._checked_path(location) for location in self.locations(model)}
        if missing := [location for location, path in paths.items() if not os.path.isfile(path)]:  # noqa: PTH113
            raise MissingData(
                f"The model keeps weights in {', '.join(map(repr, missing[:10]))}. Put each file beside the model, "
                "or upload it as a `data` part whose file name is exactly that.",
                locations=missing,
            )
        self.stored_bytes += sum(path.stat().st_size for path in set(paths.values()))
        self.weights = Tally(WEIGHT_BYTES.given(self.stored_bytes))
        return list(paths)

    def view(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        entries, count = _entries(tensor), math.prod(tensor.dims)
        location, size = entries.get("location", ""), -(-count // 2) if dtype.is_nibble else count * dtype.bytes
        offset, length = _byte_count(tensor, "offset", default=0), _byte_count(tensor, "length", default=size)
        if length != size:
            raise InvalidModel(
                f"The external data of {tensor.name!r} has {length} bytes, but {dtype}{list(tensor.dims)} takes "
                f"{size}. Save the model again."
            )
        data = self._map(location)
        if offset + size > len(data):
            raise MissingData(
                f"The data of {tensor.name!r} ends at byte {offset + size} of {location!r}, which has only "
                f"{len(data)}. Check that the file is complete, and that it belongs to this model.",
                locations=[location],
            )
        if dtype.is_nibble:
            return unpack_nibbles(np.frombuffer(data, np.uint8, size, offset), dtype, tuple(tensor.dims))
        return np.frombuffer(data, dtype.numpy, count, offset).reshape(tuple(tensor.dims))

    def have_no_links(self, locations: Iterable[str]) -> bool:
        """Whether none of these files is reached through a symbolic link, or has a second hard link."""
        paths = {self._folder / location: self._checked_path(location) for location in locations}
        return all(named == real and real.stat().st_nlink == 1 for named, real in paths.items())

    def copy(self, locations: Iterable[str], folder: Path) -> None:
        for location in set(map(PurePosixPath, locations)):
            (folder / location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._checked_path(str(location)), folder / location)

    def _map(self, location: str) -> mmap.mmap | bytes:
        path = self._checked_path(location)
        if path not in self._mapped:
            try:
                with path.open("rb") as file:
                    is_empty = not path.stat().st_size  # mmap refuses an empty file.
                    self._mapped[path] = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise MissingData(f"{location!r} cannot be read: {error.strerror}.", locations=[location]) from None
        return self._mapped[path]

    def _checked_path(self, location: str) -> Path:
        written = PurePosixPath(location)
        if written.is_absolute() or ".." in written.parts or not written.parts or "\0" in location:
            raise InvalidModel(
                f"The external data's location {location!r} is not a file inside the model's folder. "
                "Save the model again with a plain file name as the location."
            )
        path = Path(os.path.realpath(self._folder / written))
        if not any(map(path.is_relative_to, self._allowed)):
            raise InvalidModel(
                f"The external data's location {location!r} is a link that leads out of the model's folder, and not "
                "to where the model's own file lies. Put a copy of the file there instead."
            )
        return path


def _allowed_folders(model: Path) -> list[Path]:
    """The folder of the model, and that of each link on the way to its real file.

    Hugging Face's cache links a snapshot's files into the repository's `blobs/`, and may link the blobs into a store
    that all repositories share. The store spreads its files over subfolders, so the whole of it is allowed."""
    folders = [Path(os.path.realpath(model.parent))]
    while (model := folders[-1] / model.name).is_symlink():
        model = folders[-1] / model.readlink()
        folders.append(Path(os.path.realpath(model.parent)))
    marks = [above / _SHARED_STORE_MARK for above in folders[-1].parents] if folders[1:] else []
    return [*folders, *(mark.parent for mark in marks if mark.is_file())]


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _byte_count(tensor: onnx.TensorProto, key: str, default: int) -> int:
    text = _entries(tensor).get(key)
    if text is None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise InvalidModel(
            f"The external data of {tensor.name!r} has the {key} {text!r}, which is no number of bytes. "
            "Save the model again."
        )
    return int(text)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        body = pending.pop()
        attributes = [attribute for node in body.node for attribute in node.attribute]
        attributes += body.attribute_proto if isinstance(body, onnx.FunctionProto) else []
        sparse = [attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")]
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        yield from (attribute.t for attribute in attributes if attribute.HasField("t"))
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))
        pending += [attribute.g for attribute in attributes if attribute.HasField("g")]
