"""Keeps a model's weights in one file of a scratch folder, so that the model itself is cheap to copy and to save."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data, uses_external_data

from compiler.frontend.external import DataFiles, all_tensors
from compiler.frontend.files import read_model, read_tensor, subgraphs
from compiler.ir.dtypes import Array
from compiler.ir.origins import inner_path

_STORE = "weights"
_MOST_INLINE_ELEMENTS = 1024  # A smaller tensor may be a shape, which onnxruntime reads only from the model itself.
_MOST_SINGLE_FILE_BYTES = 1 << 30
_ALIGNMENT = 64


class ModelFolder:
    """`model` is the submitted model, with its large tensors moved to the folder's store."""

    def __init__(self, submitted: Path, folder: Path) -> None:
        self.folder, self.model = folder, read_model(submitted)
        (folder / _STORE).touch()
        files = DataFiles(submitted)
        files.require(self.model)
        for tensor in all_tensors(self.model):
            is_large = math.prod(tensor.dims) > _MOST_INLINE_ELEMENTS and tensor.HasField("raw_data")
            if uses_external_data(tensor):
                tensor.CopyFrom(self.stored(tensor.name, read_tensor(tensor, files)))
            elif is_large:
                _move_data(tensor, folder / _STORE)
        self.model = onnx.load_model_from_string(self.model.SerializeToString())  # Protobuf frees only whole messages.
        self._files = DataFiles(self.saved(self.model))
        self._files.require(self.model)

    def stored(self, name: str, data: Array) -> onnx.TensorProto:
        tensor = numpy_helper.from_array(data, name)
        if data.size > _MOST_INLINE_ELEMENTS:
            _move_data(tensor, self.folder / _STORE)
        return _compacted(tensor)

    def read(self, tensor: onnx.TensorProto) -> Array:
        """Returns a tensor of the submitted model. A large one is mapped, and not copied."""
        return read_tensor(tensor, self._files)

    def saved(self, model: onnx.ModelProto) -> Path:
        """Saves a model beside the store, in place of the last one."""
        (path := self.folder / "model.onnx").write_bytes(model.SerializeToString())
        return path

    def export(self, model: onnx.ModelProto, path: Path) -> None:
        """Writes a model with the weights that it uses: inside it, or in `PATH.data` if they are very large."""
        model = copy_of(model)
        external = [(x, {e.key: e.value for e in x.external_data}) for x in all_tensors(model) if uses_external_data(x)]
        is_large = sum(int(place["length"]) for _, place in external) > _MOST_SINGLE_FILE_BYTES
        with (self.folder / _STORE).open("rb") as store:
            for tensor, place in external:
                store.seek(int(place["offset"]))
                whole = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
                whole.raw_data = store.read(int(place["length"]))
                if is_large:
                    _move_data(whole, path.with_name(f"{path.name}.data"))
                tensor.CopyFrom(whole)
        path.write_bytes(model.SerializeToString())


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def all_graphs(graph: onnx.GraphProto, path: str | None = None) -> Iterator[tuple[str | None, onnx.GraphProto]]:
    """Yields the graph and then its subgraphs at any depth, each with its path."""
    yield path, graph
    for index, node in enumerate(graph.node):
        for name, body in subgraphs(node):
            yield from all_graphs(body, inner_path((path, index), name))


def _move_data(tensor: onnx.TensorProto, file: Path) -> None:
    """Appends the tensor's bytes to the file, and makes the tensor refer to them there."""
    with file.open("ab") as store:
        store.write(bytes(-store.tell() % _ALIGNMENT))
        offset, length = store.tell(), store.write(tensor.raw_data)
    set_external_data(tensor, file.name, offset, length)
    tensor.ClearField("raw_data")


def _compacted(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """A message holds on to the memory of a cleared field, and a copy of it does not."""
    return onnx.load_tensor_from_string(tensor.SerializeToString())
