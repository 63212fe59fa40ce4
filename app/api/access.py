"""Identifies the caller by its token. While there are no tokens, only the service's own user may call."""

import logging
import os
import re
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api import peers, problems
from app.listening import sign_of_a_web_page
from workers.errors import Forbidden
from workers.records import OUTAGES, Caller, Tokens

log = logging.getLogger(__name__)

_BEARER = HTTPBearer(auto_error=False, scheme_name="token", description="From `kiln token create`, once any exists.")
Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]

_PROXY_HEADER = re.compile(r"forwarded|via|x-forwarded-.*|x-real-ip")
_NEEDS_A_TOKEN = "Such a request needs a token, and the service has none yet. Make one with `kiln token create`."


def identify(request: Request, given: Credentials) -> Caller:
    caller: Caller = request.app.state.service.tokens.identify(given.credentials if given else None)
    request.state.tenant = caller.tenant
    return caller


class LocalOnly:
    """Until there is a token, this refuses the two ways in which a stranger reaches a port on loopback.

    One is a web page in the operator's browser. The other is a proxy on this machine, which can pass on anybody's
    request. Most proxies add a header that says so, but nginx adds none unless it is told to, and rewrites `Host`.
    Before version 1.29.7 it stands out by speaking HTTP/1.0. Since then its requests look like a local program's, and
    the only sign left is that a proxy runs as a user of its own.
    """

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens
        self._knows_users = peers.are_known()
        if not (self._knows_users or tokens.are_required()):
            log.warning(
                "This kernel does not say which user is calling. Until there is a token, the service answers every "
                "user of this machine, and any proxy that does not announce itself."
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and (sign := self._sign_of_a_stranger(scope)):
            try:
                if not await run_in_threadpool(self._tokens.are_required):
                    answer = problems.respond(Forbidden(f"{sign}. {_NEEDS_A_TOKEN}"))
            except OUTAGES as error:
                answer = await problems.outage(Request(scope), error)
        await answer(scope, receive, send)

    def _sign_of_a_stranger(self, scope: Scope) -> str | None:
        """Says why the request may not come from a program of the service's own user, or returns None."""
        headers = Headers(scope=scope)
        if added := next(filter(_PROXY_HEADER.fullmatch, headers), None):
            return f"The request has the header {added!r}, so it came through a proxy"
        if scope["http_version"] == "1.0":
            return "The request is in HTTP/1.0, as those that come through a proxy are"
        # uvicorn replaces the client's address only for `X-Forwarded-For`, so from here on it is the socket's own.
        if self._knows_users and peers.user_of(scope["client"], scope["server"]) not in (os.geteuid(), 0):
            return "The request comes from another user than the one who runs the service, such as a proxy's"
        return sign_of_a_web_page(headers)
