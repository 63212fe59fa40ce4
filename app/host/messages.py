"""The protocol's inference request and response, with the extensions for binary tensors and for sequences.

A body is a JSON object. If `Inference-Header-Content-Length` gives that object's length, the data of the binary
tensors follows it, in the order in which the object lists them.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError, model_validator
from pydantic_core import from_json, to_json

from app.host.limits import Refusal, TooLarge

JSON_LENGTH = "Inference-Header-Content-Length"

_MAX_RANK = 16  # This is KILN_MAX_RANK in the C API.
_MOST_CONTAINERS = 1 << 21  # Parsed, an array or an object takes about 100 bytes, for as few as 2 of text.
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}

Size = Annotated[int, Field(ge=0, lt=1 << 63)]
Text = Annotated[str, Field(max_length=4096)]


class _Object(BaseModel):
    """Unknown fields are ignored, since clients add their own. Some send null for a field that they leave out."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("this must be an object")
        return {key: value for key, value in given.items() if value is not None}


class _TensorParameters(_Object):
    binary_data_size: Size | None = None
    binary_data: bool | None = None

    # Triton's server has these extensions. Ignoring one would give the client another answer than it asked for.
    classification: Any = None
    shared_memory_region: Any = None

    @model_validator(mode="after")
    def _check_extensions(self) -> Self:
        if self.classification or self.shared_memory_region:
            raise ValueError("this server has neither `classification` nor shared memory")
        return self


class Input(_Object):
    name: Text
    datatype: Text
    shape: Annotated[list[Size], Field(max_length=_MAX_RANK), FailFast()]
    parameters: _TensorParameters = Field(default_factory=_TensorParameters)
    data: Any = None
    """The values from the JSON, or a `memoryview` of the binary data."""


class Output(_Object):
    name: Text
    parameters: _TensorParameters = Field(default_factory=_TensorParameters)


class Parameters(_Object):
    binary_data_output: bool = False
    sequence_id: Annotated[int, Field(ge=0, lt=1 << 64)] | Text = 0
    sequence_start: bool = False
    sequence_end: bool = False


class InferenceRequest(_Object):
    id: Text | None = None
    parameters: Parameters = Field(default_factory=Parameters)
    inputs: Annotated[list[Input], FailFast()]
    outputs: Annotated[list[Output], FailFast()] = []

    def wants_binary(self, output: Output) -> bool:
        own = output.parameters.binary_data
        return self.parameters.binary_data_output if own is None else own


def check_encoding(headers: Mapping[str, str]) -> None:
    if (encoding := _encoding(headers)) not in ("identity", *_WINDOW_BITS):
        message = f"The Content-Encoding is {encoding!r}; it must be gzip or deflate, or be left out."
        raise Refusal(message, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)


def read_request(headers: Mapping[str, str], body: bytes | bytearray, most_bytes: int) -> InferenceRequest:
    if (encoding := _encoding(headers)) != "identity":
        body = _inflated(body, encoding, most_bytes)
    stated = headers.get(JSON_LENGTH, str(len(body)))
    if not re.fullmatch("[0-9]{1,19}", stated) or (length := int(stated)) > len(body):
        raise Refusal(f"{JSON_LENGTH} is {stated!r}; it must be a number up to the body's {len(body)} bytes.")
    if length > _MOST_CONTAINERS and body.count(b"[", 0, length) + body.count(b"{", 0, length) > _MOST_CONTAINERS:
        raise TooLarge(f"The JSON has over {_MOST_CONTAINERS} arrays and objects. Send the data flat, or as binary.")
    try:
        request = InferenceRequest.model_validate(from_json(body[:length]))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        fault = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")]))
        raise Refusal(f"The body is not an inference request. {fault}.") from None
    except ValueError as error:
        advice = "" if JSON_LENGTH in headers else f" If binary data follows the JSON, send {JSON_LENGTH}."
        raise Refusal(f"The body is not valid JSON: {error}.{advice}") from None
    _attach_binary_data(request.inputs, memoryview(body)[length:])
    return request


def _encoding(headers: Mapping[str, str]) -> str:
    return headers.get("content-encoding", "").lower() or "identity"


def _inflated(body: bytes | bytearray, encoding: str, most_bytes: int) -> bytes:
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        inflated = stream.decompress(body, most_bytes + 1)
    except zlib.error as error:
        raise Refusal(f"The body is not valid {encoding}: {error}.") from None
    if len(inflated) > most_bytes:
        raise TooLarge(f"The body inflates to over {most_bytes} bytes, which is the server's --max-request-bytes.")
    if not stream.eof or stream.unused_data:
        raise Refusal(f"The body is not one whole stream of {encoding}.")
    return inflated


def _attach_binary_data(inputs: Sequence[Input], binary: memoryview) -> None:
    end = 0
    for each in inputs:
        size = each.parameters.binary_data_size
        if (size is None) == (each.data is None):
            raise Refusal(f"Input {each.name!r} must have either `data` or the parameter `binary_data_size`.")
        if size is not None:
            each.data = binary[end : (end := end + size)]
    if end != len(binary):
        raise Refusal(f"The inputs' `binary_data_size` add up to {end}, and {len(binary)} bytes follow the JSON.")


@dataclass(frozen=True)
class Result:
    """An output. Its `data` is in pieces, which together are either its binary data or the items of a JSON array."""

    description: dict[str, Any]
    data: Sequence[bytes | memoryview]
    is_binary: bool


@dataclass(frozen=True)
class Answer:
    """A response whose body is in pieces, so that large outputs are not copied to join them."""

    headers: Mapping[str, str]
    pieces: Sequence[bytes | memoryview]


def write_response(fields: Mapping[str, Any], results: Sequence[Result]) -> Answer:
    """`fields` are those of the response beside its outputs."""
    text: list[bytes | memoryview] = [_left_open(fields), b',"outputs":[']
    for number, result in enumerate(results):
        text.append(b"," if number else b"")
        if result.is_binary:
            parameters = result.description.get("parameters", {}) | {"binary_data_size": sum(map(len, result.data))}
            text.append(to_json(result.description | {"parameters": parameters}))
        else:
            text += [_left_open(result.description), b',"data":[', *result.data, b"]}"]
    text.append(b"]}")
    if not any(result.is_binary for result in results):
        return Answer({"Content-Type": "application/json"}, text)
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(sum(map(len, text)))}
    return Answer(headers, [*text, *(piece for result in results if result.is_binary for piece in result.data)])


def _left_open(fields: Mapping[str, Any]) -> bytes:
    """Returns a JSON object without its closing brace."""
    return to_json(fields)[:-1]
