"""Uploads and artifacts: immutable files in a folder or an object store. The ledger has their keys."""

import errno
import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import IO

from obstore.exceptions import BaseError, GenericError, PermissionDeniedError
from obstore.store import LocalStore, ObjectStore, S3Store, from_url

from workers.records import Blob

CHUNK = 1 << 20

# S3 takes an upload in at most this many parts, of which all but the last have at least this size.
_MOST_PARTS = 10_000
_LEAST_PART_BYTES = 5 << 20

# obstore repeats a failed request for this long. It counts from the request's start, however long a download is.
_RETRY_TIME = timedelta(seconds=10)
# A download is given up when this many requests in a row bring nothing.
_FRUITLESS_REQUESTS = 3

# A disk counts as nearly full when it has less free than both this size and this share of its own.
_AMPLE_BYTES = 1 << 30
_AMPLE_SHARE = 0.1

_PROBE = "ready"

FAULTS = (OSError, BaseError)

# The C library, obstore, the C compiler and the databases tell a full disk from other faults only in their messages.
_NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "NoSpaceLeft", "disk is full")


def is_out_of_space(fault: Exception | str) -> bool:
    return any(words in str(fault) for words in _NO_SPACE)


def measure(file: IO[bytes]) -> Blob:
    """Reads the whole file, and returns its digest and size."""
    file.seek(0)
    digest = hashlib.sha256()
    while chunk := file.read(CHUNK):
        digest.update(chunk)
    return Blob(digest.hexdigest(), file.tell())


class Store:
    def __init__(self, url: str) -> None:
        self._objects = _open(url)
        self._folder: Path | None = self._objects.prefix if isinstance(self._objects, LocalStore) else None

    def put(self, key: str, file: IO[bytes]) -> None:
        """Stores the whole of a seekable file. The write is atomic."""
        part_bytes = max(_LEAST_PART_BYTES, math.ceil(file.seek(0, os.SEEK_END) / _MOST_PARTS))
        file.seek(0)
        self._objects.put(key, file, chunk_size=part_bytes, max_concurrency=2)
        # obstore does not flush a local file, and a row must not outlast its file when the power fails.
        for path in (self._folder / key, (self._folder / key).parent) if self._folder else ():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def has(self, key: str) -> bool:
        with suppress(FileNotFoundError), self._reading(key):
            self._objects.head(key)
            return True
        return False

    def stream(self, key: str, span: range | None = None) -> Iterator[bytes]:
        """The file, or the bytes in `span`. A missing file raises here, before the first chunk is asked for."""
        return self._resuming(key, *self._get(key, span))

    def remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._objects.delete(key)
        if self._folder:
            for unfinished in self._folder.glob(f"{key}#*"):  # A killed writer leaves these.
                unfinished.unlink(missing_ok=True)

    def abort_uploads(self, before: datetime) -> list[str]:
        """Removes the parts of the uploads that began `before` that time and never ended, and returns their keys."""
        if not isinstance(self._objects, S3Store):
            return []  # A folder's unfinished files go with their key.
        from workers.multipart import abort_uploads  # botocore is slow to import, and only S3 needs it.

        return list(abort_uploads(self._objects, before))

    def check(self) -> None:
        """Raises unless the store can be written and read."""
        self._objects.put(_PROBE, b"ready")
        self._objects.head(_PROBE)

    def is_nearly_full(self, after_bytes: int) -> bool:
        """Whether a folder's disk would be nearly full with that many bytes more. An object store does not tell."""
        if self._folder is None:
            return False
        total, _, free = shutil.disk_usage(self._folder)
        return free - after_bytes < min(_AMPLE_BYTES, _AMPLE_SHARE * total)

    def _get(self, key: str, span: range | None) -> tuple[Iterator[bytes], range]:
        with self._reading(key):
            found = self._objects.get(key, options={"range": (span.start, span.stop)} if span else None)
        span = range(*found.range)
        return map(bytes, found.stream(CHUNK)), span

    def _resuming(self, key: str, chunks: Iterator[bytes], rest: range) -> Iterator[bytes]:
        """Yields the `chunks`. When the connection breaks, it asks the store for the `rest` of the bytes."""
        fruitless = 0
        while rest:
            try:
                chunk = next(chunks)
            except (GenericError, StopIteration) as error:
                if (fruitless := fruitless + 1) == _FRUITLESS_REQUESTS:
                    raise OSError(f"The download of {key} breaks off at byte {rest.start}: {error}") from error
                chunks, _ = self._get(key, rest)
            else:
                yield chunk
                rest, fruitless = rest[len(chunk) :], 0

    @contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        """Turns a 403 into `FileNotFoundError` if the credentials are otherwise good.

        S3 answers a missing key with 403 when the credentials may not list the bucket.
        """
        try:
            yield
        except PermissionDeniedError as error:
            self.check()
            raise FileNotFoundError(f"The store has no {key}, or does not let it be read") from error


def _open(url: str) -> ObjectStore:
    if url.startswith("file:"):
        return from_url(url, mkdir=True)
    # By default any transfer is cut off after 30 seconds, and an outage is retried for minutes. As `client_options`,
    # these two would displace the operator's own, such as AWS_ALLOW_HTTP.
    os.environ.setdefault("AWS_TIMEOUT", "1d")
    os.environ.setdefault("AWS_READ_TIMEOUT", "60s")
    return from_url(url, retry_config={"max_retries": 5, "retry_timeout": _RETRY_TIME})
