"""Replaces some files of a folder with others, wholly or not at all, and leaves the rest of the folder alone.

The old files are moved aside into a journal, and are deleted only once all the new ones are in place. Undoing that
takes nothing but renames, so it works on a full disk. If the process is killed, the next one undoes it.

Files are replaced, never rewritten, so a process that has the old library and weights mapped goes on running.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workers.archive import MANIFEST
from workers.workspace import stays_inside

JOURNAL = ".kiln-replacing"

# The journal holds the old files in a folder, and a list of the names that had no file. While the list is there, the
# replacement has not taken effect.
_OLD, _ADDED = f"{JOURNAL}/old", f"{JOURNAL}/added.json"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for any other process that is replacing files in the folder, and undoes what a killed one left."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        _undo(folder)
        yield
    finally:
        os.close(descriptor)


def replace_files(folder: Path, old: Collection[str], source: Path, new: Collection[str]) -> None:
    """Takes the `old` files out of the `locked` folder, and moves the `new` ones in from `source`."""
    present = [name for name in old if _is_file(folder / name)]
    try:
        (folder / _OLD).mkdir(parents=True)
        (added := folder / JOURNAL / "added.part").write_text(json.dumps([name for name in new if name not in present]))
        for path in (added, *(source / name for name in new)):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Some file systems tell only now that they are full.
        added.rename(folder / _ADDED)
        # The manifest vouches for the other files, so it leaves first and arrives last.
        _move(reversed(_manifest_last(present)), folder, folder / _OLD)
        _move(_manifest_last(new), source, folder)
        (folder / _ADDED).unlink()
    finally:
        _undo(folder)
    _remove_empty_folders(folder, old)


def _undo(folder: Path) -> None:
    """Rolls back an unfinished replacement, if there is one, and removes the journal."""
    if (folder / _ADDED).exists():
        added = list(filter(stays_inside, json.loads((folder / _ADDED).read_bytes())))
        if (folder / _OLD / MANIFEST).exists():
            added.append(MANIFEST)
        for name in reversed(_manifest_last(added)):
            if _is_file(folder / name):
                (folder / name).unlink()
        old = (str(path.relative_to(folder / _OLD)) for path in (folder / _OLD).rglob("*") if _is_file(path))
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
        (source / name).rename(destination / name)


def _remove_empty_folders(folder: Path, names: Iterable[str]) -> None:
    for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()
