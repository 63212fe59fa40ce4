"""The path under which a proxy publishes the service, such as `/kiln`. ASGI calls it the root path."""

import re
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import URL, Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api import problems
from workers.errors import InvalidRequest

_HEADER = "X-Forwarded-Prefix"


async def _prefix(request: Request) -> str:
    return str(request.scope["root_path"])


Prefix = Annotated[str, Depends(_prefix)]


def checked_prefix(given: str, source: str) -> str:
    """Returns the prefix without a last slash.

    A prefix is written into headers and pages as it is, so one that would need escaping there is refused. `source`
    names it in the error.
    """
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*/?", given, re.ASCII):
        raise InvalidRequest(f"{source} is {given!r}; it must be a path such as /kiln, of letters, digits and `_.~-`.")
    return given.removesuffix("/")


class UnderPrefix:
    """Gives each request the prefix that its proxy states, or else the `default`."""

    def __init__(self, app: ASGIApp, default: str) -> None:
        self._app = app
        self._default = default

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            prefix = checked_prefix(Headers(scope=scope).get(_HEADER, self._default), _HEADER)
        except InvalidRequest as error:
            await problems.respond(error)(scope, receive, send)
            return

        # Starlette expects the path to begin with the prefix. Some proxies strip it, and others leave it on.
        scope["root_path"] = prefix
        if not f"{scope['path']}/".startswith(f"{prefix}/"):
            scope["path"] = prefix + scope["path"]

        async def without_origin(message: Message) -> None:
            """Makes a redirect relative. Starlette names the `Host`, which a proxy may have rewritten."""
            if message["type"] == "http.response.start" and "location" in (headers := MutableHeaders(scope=message)):
                headers["location"] = str(URL(headers["location"]).replace(scheme="", netloc=""))
            await send(message)

        await self._app(scope, receive, without_origin)
