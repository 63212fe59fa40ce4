"""The account of a tenant's stored files, which says where each is and decides when it may be removed.

    hold --> awaited --a job names it--> in use --its last job goes--> spare --due--> removal --> gone
                `------------------------no job comes before it is due-----------------^

A file's key in the store is drawn when its row is made, and is never used again once the row has become a removal. A
file that is uploaded again gets a new row and so a new key. However late a remover acts, it can therefore delete only
bytes that nothing refers to, and any number of removers may work at once.

A row is written before its file and erased after it, so a crash leaves no file that the ledger does not know of. No
transaction waits for the store. When room is short, spare files go before they are due; awaited ones never do.
"""

import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import ByteSize
from sqlalchemy import ColumnElement, delete, exists, func, or_, select, union, update
from sqlalchemy.orm import Session

from workers.errors import StorageFull, Unavailable
from workers.records import retention
from workers.records.database import Database, changed, clock
from workers.records.tables import Blob, Job, JobFile, Removal, StoredFile, Tenant
from workers.records.tokens import DEFAULT_TENANT

_BATCH = 200

_IS_IN_USE = exists().where(
    JobFile.sha256 == StoredFile.sha256, JobFile.job_id == Job.id, Job.tenant == StoredFile.tenant
)
_IS_SPARE = StoredFile.due_at.is_not(None) & ~StoredFile.is_awaited & ~_IS_IN_USE


@dataclass(frozen=True)
class Ledger:
    database: Database
    tenant: str
    keep_seconds: float
    """How long a file stays at least, after it was last uploaded, asked for or let go."""

    def hold(self, blobs: Collection[Blob], quota: ByteSize | None) -> list[StoredFile]:
        """Records files that are about to be written. Files that the tenant has already cost nothing of its quota."""
        with self.database.locking(self.tenant) as (session, tenant):
            known = {row.sha256: row for row in self._rows(session, [blob.sha256 for blob in blobs])}
            new = [
                StoredFile(tenant=self.tenant, key=self._new_key(blob.sha256), is_written=False, **vars(blob))
                for blob in set(blobs)
                if blob.sha256 not in known
            ]
            if new and quota is not None:
                check_room(tenant.stored_bytes, sum(row.size for row in new), quota)
            tenant.stored_bytes += sum(row.size for row in new)
            self._await(session, rows := [*known.values(), *new])
            session.add_all(new)
        return rows

    def confirm(self, written: Collection[StoredFile]) -> set[str]:
        """Marks files as written, so that jobs can name them. Returns the keys that were given up during the write."""
        keys = {row.key for row in written}
        ours = self._has_digest_in([row.sha256 for row in written]) & StoredFile.key.in_(keys)
        with self.database.locking(self.tenant) as (session, _):
            if changed(session, update(StoredFile).where(ours).values(is_written=True)) == len(keys):
                return set()
            return keys - set(session.scalars(select(StoredFile.key).where(ours)))

    def renew(self, digests: Collection[str]) -> list[StoredFile]:
        """Returns the written files among `digests`, and keeps them as if they had just been uploaded."""
        with self.database.locking(self.tenant) as (session, _):
            self._await(session, rows := [row for row in self._rows(session, digests) if row.is_written])
        return rows

    def key_of(self, sha256: str) -> str:
        with self.database.transaction() as session:
            if (key := session.scalar(select(StoredFile.key).where(self._has_digest_in([sha256])))) is None:
                raise FileNotFoundError(f"The tenant {self.tenant!r} has no file {sha256}")
        return key

    def discard(self, sha256: str, key: str) -> None:
        """Gives up a damaged copy. Jobs that name the file can have it again once it is uploaded again."""
        with self.database.locking(self.tenant) as (session, tenant):
            if row := session.scalar(select(StoredFile).where(self._has_digest_in([sha256]), StoredFile.key == key)):
                session.add(Removal(key=key, tenant=self.tenant, size=row.size))
                tenant.stored_bytes += row.size
                row.key, row.is_written = self._new_key(sha256), False

    def stored_bytes(self) -> int:
        with self.database.transaction() as session:
            return session.scalar(select(Tenant.stored_bytes).where(Tenant.name == self.tenant)) or 0

    def name_in_job(self, session: Session, blobs: Iterable[Blob]) -> None:
        """Marks files as in use. Call this in the transaction that gives the files to a job."""
        digests = {blob.sha256 for blob in blobs}
        named = update(StoredFile).where(self._has_digest_in(digests), StoredFile.is_written)
        if changed(session, named.values(is_awaited=False)) < len(digests):
            raise Unavailable("A file was removed before its job could take it up. Try again.")

    def let_go(self, session: Session, jobs: Collection[str]) -> None:
        """Sets the time at which the jobs' files are due for removal.

        Call this in the transaction that deletes the jobs.
        """
        theirs = StoredFile.sha256.in_(select(JobFile.sha256).where(JobFile.job_id.in_(jobs)))
        due_at = self._due_at(session)
        is_due_sooner = or_(StoredFile.due_at.is_(None), StoredFile.due_at < due_at)
        files = update(StoredFile).where(StoredFile.tenant == self.tenant, theirs, is_due_sooner)
        changed(session, files.values(due_at=due_at))

    def removals(self, *, is_short: bool) -> Sequence[str]:
        """Gives up some unused files that are due, or spare if room `is_short`. Returns some keys to remove."""
        with self.database.reserve.lent(), self.database.locking(self.tenant) as (session, _):
            now, own = clock(session), StoredFile.tenant == self.tenant
            needed = update(StoredFile).where(own, StoredFile.due_at < now, _IS_IN_USE)
            changed(session, needed.values(due_at=None, is_awaited=False))
            for row in session.scalars(select(StoredFile).where(own, _is_unwanted(now, is_short)).limit(_BATCH)).all():
                session.add(Removal(key=row.key, tenant=self.tenant, size=row.size))
                session.delete(row)
            # In a random order, a key that the store refuses to remove cannot hold up the others for good.
            keys = select(Removal.key).where(Removal.tenant == self.tenant).order_by(func.random())
            return session.scalars(keys.limit(_BATCH)).all()

    def forget(self, keys: Collection[str]) -> None:
        """Erases removals whose keys are gone from the store. Until then, their bytes count against the quota."""
        with self.database.reserve.lent(), self.database.locking(self.tenant) as (session, tenant):
            tenant.stored_bytes -= sum(session.scalars(select(Removal.size).where(Removal.key.in_(keys))))
            changed(session, delete(Removal).where(Removal.key.in_(keys)))

    def _await(self, session: Session, rows: Iterable[StoredFile]) -> None:
        """Keeps the files for at least `keep_seconds` more, in which a job can name them."""
        due_at = self._due_at(session)
        for row in rows:
            row.is_awaited, row.due_at = True, max(due_at, row.due_at or due_at)

    def _due_at(self, session: Session) -> datetime:
        now = clock(session)
        return now + timedelta(seconds=retention.longest(session, retention.FILES, self.keep_seconds, now))

    def _new_key(self, sha256: str) -> str:
        """Each tenant has files of its own, so that not even the time of a write tells it what another has stored."""
        folder = "" if self.tenant == DEFAULT_TENANT else f"tenants/{self.tenant}/"
        return f"{folder}sha256/{sha256[:2]}/{sha256}.{secrets.token_hex(8)}"

    def _rows(self, session: Session, digests: Collection[str]) -> Sequence[StoredFile]:
        return session.scalars(select(StoredFile).where(self._has_digest_in(digests))).all()

    def _has_digest_in(self, digests: Collection[str]) -> ColumnElement[bool]:
        return (StoredFile.tenant == self.tenant) & StoredFile.sha256.in_(digests)


def check_room(stored: int, more: int, quota: ByteSize) -> None:
    if stored + more > quota:
        have, want, most = (ByteSize(size).human_readable() for size in (stored, more, quota))
        raise StorageFull(
            f"Your jobs and uploads take {have}{f', this needs {want} more' if more else ''}, and the service's "
            f"KILN_MAX_STORED_BYTES allows {most}. Delete jobs that you no longer need.",
            stored_bytes=stored,
            max_stored_bytes=int(quota),
        )


def tenants_with_unwanted_files(database: Database, *, is_short: bool) -> Sequence[str]:
    with database.transaction() as session:
        unwanted = select(StoredFile.tenant).where(_is_unwanted(clock(session), is_short))
        return session.scalars(union(unwanted, select(Removal.tenant))).all()


def _is_unwanted(now: datetime, is_short: bool) -> ColumnElement[bool]:
    is_due = StoredFile.due_at < now
    return is_due | _IS_SPARE if is_short else is_due
