"""Reads the form that submits a job. Its files stream into temporary files, whatever their size."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Any

from fastapi.concurrency import run_in_threadpool
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from app.api.body import Body
from app.api.order import MAX_FILES, MAX_SPEC_BYTES, Labels, where_it_belongs
from app.specs import looks_like_a_file, merge_spec
from compiler.errors import InvalidSpec, KilnError, LimitExceeded
from compiler.spec import Spec, parse_spec, read_json
from workers.errors import InvalidRequest
from workers.service import Submission

EXAMPLE = "curl -F model=@model.onnx -F target=x86-64-v3"

_FILE = {"type": "string", "format": "binary"}
_FIELDS: dict[str, dict[str, Any]] = {
    "model": {**_FILE, "description": "The ONNX file."},
    "target": {"type": "string", "description": "A preset, or a target as JSON. It overrides the spec's."},
    "spec": {"type": "string", "description": "The compile spec, as JSON."},
    "data": {"type": "array", "items": _FILE, "description": "External data, each with its `location` as file name."},
    "samples": {**_FILE, "description": "An .npz of inputs to verify on, with keys `INPUT` or `N/INPUT`."},
    "labels": {"type": "string", "description": "A JSON object of strings, to find the job by."},
    "webhook": {"type": "string", "description": "A URL that is told when the job ends."},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": ["model"], "additionalProperties": False}

_LABELS: TypeAdapter[dict[str, str]] = TypeAdapter(Labels)


class _Parser(MultiPartParser):
    """Starlette's parser, which here also names a field that is too long and notices a form that is cut short."""

    spool_max_size = 4 << 10  # A model may come with thousands of small files.
    complete = False

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        try:
            super().on_part_data(data, start, end)
        except MultiPartException:
            raise _too_long(self._current_part.field_name) from None

    def on_end(self) -> None:
        self.complete = True


@asynccontextmanager
async def reading(body: Body) -> AsyncIterator[Submission]:
    """Parses the form, and yields its submission. The submission's files last until the end of the block."""
    limits = {"max_files": MAX_FILES + len(_FIELDS), "max_fields": 2 * len(_FIELDS), "max_part_size": MAX_SPEC_BYTES}
    parser = _Parser(body.request.headers, body.chunks(), **limits)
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


async def _submission(form: FormData) -> Submission:
    for name in form:
        if name not in _FIELDS:
            raise InvalidRequest(f"The form has an unknown field {name!r}. {where_it_belongs(name, _FIELDS)}")
        if name != "data" and len(form.getlist(name)) > 1:
            raise InvalidRequest(f"The form has the field {name!r} more than once.")
    if "model" not in form:
        raise InvalidRequest(f"The form has no `model`. Send the ONNX file, as with `{EXAMPLE}`.")
    return Submission(
        spec=await run_in_threadpool(_spec, await _text(form, "spec"), await _text(form, "target")),
        model=_upload("model", form["model"]).file,
        data=[_location_and_file(_upload("data", part)) for part in form.getlist("data")],
        samples=_upload("samples", form["samples"]).file if "samples" in form else None,
        labels=await run_in_threadpool(_labels, await _text(form, "labels")),
        webhook=url.decode(errors="replace").strip() if (url := await _text(form, "webhook")) else None,
    )


def _upload(name: str, part: UploadFile | str) -> UploadFile:
    if isinstance(part, str):
        raise InvalidRequest(f"The field {name!r} is text; it must be a file. With curl, write `-F {name}=@FILE`.")
    return part


def _location_and_file(part: UploadFile) -> tuple[str, IO[bytes]]:
    return (part.filename or "").replace("%22", '"'), part.file  # That is how forms escape a quote.


async def _text(form: FormData, name: str) -> bytes | None:
    """Returns the content of a short field, whether it was sent as text or as a file."""
    part = form.get(name)
    if not isinstance(part, UploadFile):
        return part.encode() if part else None
    if len(text := await part.read(MAX_SPEC_BYTES + 1)) > MAX_SPEC_BYTES:
        raise _too_long(name)
    return text


def _too_long(name: str) -> LimitExceeded:
    return LimitExceeded(f"The field {name!r} is over {MAX_SPEC_BYTES >> 20} MiB. Is it the right file?")


def _check_is_content(name: str, text: bytes | None, error: type[KilnError]) -> None:
    """Raises `error` if the field holds the name of a file in place of its content."""
    if text and looks_like_a_file(text.decode(errors="replace")):
        raise error(
            f"The field {name!r} has a file's name, where its content belongs. With curl, write `-F {name}=@FILE`."
        )


def _spec(spec: bytes | None, target: bytes | None) -> Spec:
    if spec is None and target is None:
        raise InvalidSpec(f"The form has neither `target` nor `spec`. Name a target, as with `{EXAMPLE}`.")
    _check_is_content("spec", spec, InvalidSpec)
    fields = {} if spec is None else read_json(spec)
    return parse_spec(merge_spec(fields, target=target.decode("utf-8-sig", "replace") if target else None))


def _labels(text: bytes | None) -> dict[str, str]:
    _check_is_content("labels", text, InvalidRequest)
    try:
        return {} if text is None else _LABELS.validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        where = f"The label {fault['loc'][0]!r}" if fault["loc"] else "The field 'labels'"
        raise InvalidRequest(
            f'{where} is not valid: {fault["msg"]}. Labels are a JSON object of strings, as in {{"team": "search"}}.'
        ) from None
