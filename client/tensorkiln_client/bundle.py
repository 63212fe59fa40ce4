"""Unpacks a bundle, and checks its files against its manifest."""

import hashlib
import os
import re
import shutil
import sys
import tarfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pydantic import BaseModel, ValidationError

from tensorkiln_client.errors import ClientError

StrPath = str | os.PathLike[str]

# Windows takes such a name for a device, for a hidden stream of another file, or for another name, or else refuses it.
_NOT_A_FILE_ON_WINDOWS = re.compile(r'(?i)(^|/)(aux|con|nul|prn|com\d|lpt\d) *([./]|$)|[. ](/|$)|[<>:"\\|?*]')


class _File(BaseModel):
    size: int
    sha256: str


class _Manifest(BaseModel):
    files: dict[str, _File]


def check_bundle(folder: StrPath) -> list[str]:
    """Gives the files that the manifest lists, or raises `damaged_bundle` with every one that differs from it."""
    manifest = Path(folder, "manifest.json")
    try:
        files = _Manifest.model_validate_json(manifest.read_bytes()).files
    except OSError as error:
        raise ClientError.of("damaged_bundle", f"{str(manifest)!r} cannot be read: {error.strerror}.") from None
    except ValidationError:
        files = {}
    if not files:
        raise ClientError.of("damaged_bundle", f"{str(manifest)!r} is damaged: it does not list the bundle's files.")
    if faults := {name: fault for name, file in files.items() if (fault := _fault(Path(folder), name, file))}:
        lines = [f"{name!r} {fault}." for name, fault in faults.items()]
        raise ClientError.of("damaged_bundle", "\n".join(lines), files=list(faults))
    return list(files)


def _fault(folder: Path, name: str, file: _File) -> str | None:
    """Says how the file `name` differs from its entry in the manifest, or returns None."""
    if not _is_below(name):
        return "is not a path inside the bundle"
    try:
        if (size := (folder / name).stat().st_size) != file.size:
            return f"has {size} bytes; the manifest says {file.size}"
        return None if digest_of(folder / name) == file.sha256 else "does not match its SHA-256 in the manifest"
    except OSError as error:
        return f"cannot be read: {error.strerror}"


def digest_of(path: StrPath) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def staging_in(parent: Path) -> Iterator[Path]:
    """Yields a new folder, in which files are made before they are renamed into place.

    On Windows, a file from a `TemporaryDirectory` would keep that folder's rights, and no other user could read it.
    """
    (folder := parent / f".kiln-{uuid.uuid4().hex[:12]}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def unpack(archive: IO[bytes], folder: Path) -> None:
    """Extracts the archive into `folder`. Anything but a plain file below the root is refused."""
    with tarfile.open(fileobj=archive, mode="r:") as tar:
        for member in tar:
            source = tar.extractfile(member) if member.isreg() and _is_below(member.name) else None
            if source is None:
                raise tarfile.ExtractError(f"{member.name!r} is not a plain file inside the bundle")
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o777 if member.mode & 0o100 else 0o666)
            with path.open("wb") as file:
                shutil.copyfileobj(source, file)


def _is_below(name: str) -> bool:
    if sys.platform == "win32" and _NOT_A_FILE_ON_WINDOWS.search(name):
        return False
    path = Path(name)
    return name.isprintable() and bool(path.parts) and not path.anchor and ".." not in path.parts
