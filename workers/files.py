"""One tenant's files: the store, kept in step with the ledger."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, compress
from pathlib import Path
from typing import IO

from pydantic import ByteSize

from workers.errors import StorageFull, Unavailable
from workers.records import Blob, Ledger, StoredFile
from workers.records.ledger import check_room
from workers.store import Store

_TRANSFERS = 4


@dataclass(frozen=True)
class Files:
    store: Store
    ledger: Ledger
    quota: ByteSize

    def add(self, files: Mapping[Blob, IO[bytes]], *, is_upload: bool) -> None:
        """Stores files for a while, in which a job can name them.

        The quota can refuse an upload, but never a result.
        """
        hold = partial(self.ledger.hold, files, self.quota if is_upload else None)
        try:
            rows = hold()
        except StorageFull:
            self.collect(is_short=True)
            rows = hold()
        if not (absent := set(rows) - set(self._present(rows))):
            return
        with ThreadPoolExecutor(_TRANSFERS) as pool:
            list(pool.map(lambda row: self.store.put(row.key, files[row.blob]), absent))
        if too_late := self.ledger.confirm(absent):
            for key in too_late:  # Their remover may have come and gone already.
                self.store.remove(key)
            raise Unavailable("Storing a file took longer than the service's KILN_KEEP_FILES_SECONDS. Try again.")

    def find(self, digests: Collection[str]) -> dict[str, Blob]:
        """Returns the stored files among `digests`, and keeps them as if they had just been added."""
        return {row.sha256: row.blob for row in self._present(self.ledger.renew(digests))}

    def make_room(self, size: int) -> None:
        """Raises unless `size` more bytes fit the quota, if need be without the files of deleted jobs."""
        if size <= self.quota < self.ledger.stored_bytes() + size:
            self.collect(is_short=True)
        check_room(self.ledger.stored_bytes(), size, self.quota)

    def collect(self, *, is_short: bool = False) -> None:
        """Removes the unused files that are due, and if room `is_short`, those of all deleted jobs."""
        while keys := self.ledger.removals(is_short=is_short):
            gone = []
            try:
                for key in keys:
                    self.store.remove(key)
                    gone.append(key)
            finally:
                self.ledger.forget(gone)

    def stream(self, sha256: str, span: range | None = None) -> Iterator[bytes]:
        return self.store.stream(self.ledger.key_of(sha256), span)

    def stream_joined(self, parts: Sequence[Blob], span: range) -> Iterator[bytes]:
        """The bytes in `span` of the `parts`, laid end to end. If the first that is needed is missing, this raises."""
        starts = accumulate((part.size for part in parts), initial=0)
        own = [range(part.size)[max(span.start - at, 0) : max(span.stop - at, 0)] for part, at in zip(parts, starts)]
        streams = (self.stream(part.sha256, needed) for part, needed in zip(parts, own) if needed)
        return chain(next(streams, ()), chain.from_iterable(streams))

    def read(self, sha256: str) -> bytes:
        return b"".join(self.stream(sha256))

    def copy_to(self, sha256: str, path: Path) -> None:
        """Copies a stored file to `path` and checks it.

        A damaged file is given up, so that a new upload replaces it.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        digest, key = hashlib.sha256(), self.ledger.key_of(sha256)
        with path.open("wb") as file:
            for chunk in self.store.stream(key):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != sha256:
            self.ledger.discard(sha256, key)
            raise OSError(f"The stored file {sha256} does not match its digest")

    def _present(self, rows: Iterable[StoredFile]) -> list[StoredFile]:
        """Returns the rows whose files are in the store, which may have lost a file or been restored without it."""
        written = [row for row in rows if row.is_written]
        with ThreadPoolExecutor(_TRANSFERS) as pool:
            return list(compress(written, pool.map(self.store.has, [row.key for row in written])))
