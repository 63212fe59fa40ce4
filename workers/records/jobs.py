"""What a tenant can do with its jobs. No query here sees another tenant's."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, delete, select, tuple_, update

from workers.errors import InvalidRequest, JobEnded, NotFound
from workers.records.database import Database
from workers.records.tables import Job, JobFile, Label, LogLine, now
from workers.status import Status

T = TypeVar("T")

_CURSOR_TIME = "%Y%m%dT%H%M%S%f"


@dataclass(frozen=True)
class Jobs:
    database: Database
    tenant: str

    def create(self, spec: dict[str, Any], inputs: Iterable[JobFile], labels: Mapping[str, str]) -> Job:
        job = Job(id=secrets.token_hex(8), tenant=self.tenant, status=Status.QUEUED, spec=spec, files=list(inputs))
        job.labels = [Label(key=key, value=value) for key, value in sorted(labels.items())]
        with self.database.transaction() as session:
            session.add(job)
        return job

    def get(self, id: str) -> Job:
        with self.database.transaction() as session:
            return _found(id, session.scalar(select(Job).where(self._is(id))))

    def status(self, id: str) -> Status:
        with self.database.transaction() as session:
            return _found(id, session.scalar(select(Job.status).where(self._is(id))))

    def page(
        self, limit: int, *, cursor: str | None = None, status: Status | None = None, labels: Iterable[str] = ()
    ) -> tuple[Sequence[Job], str | None]:
        """Jobs, newest first, and the cursor of the next page. Each of `labels` is `KEY=VALUE`, or only `KEY`."""
        query = select(Job).where(Job.tenant == self.tenant).order_by(Job.created_at.desc(), Job.id.desc())
        if cursor is not None:
            query = query.where(tuple_(Job.created_at, Job.id) < _position(cursor))
        if status is not None:
            query = query.where(Job.status == status)
        for label in labels:
            key, equals, value = label.partition("=")
            labelled = select(Label.job_id).where(Label.key == key)
            query = query.where(Job.id.in_(labelled.where(Label.value == value) if equals else labelled))
        with self.database.transaction() as session:
            jobs = session.scalars(query.limit(limit + 1)).all()
        return jobs[:limit], _cursor(jobs[limit - 1]) if len(jobs) > limit else None

    def cancel(self, id: str) -> Job:
        """Only changes the row. A worker that holds the job finds its lease gone, and ends the compile."""
        unfinished = update(Job).where(self._is(id), Job.status.in_([Status.QUEUED, Status.RUNNING]))
        with self.database.transaction() as session:
            session.execute(unfinished.values(status=Status.CANCELLED, finished_at=now(), lease_expires_at=None))
        job = self.get(id)
        if job.status is not Status.CANCELLED:
            raise JobEnded(f"Job {id} has {job.status}, so there is nothing to cancel.", job_status=job.status)
        return job

    def delete(self, id: str) -> None:
        """Removes the job in any state. If it is running, it stops as on `cancel`."""
        with self.database.transaction() as session:
            _found(id, session.scalar(delete(Job).where(self._is(id)).returning(Job.id)))

    def logs(self, id: str) -> Sequence[LogLine]:
        with self.database.transaction() as session:
            _found(id, session.scalar(select(Job.id).where(self._is(id))))
            return session.scalars(select(LogLine).where(LogLine.job_id == id).order_by(LogLine.id)).all()

    def _is(self, id: str) -> ColumnElement[bool]:
        _found(id, re.fullmatch("[0-9a-f]+", id))  # PostgreSQL raises on some text, such as NUL, instead of comparing.
        return (Job.tenant == self.tenant) & (Job.id == id)


def _found(id: str, value: T | None) -> T:
    if value is None:
        raise NotFound(f"There is no job {id!r}.")
    return value


def _cursor(job: Job) -> str:
    """A position in the order, not a reference to a row: it stays good when jobs come and go."""
    return f"{job.created_at:{_CURSOR_TIME}}-{job.id}"


def _position(cursor: str) -> tuple[datetime, str]:
    try:
        time, id = cursor.split("-")
        return datetime.strptime(time, _CURSOR_TIME).replace(tzinfo=UTC), bytes.fromhex(id).hex()
    except ValueError:
        raise InvalidRequest(f"The cursor {cursor!r} is not valid. Pass a page's `next_cursor` as it is.") from None
