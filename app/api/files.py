"""Uploading a file once, under its digest."""

from tempfile import TemporaryFile
from typing import IO, Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from app import schemas
from app.api.body import Body
from app.api.dependencies import TenantFiles, TheService
from app.api.order import DIGEST
from workers.errors import InvalidRequest, NotFound
from workers.files import Files
from workers.store import measure

router = APIRouter(prefix="/files", tags=["files"])

Digest = Annotated[str, Path(pattern=DIGEST, description="The SHA-256 of the file, in hexadecimal.")]

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_KNOWN: dict[int | str, dict[str, Any]] = {200: {"model": schemas.File, "description": "It was there already."}}


@router.put("/{sha256}", status_code=201, responses=_KNOWN, openapi_extra={"requestBody": {"content": _BYTES}})
async def put_file(
    sha256: Digest, request: Request, response: Response, service: TheService, files: TenantFiles
) -> schemas.File:
    """Stores the body, for jobs to name by its digest. If none does, it is removed after an hour by default."""
    sha256, body = sha256.lower(), Body.of_upload(request, service.settings)
    if known := (await run_in_threadpool(files.find, [sha256])).get(sha256):
        response.status_code = 200
        if body.announced_bytes > known.size:
            raise _wrong_content(sha256, f"has {body.announced_bytes} bytes")
    else:
        await run_in_threadpool(service.make_room, files.ledger.tenant, body.announced_bytes)
    file = TemporaryFile()  # noqa: SIM115
    try:
        async for chunk in body.chunks():
            await run_in_threadpool(file.write, chunk)
        return await run_in_threadpool(_add, files, file, sha256)
    finally:
        await run_in_threadpool(file.close)  # Freeing gigabytes takes a while.


@router.head("/{sha256}", response_class=Response)
def head_file(sha256: Digest, files: TenantFiles) -> Response:
    """Answers 200 if you have uploaded the file, and then keeps it as if you had just done so."""
    if not (known := files.find([sha256.lower()])):
        raise NotFound(f"There is no file {sha256}.")
    [blob] = known.values()
    return Response(headers={"Content-Length": str(blob.size), "ETag": f'"{blob.sha256}"'})


def _add(files: Files, file: IO[bytes], sha256: str) -> schemas.File:
    if (blob := measure(file)).sha256 != sha256:
        raise _wrong_content(sha256, f"has {blob.size} bytes with the SHA-256 {blob.sha256}")
    files.add({blob: file}, is_upload=True)
    return schemas.File(sha256=blob.sha256, size=blob.size)


def _wrong_content(sha256: str, found: str) -> InvalidRequest:
    return InvalidRequest(f"The body {found}, so it is not the file {sha256}. With curl, send it with `-T FILE`.")
