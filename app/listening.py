"""What `kiln serve` and `kiln host` share: the socket that they listen on, and the guard of a port on loopback."""

import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import Any

from workers.errors import InvalidSettings

Address = tuple[Any, ...]


def resolve(host: str, port: int) -> Address:
    with _explaining_errors(host, port):
        return socket.getaddrinfo(host or None, port, _family(host), socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0][-1]


def listen(address: Address) -> socket.socket:
    host, port, *_ = address
    with _explaining_errors(host, port):
        listener = socket.create_server(address, family=_family(host), backlog=1024)
    # Connections inherit this option. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def sign_of_a_web_page(headers: Mapping[str, str]) -> str | None:
    """Says why a request to a port on loopback may come from another site's page in a browser, or returns None.

    Such a page can post a form here, which shows in `Origin`, or have its own name resolve to this machine, which
    shows in `Host`.
    """
    host = headers.get("host", "").lower()
    if not is_loopback(re.sub(r":[0-9]+$", "", host)):
        return f"The request is for the host {host!r}, which is not a loopback address or `localhost`"
    if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
        return f"The request comes from a page of {headers['origin']!r}"
    return None


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextmanager
def _explaining_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, UnicodeError) as error:
        raise InvalidSettings(f"Cannot listen on {host!r}, port {port}: {error}. Change --host or --port.") from None
