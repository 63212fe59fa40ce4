"""Gives up the capabilities with which a process of root could get around its confinement."""

import struct
from pathlib import Path

from workers.sandbox.syscalls import call

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1  # Root keeps this one, since the software may be installed in another user's folder.


def drop() -> None:
    """Drops this process's capabilities, and keeps the programs that it starts from gaining any."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    kept = _CAP_DAC_OVERRIDE & _permitted()
    effective, permitted, inheritable = kept, kept, 0
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("3I12x", effective, permitted, inheritable))


def _permitted() -> int:
    with Path("/proc/self/status").open("rb") as status:
        return next(int(line.split()[1], 16) for line in status if line.startswith(b"CapPrm:"))
