"""Which user of this machine is at the other end of a loopback connection. Linux answers this; see sock_diag(7)."""

import os
import socket
import struct
from typing import Any

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_ANY = 0xFFFFFFFF

# A request is an `nlmsghdr` and an `inet_diag_req_v2`. Only the ports and addresses are in network byte order, so they
# are packed as bytes.
_REQUEST = struct.Struct("=IHH8x BB2xI 2s2s16s16s4xII")
# This reads the message's type from an `nlmsghdr`, and the socket's state and user from an `inet_diag_msg`.
_ANSWER = struct.Struct("=4xH10x xB62xI")


def user_of(client: tuple[Any, ...] | None, server: tuple[Any, ...]) -> int | None:
    """The id of the user whose open socket connects `client` to `server`, or None if the kernel shows none."""
    if client is None:  # The caller hung up before its address was read.
        return None
    family = socket.AF_INET6 if ":" in server[0] else socket.AF_INET
    try:
        request = _REQUEST.pack(
            *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
            *(family, socket.IPPROTO_TCP, _ANY),
            *(end[1].to_bytes(2) for end in (client, server)),
            *(socket.inet_pton(family, end[0]) for end in (client, server)),
            *(_ANY, _ANY),
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(request)
            kind, state, user = _ANSWER.unpack_from(kernel.recv(4096))
    except (OSError, struct.error):
        return None
    # A socket that its program has closed lingers for a while, and is then reported as root's.
    return user if (kind, state) == (_SOCK_DIAG_BY_FAMILY, _TCP_ESTABLISHED) else None


def are_known() -> bool:
    """Whether this kernel answers at all. Some sandboxes do not."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as caller:
        return user_of(caller.getsockname(), caller.getpeername()) == os.geteuid()
