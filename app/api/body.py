"""A request's body, within a limit. Starlette's own limit would answer in plain text."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Self

from fastapi import Request

from compiler.errors import LimitExceeded
from workers.settings import Settings


@dataclass(frozen=True)
class Body:
    request: Request
    limit: int
    refusal: LimitExceeded

    def __post_init__(self) -> None:
        self._check(self.announced_bytes)

    @classmethod
    def of_upload(cls, request: Request, settings: Settings) -> Self:
        """Limits an upload. One without a Content-Length is cut off where it could not fit even an unused quota."""
        name = min("max_upload_bytes", "max_stored_bytes", key=lambda name: getattr(settings, name))
        limit = getattr(settings, name)
        detail = f"The upload is over {limit.human_readable()}, which is the service's KILN_{name.upper()}."
        return cls(request, limit, LimitExceeded(detail, **{name: int(limit)}))

    @property
    def announced_bytes(self) -> int:
        return int(self.request.headers.get("content-length", 0))

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        received = 0
        async for chunk in self.request.stream():
            self._check(received := received + len(chunk))
            yield chunk

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise self.refusal
