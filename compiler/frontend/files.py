"""Reads a model's file, and the tensors in it or beside it."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import onnx_ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from compiler.errors import InvalidModel, MissingData
from compiler.ir.dtypes import DTYPE_OF_CODE, Array, DType
from compiler.ir.tensor import Unsupported

_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external data."""
    try:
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
    except DecodeError:
        raise InvalidModel(f"The file's {len(data)} bytes are not an ONNX model. {advice}") from None
    if not (model.graph.output and model.opset_import):
        raise InvalidModel(f"The file has no {'opset' if model.graph.output else 'graph with outputs'}. {advice}")
    return model


def external_locations(path: Path) -> list[str]:
    """The files that hold the model's external data, relative to its folder."""
    return _locations(read_model(path))


def require_external_data(model: onnx.ModelProto, folder: Path) -> None:
    if missing := [location for location in _locations(model) if not (folder / location).is_file()]:
        raise MissingData(
            f"The model keeps weights in {', '.join(map(repr, missing[:10]))}. Put each file beside the model, "
            "or upload it as a `data` part whose file name is exactly that.",
            locations=missing,
        )


def subgraphs(node: onnx.NodeProto) -> list[tuple[str, onnx.GraphProto]]:
    return [(attribute.name, attribute.g) for attribute in node.attribute if attribute.HasField("g")]


def dtype_of_code(code: int) -> DType:
    if code not in DTYPE_OF_CODE:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else f"number {code}"
        raise Unsupported(f"the element type {name} is none of {', '.join(DType)}")
    return DTYPE_OF_CODE[code]


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, folder: Path) -> Array:
    """External data is mapped, not read. `folder` is absolute, so that onnx-ir keeps every path inside it."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor, folder)
    dtype_of_code(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return np.asarray(onnx_ir.serde.deserialize_tensor(tensor, folder).numpy())
    except (ValueError, TypeError, OSError, onnx_ir.serde.SerdeError) as error:
        if onnx.external_data_helper.uses_external_data(tensor):
            raise MissingData(f"The external data of {tensor.name!r} is incomplete or unreadable: {error}.") from None
        raise InvalidModel(
            f"The data of {tensor.name!r} does not fill its shape {list(tensor.dims)}: {error}."
        ) from None


def _dense(sparse: onnx.SparseTensorProto, folder: Path) -> Array:
    values, places = read_tensor(sparse.values, folder), read_tensor(sparse.indices, folder)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidModel(f"The sparse tensor {sparse.values.name!r} is malformed: {error}.") from None
    return dense


def _locations(model: onnx.ModelProto) -> list[str]:
    external = (tensor for tensor in _tensors(model) if onnx.external_data_helper.uses_external_data(tensor))
    found = {entry.value: None for tensor in external for entry in tensor.external_data if entry.key == "location"}
    for location in found:
        path = PurePosixPath(location if isinstance(location, str) else "")
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in location:
            raise InvalidModel(
                f"The external data's location {location!r} is not a file inside the model's folder. "
                "Save the model again with a plain file name as the location."
            )
    return list(found)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        body = pending.pop()
        attributes = [attribute for node in body.node for attribute in node.attribute]
        sparse = [attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")]
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        yield from (attribute.t for attribute in attributes if attribute.HasField("t"))
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))
        pending += [attribute.g for attribute in attributes if attribute.HasField("g")]
