"""One log record for each request, with the tenant and the job that it was about."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, state = time.monotonic(), 500, scope.setdefault("state", {})

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_noting_status)
        finally:
            about = {
                "status": status,
                "seconds": round(time.monotonic() - began, 3),
                "client": (scope.get("client") or [None])[0],
                "tenant": state.get("tenant"),
                "job": state.get("job") or scope.get("path_params", {}).get("id"),
            }
            path = scope["raw_path"].decode("ascii", "backslashreplace")
            log.info("%s %s", scope["method"], path, extra={key: it for key, it in about.items() if it is not None})
