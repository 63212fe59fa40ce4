"""Reads the form that submits a job. Its files stream into temporary files, whatever their size.

FastAPI's own form parameters would read the whole body before anything about the request could be checked.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Annotated, Any

from fastapi import Request
from pydantic import ByteSize, Field, StringConstraints, TypeAdapter, ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from app.api.problems import UnsupportedMediaType
from app.specs import merge_spec
from compiler.errors import InvalidSpec, LimitExceeded, did_you_mean
from compiler.spec import Spec, parse_spec, read_json
from workers.errors import InvalidRequest
from workers.service import Submission

MAX_TEXT_BYTES = 1 << 20
MAX_FILES = 10_000

_MULTIPART = "multipart/form-data"
_EXAMPLE = "curl -F model=@model.onnx -F target=x86-64-v3"

_FILE = {"type": "string", "format": "binary"}
_FIELDS: dict[str, dict[str, Any]] = {
    "model": {**_FILE, "description": "The ONNX file."},
    "target": {"type": "string", "description": "A preset, or a target as JSON. It overrides the spec's."},
    "spec": {"type": "string", "description": "The compile spec, as JSON."},
    "data": {"type": "array", "items": _FILE, "description": "External data, each with its `location` as file name."},
    "samples": {**_FILE, "description": "An .npz of inputs to verify on, with keys `INPUT` or `N/INPUT`."},
    "labels": {"type": "string", "description": "A JSON object of strings, to find the job by."},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": ["model"], "additionalProperties": False}
OPENAPI = {"requestBody": {"required": True, "content": {_MULTIPART: {"schema": _SCHEMA}}}}

_LabelKey = Annotated[str, StringConstraints(pattern=r"^[\w./-]+$", max_length=64)]
_LabelValue = Annotated[str, StringConstraints(pattern=r"^\P{Cc}*$", max_length=256)]
_LABELS: TypeAdapter[dict[str, str]] = TypeAdapter(Annotated[dict[_LabelKey, _LabelValue], Field(max_length=32)])


class _Parser(MultiPartParser):
    spool_max_size = 16 << 10  # A model may come with thousands of small files.
    complete = False

    def on_end(self) -> None:
        self.complete = True


@asynccontextmanager
async def read_submission(request: Request, max_bytes: ByteSize) -> AsyncIterator[Submission]:
    """The submission's files last until the end of the block."""
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type != _MULTIPART:
        raise UnsupportedMediaType(f"The body is {content_type!r}; it must be {_MULTIPART!r}, as from `{_EXAMPLE}`.")
    parser = _Parser(request.headers, _body(request, max_bytes), max_files=MAX_FILES, max_part_size=MAX_TEXT_BYTES)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise InvalidRequest(f"The form cannot be read. {error.message}") from None
    try:
        if not parser.complete:
            raise InvalidRequest("The form is cut short: its closing boundary is missing.")
        yield await _submission(form)
    finally:
        await form.close()


async def _body(request: Request, max_bytes: ByteSize) -> AsyncGenerator[bytes, None]:
    """Starlette's own limit would answer in plain text."""

    def check(size: int) -> None:
        if size > max_bytes:
            detail = f"The upload is over {max_bytes.human_readable()}, which is the service's KILN_MAX_UPLOAD_BYTES."
            raise LimitExceeded(detail, max_upload_bytes=int(max_bytes))

    check(int(request.headers.get("content-length", 0)))
    received = 0
    async for chunk in request.stream():
        check(received := received + len(chunk))
        yield chunk


async def _submission(form: FormData) -> Submission:
    for name in form:
        if name not in _FIELDS:
            hint = "It belongs inside `spec`." if name in Spec.model_fields else did_you_mean(name, _FIELDS)
            raise InvalidRequest(f"The form has an unknown field {name!r}. {hint}")
        if name != "data" and len(form.getlist(name)) > 1:
            raise InvalidRequest(f"The form has the field {name!r} more than once.")
    if "model" not in form:
        raise InvalidRequest(f"The form has no `model`. Send the ONNX file, as with `{_EXAMPLE}`.")
    return Submission(
        spec=_spec(await _text(form, "spec"), await _text(form, "target")),
        model=_upload("model", form["model"]).file,
        data=[_located(_upload("data", part)) for part in form.getlist("data")],
        samples=_upload("samples", form["samples"]).file if "samples" in form else None,
        labels=_labels(await _text(form, "labels")),
    )


def _upload(name: str, part: UploadFile | str) -> UploadFile:
    if isinstance(part, str):
        raise InvalidRequest(f"The field {name!r} is text; it must be a file. With curl, write `-F {name}=@FILE`.")
    return part


def _located(part: UploadFile) -> tuple[str, IO[bytes]]:
    return (part.filename or "").replace("%22", '"'), part.file  # That is how forms escape a quote.


async def _text(form: FormData, name: str) -> bytes | None:
    """A short field, whether it was sent as text or as a file."""
    part = form.get(name)
    if not isinstance(part, UploadFile):
        return part.encode() if part else None
    if len(text := await part.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
        raise LimitExceeded(f"The field {name!r} is over {MAX_TEXT_BYTES >> 20} MiB. Is it the right file?")
    return text


def _spec(spec: bytes | None, target: bytes | None) -> Spec:
    if spec is None and target is None:
        raise InvalidSpec(f"The form has neither `target` nor `spec`. Name a target, as with `{_EXAMPLE}`.")
    fields = {} if spec is None else read_json(spec)
    return parse_spec(merge_spec(fields, target=target.decode("utf-8-sig", "replace") if target else None))


def _labels(text: bytes | None) -> dict[str, str]:
    try:
        return {} if text is None else _LABELS.validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        where = f"The label {fault['loc'][0]!r}" if fault["loc"] else "The field 'labels'"
        raise InvalidRequest(
            f'{where} is not valid: {fault["msg"]}. Labels are a JSON object of strings, as in {{"team": "search"}}.'
        ) from None
