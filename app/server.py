"""Runs the API. It gets a thread of its own, which leaves the main thread and its signals to a worker."""

import ipaddress
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from app.api import create_app
from app.api.prefix import checked_prefix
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
    with _listen(host, port, loopback_only=not service.tokens.are_required()) as listener:
        address, port, *_ = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],), name="api")
        thread.start()
        try:
            yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        finally:
            closing.set()
            server.should_exit = True
            thread.join()


def _listen(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        *_, address = socket.getaddrinfo(host or None, port, family, socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise InvalidSettings(
                f"Without tokens the service listens only on loopback, which {host!r} is not. Make one first, with "
                "`kiln token create` and the same settings."
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, TypeError, UnicodeError) as error:
        raise InvalidSettings(f"Cannot listen on {host!r}, port {port}: {error}. Change --host or --port.") from None
    # Connections inherit this option. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
