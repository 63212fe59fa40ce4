"""Every error leaves as an RFC 9457 problem. Routes only raise; the status follows from the error's class."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.schemas import Problem
from compiler.errors import InvalidSpec, KilnError, LimitExceeded
from workers import errors
from workers.errors import InvalidRequest, NotFound, Unavailable
from workers.records import OUTAGES
from workers.store import FAULTS, is_out_of_space

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"


class MethodNotAllowed(KilnError):
    code = "method_not_allowed"
    title = "The route does not take this method"


class UnsupportedMediaType(KilnError):
    code = "unsupported_media_type"
    title = "The request's body is of the wrong type"


class InvalidRange(KilnError):
    code = "invalid_range"
    title = "The range lies outside the file"


STATUS: Mapping[type[KilnError], int] = {
    InvalidRequest: 400,
    errors.UnknownFile: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    NotFound: 404,
    MethodNotAllowed: 405,
    errors.JobEnded: 409,
    errors.NoResult: 409,
    LimitExceeded: 413,
    errors.StorageFull: 413,
    UnsupportedMediaType: 415,
    InvalidRange: 416,
    InvalidSpec: 422,
    errors.IdempotencyConflict: 422,
    errors.TooManyJobs: 429,
    Unavailable: 503,
}

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "2"}}

RESPONSES: dict[int | str, dict[str, Any]] = {
    kind: {"description": description, "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for kind, description in (("4XX", "The request was refused."), ("5XX", "The service failed."))
}


def respond(error: KilnError, headers: Mapping[str, str] | None = None) -> Response:
    status = STATUS.get(type(error), 500)
    headers = {**_HEADERS.get(status, {}), **(headers or {})}
    # The JSON is escaped to ASCII, since a message may quote text that is not valid Unicode.
    return Response(json.dumps({**error.problem(), "status": status}), status, headers, MEDIA_TYPE)


async def _raised(request: Request, error: KilnError) -> Response:
    return respond(error)


async def _bad_parameters(request: Request, error: RequestValidationError) -> Response:
    faults = [{"field": str(fault["loc"][1]), "message": fault["msg"]} for fault in error.errors()]
    return respond(InvalidRequest("\n".join(f"{f['field']}: {f['message']}." for f in faults), errors=faults))


async def _not_routed(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    if error.status_code == STATUS[MethodNotAllowed]:
        return respond(MethodNotAllowed(f"{path!r} does not take {request.method}."), error.headers)
    return respond(NotFound(f"There is no route {path!r}. They are listed at {request.scope['root_path']}/docs."))


async def _hung_up(request: Request, error: ClientDisconnect) -> Response:
    return respond(InvalidRequest("The connection closed before the request was complete."))


async def outage(request: Request, error: Exception) -> Response:
    log.error("%s %r failed: %s", request.method, request.scope["path"], error)
    if is_out_of_space(error):
        return respond(Unavailable("The service's disk is full. Try again when its operator has made room."))
    return respond(Unavailable("The service cannot use its database or its files. Try again later; its log says why."))


async def _unexpected(request: Request, error: Exception) -> Response:
    """Answers a request whose route has a bug. uvicorn logs the traceback."""
    return respond(KilnError("This is a fault in Tensorkiln. The service's log has the details."))


HANDLERS: dict[int | type[Exception], Any] = {
    KilnError: _raised,
    RequestValidationError: _bad_parameters,
    HTTPException: _not_routed,
    ClientDisconnect: _hung_up,
    **dict.fromkeys([*OUTAGES, *FAULTS], outage),
    Exception: _unexpected,
}
