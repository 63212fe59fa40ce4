"""A seccomp filter that refuses the system calls which Landlock governs only on recent kernels, or not at all."""

import ctypes
import errno
import platform
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from workers.sandbox.syscalls import call

_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06  # These are classic BPF's.
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24  # These are offsets in `struct seccomp_data`.
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_X32 = 1 << 30  # The calls of x86-64's second ABI are numbered from here.


class _Numbers(NamedTuple):
    """The kernel's code for an architecture, and the numbers that it gives to some system calls."""

    architecture: int
    socket: int
    socketpair: int
    connect: int
    truncate: int
    setpgid: int
    setsid: int
    keyctl: int
    io_uring_setup: int = 425


_MACHINES = {
    "x86_64": _Numbers(
        0xC000003E, socket=41, socketpair=53, connect=42, truncate=76, setpgid=109, setsid=112, keyctl=250
    ),
    "aarch64": _Numbers(
        0xC00000B7, socket=198, socketpair=199, connect=203, truncate=45, setpgid=154, setsid=157, keyctl=219
    ),
}


def is_available() -> bool:
    return platform.machine() in _MACHINES and b"\nSeccomp:" in Path("/proc/self/status").read_bytes()


def restrict(*, has_network: bool, may_connect: bool) -> None:
    """Without the network, only Unix sockets can be made, and they can reach another only if `may_connect`."""
    calls = _MACHINES[platform.machine()]
    refused = [
        *(calls.setpgid, calls.setsid),  # The guard measures and ends a compile by its process group.
        calls.truncate,  # Landlock lets a file be truncated by its name before Linux 6.2.
        calls.keyctl,  # The user's keyring may hold credentials.
        calls.io_uring_setup,  # A ring opens sockets without a system call.
    ]
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        _instruction(_IF_EQUAL, calls.architecture, skip_if_true=1),
        _instruction(_RETURN, _FAIL | errno.ENOSYS),
        _instruction(_LOAD, _NUMBER),
        *_fail_if(_IF_AT_LEAST, _X32, errno.ENOSYS),
        *(each for number in refused for each in _fail_if(_IF_EQUAL, number, errno.EPERM)),
    ]
    if not has_network:
        # NVIDIA's driver and Wine need Unix sockets of their own. A filter cannot tell those from a database's.
        on_making = [
            _instruction(_LOAD, _FIRST_ARGUMENT),
            _instruction(_IF_EQUAL, socket.AF_UNIX, skip_if_true=1),
            _instruction(_RETURN, _FAIL | errno.EACCES),
        ]
        if not may_connect:
            program += _fail_if(_IF_EQUAL, calls.connect, errno.ECONNREFUSED)
            # A datagram is sent without connecting. SOCK_RAW has this bit too, and Linux takes it for SOCK_DGRAM.
            on_making += [
                _instruction(_LOAD, _SECOND_ARGUMENT),
                *_fail_if(_IF_ANY_BIT, socket.SOCK_DGRAM, errno.EACCES),
            ]
        program += [
            _instruction(_IF_EQUAL, calls.socketpair, skip_if_true=1),
            _instruction(_IF_EQUAL, calls.socket, skip_if_false=len(on_making)),
            *on_making,
        ]
    program.append(_instruction(_RETURN, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(program))
    call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def _fail_if(test: int, value: int, error: int) -> list[bytes]:
    return [_instruction(test, value, skip_if_false=1), _instruction(_RETURN, _FAIL | error)]


def _instruction(code: int, value: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
