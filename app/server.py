"""Runs the API. It gets a thread of its own, which leaves the main thread and its signals to a worker."""

import ipaddress
import logging
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from app.api import create_app
from workers.errors import InvalidSettings
from workers.service import Service

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10


@contextmanager
def serving(service: Service, host: str, port: int) -> Iterator[str]:
    """Answers requests until the end of the block, and gives the URL. Port 0 takes any free one."""
    # Uploads wait in nameless temporary files. The system's folder for those is often small, or held in memory.
    tempfile.tempdir = str(service.settings.data)
    closing = threading.Event()
    config = uvicorn.Config(create_app(service, closing), log_config=None, timeout_graceful_shutdown=_GRACE_SECONDS)
    server = uvicorn.Server(config)
    with _listen(host, port) as listener:
        address, port, *_ = listener.getsockname()
        if not ipaddress.ip_address(address).is_loopback:
            log.warning("The service has no access control: whoever reaches %s can submit and read jobs.", address)
        thread = threading.Thread(target=server.run, args=([listener],), name="api")
        thread.start()
        try:
            yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        finally:
            closing.set()
            server.should_exit = True
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InvalidSettings(f"Cannot listen on {host!r}, port {port}: {error}. Change --host or --port.") from None
    # Connections inherit this. Without it, a body that follows its headers waits 40 ms for their acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
