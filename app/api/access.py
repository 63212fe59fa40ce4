"""Who is calling. With tokens, the token says; without, only programs on this machine may call at all."""

import re
from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api import problems
from workers.errors import Forbidden
from workers.records import OUTAGES, Caller, Tokens

_BEARER = HTTPBearer(auto_error=False, scheme_name="token", description="From `kiln token create`, once any exists.")
Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]


def identify(request: Request, given: Credentials) -> Caller:
    caller: Caller = request.app.state.service.tokens.identify(given.credentials if given else None)
    request.state.tenant = caller.tenant
    return caller


class LocalOnly:
    """Loopback alone does not keep out a web page in the operator's browser. Such a page can post a form here, which
    shows in `Origin`, or have its own name resolve to this machine, which shows in `Host`."""

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and (foreign := _foreign(Headers(scope=scope))):
            try:
                if not await run_in_threadpool(self._tokens.are_required):
                    detail = f"{foreign}. Without tokens, the service answers only itself; see `kiln token create`."
                    answer = problems.respond(Forbidden(detail))
            except OUTAGES as error:
                answer = await problems.outage(Request(scope), error)
        await answer(scope, receive, send)


def _foreign(headers: Headers) -> str | None:
    host = headers.get("host", "").lower()
    if not _is_loopback(re.sub(r":[0-9]+$", "", host)):
        return f"The request is for the host {host!r}, which is not a loopback address or `localhost`"
    if (origin := headers.get("origin")) is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        return f"The request comes from a page of {origin!r}"
    return None


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ip_address(name.strip("[]")).is_loopback
    return name == "localhost"
