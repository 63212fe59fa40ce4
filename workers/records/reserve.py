"""Disk space that is set aside for SQLite, which must write to its log even to delete a row."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

# SQLite starts its log over at about 4 MiB. The rest is for the transaction that passes that size.
_BYTES = 8 << 20


@dataclass(frozen=True)
class Reserve:
    path: Path | None
    """A file beside the database, which holds the space. A database server needs none."""

    @contextmanager
    def lent(self) -> Iterator[None]:
        """On a full disk, frees the space for the time of the block, and then takes back what is left of it."""
        if self.path is None:
            yield
            return
        with self.path.open("ab") as file:
            if shutil.disk_usage(self.path).free < _BYTES:
                fcntl.flock(file, fcntl.LOCK_EX)  # Another borrower would take the space back too early.
                file.truncate(0)
            try:
                yield
            finally:
                if (held := self.path.stat().st_size) < _BYTES:
                    with suppress(OSError):  # The disk has no room, and the next block will try again.
                        os.posix_fallocate(file.fileno(), 0, min(_BYTES, held + shutil.disk_usage(self.path).free))
