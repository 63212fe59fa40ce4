"""The protocol's routes. Only inference leaves the event loop, so a busy server still answers its probes."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from app.host.endpoint import VERSION, Endpoint
from app.host.limits import Limits, Refusal, RunOptions, TooLarge
from app.host.messages import Answer, check_encoding
from app.listening import sign_of_a_web_page
from compiler import __version__

_EXTENSIONS = ("binary_tensor_data", "sequence", "sequence(string_id)")

_REQUEST_OVERHEAD_BYTES = 64 << 10  # A request counts as this much before its body, so that tiny ones are bounded too.
_CHUNK_BYTES = 256 << 10  # The event loop copies whatever part of a write the socket does not take at once.


def create_app(endpoint: Endpoint, limits: Limits, *, is_on_loopback: bool) -> ASGIApp:
    def constant(path: str, content: dict[str, Any]) -> Route:
        async def answer(request: Request) -> Response:
            _check_model(request, endpoint)
            return JSONResponse(content)

        return Route(path, answer)

    server = {"name": "tensorkiln", "version": __version__, "extensions": _EXTENSIONS}
    routes = [
        *(constant(path, server) for path in ("/v2", "/v2/")),
        constant("/v2/health/live", {"live": True}),
        constant("/v2/health/ready", {"ready": True}),
    ]
    inference = _Inference(endpoint, limits)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            constant(model, endpoint.metadata()),
            constant(f"{model}/ready", {"name": endpoint.name, "ready": True}),
            Route(f"{model}/infer", inference, methods=["POST"]),
        ]
    handlers: dict[Any, Any] = {Refusal: _refused, HTTPException: _not_routed, Exception: _unexpected}
    app = Starlette(routes=routes, exception_handlers=handlers)
    return _refusing_web_pages(app) if is_on_loopback else app


def _check_model(request: Request, endpoint: Endpoint) -> None:
    if (name := request.path_params.get("name", endpoint.name)) != endpoint.name:
        raise Refusal(f"There is no model {name!r}. This server has {endpoint.name!r}.", HTTPStatus.NOT_FOUND)
    if (version := request.path_params.get("version", VERSION)) != VERSION:
        raise Refusal(f"The model has no version {version!r}, but only {VERSION!r}.", HTTPStatus.NOT_FOUND)


@dataclass
class _Backlog:
    """The bytes of all the requests that are not yet answered, and of the answers that are not yet sent."""

    most: int
    held: int = 0


@dataclass
class _Share:
    """One request's part of the backlog. Only bytes that have arrived count, so a slow client holds up no other."""

    backlog: _Backlog
    held: int = 0

    def hold(self, size: int) -> None:
        self.backlog.held += size - self.held
        self.held = size

    def check_room(self) -> None:
        """The request's own bytes are left out, so that any request is served once the others have gone."""
        if self.backlog.held - self.held > self.backlog.most:
            raise Refusal(
                f"The server is busy: it holds over {self.backlog.most} bytes of other requests and answers, which is "
                "its --max-pending-bytes. Try again.",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )


class _Inference:
    """Takes a request through its steps: it arrives, waits for its turn, runs on a thread, and is answered."""

    def __init__(self, endpoint: Endpoint, limits: Limits) -> None:
        self._endpoint = endpoint
        self._limits = limits
        self._backlog = _Backlog(limits.pending_bytes)
        self._turns = asyncio.Semaphore(limits.concurrency)
        self._threads = ThreadPoolExecutor(limits.concurrency)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, share = Request(scope, receive), _Share(self._backlog)
        _check_model(request, self._endpoint)
        try:
            with suppress(ClientDisconnect):
                await self._send(await self._answer(request, share), share, send)
        finally:
            share.hold(0)

    async def _answer(self, request: Request, share: _Share) -> Answer:
        try:
            body = await self._receive(request, share)
            must_wait = self._turns.locked()
            async with self._turns:
                # An overloaded server would otherwise end up working only for clients that have given up.
                if must_wait and await request.is_disconnected():
                    raise ClientDisconnect
                share.check_room()
                return await self._run(request, body)
        except asyncio.CancelledError:  # uvicorn cancels what is left when the time for stopping has run out.
            raise Refusal("The server has stopped.", HTTPStatus.SERVICE_UNAVAILABLE) from None

    async def _run(self, request: Request, body: bytearray) -> Answer:
        """The run is stopped when its time is up, when its client has gone, or when the server stops."""
        loop, options = asyncio.get_running_loop(), RunOptions()

        async def watch() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._limits.run_seconds):
                    while (await request.receive())["type"] != "http.disconnect":
                        pass
            options.terminate = True

        watching = loop.create_task(watch())
        try:
            return await loop.run_in_executor(self._threads, self._endpoint.infer, request.headers, body, options)
        finally:
            options.terminate = True
            watching.cancel()

    async def _receive(self, request: Request, share: _Share) -> bytearray:
        check_encoding(request.headers)
        self._check_size(int(request.headers.get("content-length", 0)))
        share.check_room()
        share.hold(_REQUEST_OVERHEAD_BYTES)
        body = bytearray()
        try:
            async with asyncio.timeout(seconds := self._limits.timeout_seconds):
                async for chunk in request.stream():
                    self._check_size(size := len(body) + len(chunk))
                    share.check_room()
                    share.hold(_REQUEST_OVERHEAD_BYTES + size)
                    body += chunk
        except TimeoutError:
            message = f"The body has not arrived in {seconds:g} seconds, which is the server's --timeout."
            raise Refusal(message, HTTPStatus.REQUEST_TIMEOUT) from None
        return body

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.request_bytes):
            raise TooLarge(f"The body is over {most} bytes, which is the server's --max-request-bytes.")

    async def _send(self, answer: Answer, share: _Share, send: Send) -> None:
        """If the client does not take the whole answer in time, uvicorn logs that and closes the connection."""
        share.hold(size := sum(map(len, answer.pieces)))
        headers = Headers({**answer.headers, "Content-Length": str(size)})
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.timeout_seconds):
                await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
                for chunk in _chunks(answer.pieces):
                    size -= len(chunk)
                    await send({"type": "http.response.body", "body": chunk, "more_body": size > 0})


def _chunks(pieces: Sequence[bytes | memoryview]) -> Iterator[bytes]:
    """Joins small pieces and cuts large ones."""
    pending = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            pending += piece[start : start + _CHUNK_BYTES]
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    if pending:
        yield bytes(pending)


def _refusing_web_pages(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if sign := sign_of_a_web_page(Headers(scope=scope)):
            answer = _error(f"{sign}. On loopback, the server answers only local programs.", HTTPStatus.FORBIDDEN)
        await answer(scope, receive, send)

    return guarded


def _error(message: str, status: int) -> Response:
    headers = {"Retry-After": "1"} if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE) else {}
    return Response(json.dumps({"error": message}), status, headers, "application/json")


async def _refused(request: Request, error: Refusal) -> Response:
    return _error(str(error), error.status)


async def _not_routed(request: Request, error: HTTPException) -> Response:
    response = _error(f"There is no route {request.method} {request.scope['path']!r}.", error.status_code)
    response.headers.update(error.headers or {})
    return response


async def _unexpected(request: Request, error: Exception) -> Response:
    """Answers a request that has met a bug. uvicorn logs the traceback."""
    return _error("This is a fault in Tensorkiln. The server's log has the details.", HTTPStatus.INTERNAL_SERVER_ERROR)
