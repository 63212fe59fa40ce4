"""Runs the API. It gets a thread of its own, which leaves the main thread and its signals to a worker."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from app.api import create_app
from app.api.prefix import checked_prefix
from app.listening import is_loopback, listen, resolve, url_of
from workers.errors import InvalidSettings
from workers.service import Service

_GRACE_SECONDS = 10


@contextmanager
def serving(service: Service, host: str, port: int, root_path: str = "") -> Iterator[str]:
    """Answers requests until the end of the block, and gives the URL. Port 0 takes any free one."""
    # Uploads wait in nameless temporary files. The system's folder for those is often small, or held in memory.
    tempfile.tempdir = str(service.settings.data)
    closing = threading.Event()
    app = create_app(service, closing, checked_prefix(root_path, "--root-path"))
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=_GRACE_SECONDS)
    server = uvicorn.Server(config)
    address = resolve(host, port)
    if not (service.tokens.are_required() or is_loopback(address[0])):
        raise InvalidSettings(
            f"Without tokens the service listens only on loopback, which {host!r} is not. Make one first, with "
            "`kiln token create` and the same settings."
        )
    with listen(address) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="api")
        thread.start()
        try:
            yield url_of(listener)
        finally:
            closing.set()
            server.should_exit = True
            thread.join()
