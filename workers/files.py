"""Uploads and artifacts: immutable files named by their SHA-256, in a folder or an object store."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from obstore.store import from_url

CHUNK = 1 << 20


@dataclass(frozen=True)
class Blob:
    sha256: str
    size: int


class Files:
    def __init__(self, url: str) -> None:
        self._store = from_url(url, mkdir=True) if url.startswith("file:") else from_url(url)

    def add(self, file: IO[bytes]) -> Blob:
        """Stores the whole of a seekable file, unless its content is there already. The write is atomic."""
        file.seek(0)
        digest = hashlib.sha256()
        while chunk := file.read(CHUNK):
            digest.update(chunk)
        blob = Blob(digest.hexdigest(), file.tell())
        if not self.has(blob.sha256):
            file.seek(0)
            self._store.put(_key(blob.sha256), file, max_concurrency=4)
        return blob

    def has(self, sha256: str) -> bool:
        with suppress(FileNotFoundError):
            self._store.head(_key(sha256))
            return True
        return False

    def stream(self, sha256: str, span: range | None = None) -> Iterator[bytes]:
        """The file, or the bytes in `span`. A missing file raises here, before the first chunk is asked for."""
        found = self._store.get(_key(sha256), options={"range": (span.start, span.stop)} if span else None)
        return map(bytes, found.stream(CHUNK))

    def read(self, sha256: str) -> bytes:
        return b"".join(self.stream(sha256))

    def copy_to(self, sha256: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(self.stream(sha256))

    def check(self) -> None:
        """Raises unless the store can be written."""
        self._store.put("ready", b"")


def _key(sha256: str) -> str:
    return f"sha256/{sha256[:2]}/{sha256}"
