"""Replaces some files of a folder with others, wholly or not at all, and leaves the rest of the folder alone.

The old files are moved aside into a journal, and are deleted only once all the new ones are in place. Undoing that
takes nothing but renames, so it works on a full disk. If the process is killed, the next one undoes it.

Files are replaced, never rewritten, so a process that has the old library and weights mapped goes on running.
Windows does not allow that, so there the replacement is refused.
"""

import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

from workers.archive import MANIFEST
from workers.workspace import stays_inside

JOURNAL = ".kiln-replacing"

# The journal holds the old files in a folder, and a list of the names that had no file. While the list is there, the
# replacement has not taken effect.
_OLD, _ADDED = f"{JOURNAL}/old", f"{JOURNAL}/added.json"

_DAY_SECONDS = 24 * 60 * 60
_IS_WINDOWS = sys.platform == "win32"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for any other process that is replacing files in the folder, and undoes what a killed one left."""
    with ExitStack() as lock:
        try:
            import fcntl
        except ImportError:
            # Windows cannot lock a folder. All of a user's folders share one lock there, and SQLite takes it.
            import sqlite3

            database = sqlite3.connect(Path(gettempdir(), "tensorkiln.lock"), timeout=_DAY_SECONDS)
            lock.enter_context(closing(database)).execute("BEGIN EXCLUSIVE")
        else:
            lock.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _undo(folder)
        yield


def replace_files(folder: Path, old: Collection[str], source: Path, new: Collection[str]) -> None:
    """Takes the `old` files out of the `locked` folder, and moves the `new` ones in from `source`."""
    present = [name for name in old if _is_file(folder / name)]
    if _IS_WINDOWS:
        _require_unused(folder / name for name in present)
    try:
        (folder / _OLD).mkdir(parents=True)
        (added := folder / JOURNAL / "added.part").write_text(json.dumps([name for name in new if name not in present]))
        for path in (added, *(source / name for name in new)):
            with path.open("r+b" if _IS_WINDOWS else "rb") as file:  # Windows flushes only what is open for writing.
                os.fsync(file.fileno())  # Some file systems tell only now that they are full.
        added.replace(folder / _ADDED)
        # The manifest vouches for the other files, so it leaves first and arrives last.
        _move(reversed(_manifest_last(present)), folder, folder / _OLD)
        _move(_manifest_last(new), source, folder)
        (folder / _ADDED).unlink()
    finally:
        _undo(folder)
    _remove_empty_folders(folder, old)


def _require_unused(paths: Iterable[Path]) -> None:
    """Windows lets a loaded library be moved into the journal, but then does not let it be deleted."""
    for path in paths:
        try:
            path.open("r+b").close()
        except PermissionError:
            raise PermissionError(f"{path.name!r} is read-only, or a running program has it loaded") from None


def _undo(folder: Path) -> None:
    """Rolls back an unfinished replacement, if there is one, and removes the journal."""
    if (folder / _ADDED).exists():
        added = list(filter(stays_inside, json.loads((folder / _ADDED).read_bytes())))
        if (folder / _OLD / MANIFEST).exists():
            added.append(MANIFEST)
        for name in reversed(_manifest_last(added)):
            if _is_file(folder / name):
                (folder / name).unlink()
        old = (path.relative_to(folder / _OLD).as_posix() for path in (folder / _OLD).rglob("*") if _is_file(path))
        _move(_manifest_last(old), folder / _OLD, folder)
        (folder / _ADDED).unlink()
        _remove_empty_folders(folder, added)
    if (folder / JOURNAL).exists():
        shutil.rmtree(folder / JOURNAL)


def _is_file(path: Path) -> bool:
    """A link counts as a file, even if it leads nowhere."""
    return path.is_symlink() or path.is_file()


def _manifest_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == MANIFEST, name))


def _move(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(destination / name)


def _remove_empty_folders(folder: Path, names: Iterable[str]) -> None:
    for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()
