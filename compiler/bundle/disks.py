"""Recognises a full disk. Python, the C compiler and the devices' drivers each report one in their own way."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from compiler.errors import NO_ROOM, BackendFailed, CompilerBug, DiskFull, KilnError

# These are the C library's messages for a full disk, and zig's.
_WORDS = (*map(os.strerror, NO_ROOM), "NoSpaceLeft", "DiskQuota")
_LEAST_FREE_BYTES = 1 << 20


def is_full(folder: Path) -> bool:
    total, _, free = _usage(folder)
    return total > 0 and free < _LEAST_FREE_BYTES  # Some file systems give 0 for both.


@contextmanager
def reporting_a_full_disk(folders: Mapping[str, Path]) -> Iterator[None]:
    """Raises `DiskFull` in place of a failure that a full disk has caused. `folders` maps a role to a folder in use.

    A program that runs out of room may crash or blame something else. So a failure that has no better explanation
    counts too, if one of the folders is full."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, KilnError) and not isinstance(error, BackendFailed | CompilerBug)
        if is_explained or not (_mentions_no_room(error) or any(map(is_full, folders.values()))):
            raise
        places = [f"{role}, {str(path)!r}, has {_usage(path)[2] / 1e6:,.1f} MB free." for role, path in folders.items()]
        head = "The compile ran out of disk space or quota. Make room in the folder that lacks it, or choose another."
        raise DiskFull("\n".join([head, *places])) from error


def _mentions_no_room(error: BaseException | None) -> bool:
    return error is not None and (any(words in str(error) for words in _WORDS) or _mentions_no_room(error.__context__))


def _usage(folder: Path) -> tuple[int, int, int]:
    """Returns the disk's total, used and free bytes. A missing folder is on the disk of its nearest existing parent."""
    folder = folder.absolute()
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if os.path.isdir(each)))  # noqa: PTH112
