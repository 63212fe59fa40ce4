"""Reads a model's file, and the tensors in it or beside it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from google.protobuf.descriptor import Descriptor, FieldDescriptor  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from compiler.errors import InvalidModel
from compiler.frontend.constant_limits import require_room
from compiler.frontend.external import DataFiles
from compiler.frontend.other_formats import refuse_other_format
from compiler.ir.dtypes import Array, DType
from compiler.ir.types import TensorType
from compiler.limits import MODEL_BYTES, NESTING, NODES, RANK
from compiler.ops.common import dtype_of

_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external data."""
    try:
        refuse_other_format(path, is_upload=True)
        MODEL_BYTES.require(path.stat().st_size, "The model's own file has")
        data = path.read_bytes()
    except OSError as error:
        raise InvalidModel(f"The model cannot be read: {error.strerror}.") from None
    if not data:
        raise InvalidModel("The model file is empty. Export the model again, and check that the upload is complete.")
    if data.startswith(_LFS_POINTER):
        raise InvalidModel("The file is a Git LFS pointer, not the model. Run `git lfs pull`.")
    advice = "It is truncated or in another format; export it as ONNX, and check that the copy is complete."
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):  # Protobuf reads 100 levels of messages, and a subgraph takes three.
            raise NESTING.exceeded("Subgraphs or types are nested too deeply to be read") from None
        raise InvalidModel(f"The file's {len(data)} bytes are not an ONNX model. {advice}") from None
    if not (model.graph.output and model.opset_import):
        raise InvalidModel(f"The file has no {'opset' if model.graph.output else 'graph with outputs'}. {advice}")
    NODES.require(len(model.graph.node), "The model has")  # This precedes any walk. `Expansion` counts inner nodes.
    if field := _field_with_invalid_utf8(model):
        raise InvalidModel(f"A {field} in the model is not UTF-8. The file is damaged; copy or export it again.")
    return model


def _field_with_invalid_utf8(model: onnx.ModelProto) -> str | None:
    """Names a string field that is not UTF-8. Protobuf returns it as bytes, and does not refuse the file."""
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        for field in _string_and_message_fields(message.DESCRIPTOR):
            value = getattr(message, field.name)
            values = value if field.is_repeated else [value]
            if field.type == field.TYPE_MESSAGE and (field.is_repeated or message.HasField(field.name)):
                pending += values
            elif field.type == field.TYPE_STRING and any(isinstance(each, bytes) for each in values):
                return f"{message.DESCRIPTOR.name}.{field.name}"
    return None


@cache
def _string_and_message_fields(kind: Descriptor) -> list[FieldDescriptor]:
    fields = [each for each in kind.fields if each.name not in ("doc_string", "metadata_props")]
    return [each for each in fields if each.type in (each.TYPE_STRING, each.TYPE_MESSAGE)]


def external_locations(path: Path) -> list[str]:
    """The files that hold the model's external data, relative to its folder."""
    model = read_model(path)  # This comes first, since it has the better error for a missing file.
    return DataFiles(path).locations(model)


@contextmanager
def for_oracles(
    path: Path, locations: Sequence[str], change: Callable[[onnx.ModelProto], object] | None = None
) -> Iterator[Path]:
    """Yields the model's own path, or a copy's if it must `change` or if links lead to its external data.

    onnx refuses data that has a symbolic or hard link. onnxruntime takes some links, but only with the model's path."""
    files = DataFiles(path)
    if files.have_no_links(locations) and not change:
        yield path
        return
    with TemporaryDirectory(prefix="kiln-") as folder:
        files.copy(locations, Path(folder))
        copy = shutil.copyfile(path, Path(folder, path.name))
        if change:
            change(model := read_model(copy))
            copy.write_bytes(model.SerializeToString())
            del model
        yield copy


def subgraphs(node: onnx.NodeProto) -> list[tuple[str, onnx.GraphProto]]:
    return [(attribute.name, attribute.g) for attribute in node.attribute if attribute.HasField("g")]


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, files: DataFiles) -> Array:
    """The tensor as a dense array. External data is memory-mapped, and not copied."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor, files)
    dtype = dtype_of(tensor.data_type)
    RANK.require(len(tensor.dims), f"The weight {tensor.name!r} has")
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        is_external = onnx.external_data_helper.uses_external_data(tensor)
        data = files.view(tensor, dtype) if is_external else onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise InvalidModel(
            f"The data of {tensor.name!r} does not fill its shape {list(tensor.dims)}: {error}. Export the model again."
        ) from None
    _count_weight(TensorType(dtype, data.shape), f"The weight {tensor.name!r}", files)
    return data


def _count_weight(tensor: TensorType, who: str, files: DataFiles) -> None:
    require_room(tensor, who)
    files.weights.add(tensor.max_bytes, f"{who} brings the model's weights to")


def _dense(sparse: onnx.SparseTensorProto, files: DataFiles) -> Array:
    values, places = read_tensor(sparse.values, files), read_tensor(sparse.indices, files)
    who = f"The sparse tensor {sparse.values.name!r}"
    _count_weight(TensorType(DType(values.dtype.name), tuple(sparse.dims)), who, files)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidModel(f"{who} is malformed: {error}.") from None
    return dense
