"""How workers take, hold and finish jobs.

    queued --claim--> running --finish--> succeeded or failed
       ^                 |
       +-----expire------+--expire, on the last attempt--> failed

A claim raises the job's `attempts`, and that number is the lease. Every later write is one conditional UPDATE on
"still running, and still that attempt", so a worker that was frozen, replaced or cancelled can change nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from workers.errors import WorkerLost
from workers.records.database import Database
from workers.records.tables import Job, JobFile, LogLine, now
from workers.status import Status


@dataclass(frozen=True)
class Lease:
    """One attempt at a job. Each method that returns False did nothing, because the attempt is no longer held."""

    database: Database
    job: Job
    term: timedelta

    def renew(self) -> bool:
        with self.database.transaction() as session:
            return self._update(session, lease_expires_at=now() + self.term)

    def advance(self, stage: str, progress: float) -> bool:
        with self.database.transaction() as session:
            return self._update(session, stage=stage, progress=progress)

    def log(self, lines: Iterable[tuple[str, str]]) -> bool:
        """Adds lines, each a level and a message, to the job's log."""
        with self.database.transaction() as session:
            if held := self._update(session, attempts=Job.attempts):
                session.add_all(_line(self.job.id, self.job.attempts, *line) for line in lines)
            return held

    def finish(
        self, artifacts: list[JobFile], *, error: dict[str, Any] | None, verification: dict[str, Any] | None
    ) -> bool:
        """Records the whole result, or none of it."""
        outcome = {"status": Status.FAILED} if error else {"status": Status.SUCCEEDED, "stage": "done", "progress": 1}
        last_line = ("ERROR", f"Failed with {error['code']}: {error['detail']}") if error else ("INFO", "Succeeded.")
        with self.database.transaction() as session:
            held = self._update(
                session, **outcome, error=error, verification=verification, finished_at=now(), lease_expires_at=None
            )
            if held:
                for artifact in artifacts:
                    artifact.job_id = self.job.id
                session.add_all([*artifacts, _line(self.job.id, self.job.attempts, *last_line)])
            return held

    def _update(self, session: Session, **values: Any) -> bool:
        held = update(Job).where(Job.id == self.job.id, Job.status == Status.RUNNING, Job.attempts == self.job.attempts)
        return session.scalar(held.values(values).returning(Job.id)) is not None


@dataclass(frozen=True)
class Leases:
    database: Database
    term: timedelta
    max_attempts: int

    def claim(self, worker: str) -> Lease | None:
        """Takes the oldest queued job, if there is one."""
        oldest = select(Job.id).where(Job.status == Status.QUEUED).order_by(Job.created_at).limit(1)
        claim = update(Job).where(Job.id == oldest.with_for_update(skip_locked=True).scalar_subquery())
        claim = claim.values(status=Status.RUNNING, attempts=Job.attempts + 1, worker=worker, stage="start")
        with self.database.transaction() as session:
            id = session.scalar(claim.values(started_at=now(), lease_expires_at=now() + self.term).returning(Job.id))
            if id is None:
                return None
            job = session.get_one(Job, id)
            session.add(_line(id, job.attempts, "INFO", f"Attempt {job.attempts} began on {worker}."))
        return Lease(self.database, job, self.term)

    def expire(self) -> None:
        """Requeues each job whose lease ran out, or fails it if that was its last attempt."""
        expired = update(Job).where(Job.status == Status.RUNNING, Job.lease_expires_at < now())
        expired = expired.values(lease_expires_at=None)
        lost = WorkerLost(
            f"The job was given up after {self.max_attempts} attempts, because its worker stopped or failed each "
            "time. See the job's log and the workers' logs, then submit it again."
        )
        fail = expired.where(Job.attempts >= self.max_attempts)
        fail = fail.values(status=Status.FAILED, error=lost.problem(), finished_at=now())
        requeue = expired.values(status=Status.QUEUED, stage=None, progress=0, worker=None)
        with self.database.transaction() as session:
            for change, then in (fail, "That was the last attempt."), (requeue, "The job is queued again."):
                for id, attempt in session.execute(change.returning(Job.id, Job.attempts)).all():
                    session.add(_line(id, attempt, "WARNING", f"The lease of attempt {attempt} ran out. {then}"))

    def any_queued(self) -> bool:
        with self.database.transaction() as session:
            return session.scalar(select(Job.id).where(Job.status == Status.QUEUED).limit(1)) is not None

    def held(self) -> list[tuple[str, int]]:
        """The job and attempt of every lease."""
        with self.database.transaction() as session:
            running = session.execute(select(Job.id, Job.attempts).where(Job.status == Status.RUNNING))
            return [(id, attempt) for id, attempt in running]


def _line(job_id: str, attempt: int, level: str, message: str) -> LogLine:
    # Names in a message come from the model. Databases take no lone surrogates, and PostgreSQL no NUL.
    storable = message.encode(errors="backslashreplace").decode().replace("\0", r"\0")
    return LogLine(job_id=job_id, attempt=attempt, level=level, message=storable)
