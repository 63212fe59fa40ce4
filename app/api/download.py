"""Serves a stored file as RFC 9110 asks. Starlette's `FileResponse` does so only for files on the local disk."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from app.api import problems
from workers.files import Files
from workers.records import Job, JobFile

_MEDIA_TYPES = {".json": "application/json", ".tar": "application/x-tar"}
_OTHER = "application/octet-stream"

_CONTENT: dict[str, Any] = {kind: {} for kind in (*_MEDIA_TYPES.values(), _OTHER)}
RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The file.", "content": _CONTENT},
    206: {"description": "The bytes in `Range`.", "content": _CONTENT},
    304: {"description": "The file matches `If-None-Match`."},
}


def download(request: Request, files: Files, job: Job, file: JobFile) -> Response:
    etag, path = f'"{file.sha256}"', PurePosixPath(file.name)
    if {etag, f"W/{etag}", "*"} & {tag.strip() for tag in request.headers.get("if-none-match", "").split(",")}:
        return Response(status_code=304, headers={"ETag": etag})
    file_name = quote(path.name, safe="+")  # A wheel's version may have a plus, and curl saves the name as it is.
    headers = {
        "ETag": etag,
        "Accept-Ranges": "bytes",
        "Content-Length": str(file.size),
        "Content-Type": _MEDIA_TYPES.get(path.suffix, _OTHER),
        "Content-Disposition": f'attachment; filename="{file_name}"',
        "X-Content-Type-Options": "nosniff",
    }
    if request.method == "HEAD":
        return Response(headers=headers)

    span = _span(request.headers.get("range", ""), file.size)
    if span is None or request.headers.get("if-range", etag) != etag:
        return StreamingResponse(content(files, job, file), headers=headers)
    if not span:
        error = problems.InvalidRange(f"{file.name!r} has {file.size} bytes, and the range holds none of them.")
        return problems.respond(error, {"Content-Range": f"bytes */{file.size}"})
    headers |= {"Content-Length": str(len(span)), "Content-Range": f"bytes {span[0]}-{span[-1]}/{file.size}"}
    return StreamingResponse(content(files, job, file, span), 206, headers)


def content(files: Files, job: Job, artifact: JobFile, span: range | None = None) -> Iterator[bytes]:
    if parts := job.parts.get(artifact.name):
        return files.stream_joined(parts, span or range(artifact.size))
    return files.stream(artifact.sha256, span)


def _span(header: str, size: int) -> range | None:
    """Returns the bytes that a `Range` header asks for.

    Any form but a single range gives None, and the standard then lets a server send the whole file.
    """
    match = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header, re.IGNORECASE)
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    return range(int(first), min(size, int(last) + 1) if last else size)
