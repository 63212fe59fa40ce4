"""Linux's Landlock, by which a process limits the files that it can reach. The numbers are from linux/landlock.h."""

import os
import stat
import struct
from collections.abc import Iterable
from enum import IntFlag
from pathlib import Path

from workers.sandbox.syscalls import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1

_OLDEST_VERSION = 2  # Version 1 refuses every rename between folders, which the C compiler's cache needs.
_TRUNCATE_VERSION, _SCOPE_VERSION, _SOCKET_VERSION = 3, 6, 9
_SCOPES = 0b11  # Abstract sockets and signals reach only the processes that are confined together.


class Access(IntFlag):
    EXECUTE = 1 << 0
    WRITE_BYTES = 1 << 1
    READ_BYTES = 1 << 2
    LIST = 1 << 3
    REMOVE_FOLDER = 1 << 4
    REMOVE_FILE = 1 << 5
    MAKE_FOLDER = 1 << 7
    MAKE_FILE = 1 << 8
    MAKE_SOCKET = 1 << 9
    MAKE_SYMBOLIC_LINK = 1 << 12
    MOVE_BETWEEN_FOLDERS = 1 << 13
    TRUNCATE = 1 << 14
    CONNECT_TO_OTHERS = 1 << 16
    """To reach a Unix socket that was made by a process outside. Those made inside can always be reached."""

    READ = EXECUTE | READ_BYTES | LIST
    WRITE_FILE = WRITE_BYTES | TRUNCATE
    WRITE = WRITE_FILE | REMOVE_FOLDER | REMOVE_FILE | MAKE_FOLDER | MAKE_FILE
    LINK = MAKE_SYMBOLIC_LINK | MOVE_BETWEEN_FOLDERS


_FILE_RIGHTS = Access.EXECUTE | Access.READ_BYTES | Access.WRITE_FILE


def is_available() -> bool:
    return _version() >= _OLDEST_VERSION


def governs_sockets() -> bool:
    """Whether `restrict` can keep the caller from all the Unix sockets of other processes, as from Linux 7.1 on."""
    return _version() >= _SOCKET_VERSION


def restrict(rules: Iterable[tuple[Path, Access]], *, has_network: bool) -> None:
    """From now on the caller has only these rights, each at and below its path. A path that is absent is skipped."""
    version = _version()
    # The rights that `Access` leaves out, as to make a pipe or a device, are governed too and never granted.
    governed = (1 << (15 if version >= _TRUNCATE_VERSION else 14)) - 1
    governed |= Access.CONNECT_TO_OTHERS if governs_sockets() and not has_network else 0
    attributes = struct.pack("QQQ", governed, 0, _SCOPES if version >= _SCOPE_VERSION else 0)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for path, access in rules:
        if os.access(path, os.F_OK):
            place = os.open(path, os.O_PATH)
            rights = access if stat.S_ISDIR(os.fstat(place).st_mode) else access & _FILE_RIGHTS
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights & governed, place), 0)
            os.close(place)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _version() -> int:
    """Returns Landlock's ABI version, or 0 if the kernel has no Landlock or a container hides it."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0
