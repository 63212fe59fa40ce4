"""Holds requests until their jobs end. Any process may end a job, so the rows are polled: all of them in one query."""

import asyncio
import threading
from contextlib import suppress

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from workers.records import OUTAGES, Database
from workers.records.jobs import unended

_POLL_SECONDS = 0.05


class Waiting:
    def __init__(self, database: Database, closing: threading.Event) -> None:
        self._database = database
        self._closing = closing
        self._jobs: dict[asyncio.Future[None], str] = {}
        self._poller: asyncio.Task[None] | None = None

    async def until_ended(self, id: str, seconds: float, request: Request) -> None:
        """Waits until the job ends, `seconds` have passed, the client hangs up or the server stops."""
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        hung_up = asyncio.create_task(_disconnection(request))
        self._jobs[ended] = id
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        try:
            await asyncio.wait([ended, hung_up], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._jobs[ended]
            hung_up.cancel()

    async def _poll(self) -> None:
        while self._jobs:
            await asyncio.sleep(_POLL_SECONDS)
            asked = dict(self._jobs)
            with suppress(*OUTAGES):  # Jobs survive an outage of the database, so their clients go on waiting.
                is_open = not self._closing.is_set()
                pending = await run_in_threadpool(unended, self._database, set(asked.values())) if is_open else set()
                for ended, id in asked.items():
                    if id not in pending and not ended.done():
                        ended.set_result(None)


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
