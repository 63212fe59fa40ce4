"""How workers take, hold and finish jobs.

    queued --claim--> running --finish--> succeeded or failed
       ^                 |
       +-release, expire-+--the same, on the last attempt--> failed

A claim raises the job's `attempts`, and that number is the lease. Every later write is conditional on "still running,
and still that attempt", so a worker that was frozen, replaced or cancelled can change nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Select, exists, func, select, update
from sqlalchemy.orm import Session, aliased

from compiler.errors import KilnError
from workers.errors import WorkerLost
from workers.needs import Needs, Offer
from workers.records import endings, fleet, tallies
from workers.records.database import Database, changed, clock
from workers.records.endings import Outcome
from workers.records.ledger import Ledger
from workers.records.tables import Job, Tenant
from workers.status import Status


@dataclass(frozen=True)
class Leases:
    database: Database
    term: timedelta
    max_attempts: int
    wait: timedelta
    """How long a job waits for a worker with all that it needs. Then any takes it, and fails it with the reason."""

    def claim(self, worker: str, offer: Offer) -> "Lease | None":
        """Takes the next job that has to be compiled. Any job before it whose result is cached is ended instead."""
        while True:
            with self.database.transaction() as session:
                candidates = _in_fair_order(self._suits(session, offer))
                if (name := session.scalar(candidates.with_only_columns(Job.tenant))) is None:
                    return None
            with self.database.locking(name) as (session, tenant):
                job = session.scalar(candidates.where(Job.tenant == name))
                if job is None or endings.end_from_cache(session, job, [offer.build]):
                    continue
                now = tenant.served_at = clock(session)
                if job.attempts == 0:
                    tallies.time_stages(session, name, {"queue": (now - job.created_at).total_seconds()})
                job.status, job.stage, job.attempts = Status.RUNNING, "start", job.attempts + 1
                job.build, job.started_at, job.lease_expires_at = offer.build, now, now + self.term
                endings.log(session, job, "INFO", f"Attempt {job.attempts} began on {worker}.")
            return Lease(self, job)

    def expire(self) -> list[str]:
        """Requeues each job whose lease ran out, or fails it if that was its last attempt. Returns their ids."""
        with self.database.transaction() as session:
            has_expired = (Job.status == Status.RUNNING) & (Job.lease_expires_at < clock(session))
            tenants = session.scalars(select(Job.tenant).where(has_expired).distinct()).all()
        lost = WorkerLost(
            f"The job was given up after {self.max_attempts} attempts, because its worker stopped or failed each "
            "time. See the job's log and the workers' logs, then submit it again."
        )
        expired = []
        for tenant in tenants:
            with self.database.locking(tenant) as (session, _):
                for job in session.scalars(
                    select(Job).where(Job.tenant == tenant, has_expired).with_for_update()
                ).all():
                    self.retry_or_fail(session, job, f"The lease of attempt {job.attempts} ran out.", lost)
                    expired.append(job.id)
        return expired

    def held(self) -> list[tuple[str, int]]:
        """The job and attempt of every lease."""
        with self.database.transaction() as session:
            running = session.execute(select(Job.id, Job.attempts).where(Job.status == Status.RUNNING))
            return [(id, attempt) for id, attempt in running]

    def retry_or_fail(self, session: Session, job: Job, cause: str, error: KilnError) -> None:
        if job.attempts >= self.max_attempts:
            endings.log(session, job, "WARNING", f"{cause} That was the last attempt.")
            endings.end(session, job, Outcome(error.problem()))
        else:
            endings.log(session, job, "WARNING", f"{cause} The job is queued again.")
            job.status, job.stage, job.progress, job.lease_expires_at = Status.QUEUED, None, 0, None
            tallies.count(session, job.tenant, tallies.RETRIED)

    def _suits(self, session: Session, offer: Offer) -> ColumnElement[bool]:
        """Returns the condition for the jobs that a worker with this offer may take.

        These are the jobs whose needs it meets, and the jobs that no worker can compile and that have waited long
        enough.
        """
        asked = session.scalars(select(Job.needs).where(Job.status == Status.QUEUED).distinct()).all()
        lacked = [text for text in asked if offer.lacks(Needs.parse(text))]
        suits: ColumnElement[bool] = Job.needs.in_(set(asked) - set(lacked))
        if lacked:
            others = fleet.offers(session, within=self.wait)
            unmet_by_all = [text for text in lacked if all(other.lacks(Needs.parse(text)) for other in others)]
            suits |= Job.needs.in_(unmet_by_all) & (Job.created_at <= clock(session) - self.wait)
        return suits


def _in_fair_order(suits: ColumnElement[bool]) -> Select[Job]:
    """Selects the oldest suitable job of the tenant with the fewest running jobs.

    A tie goes to the tenant that was served longest ago. A job is skipped while an equal job is running.
    """
    equal = aliased(Job)
    is_under_way = exists().where(equal.tenant == Job.tenant, equal.request == Job.request)
    is_under_way = is_under_way.where(equal.status == Status.RUNNING)
    load = select(Job.tenant, func.count().label("jobs")).where(Job.status == Status.RUNNING).group_by(Job.tenant)
    loads = load.subquery()
    queued = select(Job).join(Tenant, Tenant.name == Job.tenant).outerjoin(loads, loads.c.tenant == Job.tenant)
    queued = queued.where(Job.status == Status.QUEUED, suits, ~is_under_way)
    was_served = Tenant.served_at.is_not(None)  # SQLite before 3.30 has no NULLS FIRST.
    return queued.order_by(func.coalesce(loads.c.jobs, 0), was_served, Tenant.served_at, Job.created_at).limit(1)


@dataclass(frozen=True)
class Lease:
    """One attempt at a job. Each method that returns False did nothing, because the attempt is no longer held."""

    leases: Leases
    job: Job

    def renew(self) -> bool:
        with self.leases.database.transaction() as session:
            return self._update(session, lease_expires_at=clock(session) + self.leases.term)

    def report(self, stage: str, progress: float, lines: Iterable[tuple[str, str]]) -> bool:
        """Records how far the compile is, and adds lines, each a level and a message, to the job's log."""
        with self.leases.database.transaction() as session:
            if held := self._update(session, stage=stage, progress=progress):
                for line in lines:
                    endings.log(session, self.job, *line)
            return held

    def finish(self, outcome: Outcome, ledger: Ledger, seconds: Mapping[str, float]) -> bool:
        """Records the whole result, or none of it. Equal jobs that have waited for it share it."""
        with self.leases.database.locking(self.job.tenant) as (session, _):
            if (job := session.scalar(select(Job).where(self._is_held))) is None:
                return False
            ledger.name_in_job(session, outcome.artifacts.values())
            endings.end(session, job, outcome)
            tallies.time_stages(session, job.tenant, seconds)
            equal = select(Job).where(Job.tenant == job.tenant, Job.request == job.request, Job.status == Status.QUEUED)
            for follower in session.scalars(equal).all():
                endings.end_as(session, follower, job)
            return True

    def release(self, cause: str, error: KilnError) -> bool:
        """Gives the job back for another attempt. If there is none left, it fails with `error`."""
        with self.leases.database.locking(self.job.tenant) as (session, _):
            if job := session.scalar(select(Job).where(self._is_held)):
                self.leases.retry_or_fail(session, job, cause, error)
            return job is not None

    @property
    def _is_held(self) -> ColumnElement[bool]:
        return (Job.id == self.job.id) & (Job.status == Status.RUNNING) & (Job.attempts == self.job.attempts)

    def _update(self, session: Session, **values: Any) -> bool:
        return changed(session, update(Job).where(self._is_held).values(values)) > 0
