"""How workers take, hold and finish jobs.

    queued --claim--> running --finish--> succeeded or failed
       ^                 |
       +-release, expire-+--the same, on the last attempt--> failed

A claim raises the job's `attempts`, and that number is the lease. Every later write is conditional on "still running,
and still that attempt", so a worker that was frozen, replaced or cancelled can change nothing.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from typing import Any

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from compiler.errors import KilnError
from workers.errors import WorkerLost
from workers.needs import Needs, Offer
from workers.records import backlog, endings, fleet, tallies
from workers.records.backlog import Lane
from workers.records.database import Database, changed, clock
from workers.records.endings import Outcome
from workers.records.ledger import Ledger
from workers.records.tables import Job
from workers.status import Status

# A job waits this long for a busy worker that could verify it natively. Then one that must emulate may take it.
PREFERENCE = timedelta(seconds=60)


@dataclass(frozen=True)
class Leases:
    database: Database
    term: timedelta
    max_attempts: int
    wait: timedelta
    """How long a job waits for a worker with all that it needs. Then any takes it, and fails it with the reason."""

    def lanes_for(self, offer: Offer, others: Collection[Lane] = ()) -> tuple[list[Lane], list[Lane]]:
        """Returns the lanes whose oldest job the worker may take, in fair order.

        The second list has those of the `others` that are empty now, and whose next job the worker could take at once.
        """
        with self.database.transaction() as session:
            waiting = backlog.lanes_in_fair_order(session)
            if not (waiting or others):
                return [], []
            may_take, now = self._rule(session, offer), clock(session)
            return (
                [lane for lane, its in waiting.items() if may_take(lane.needs, now - its.since)],
                [lane for lane in others if lane not in waiting and may_take(lane.needs, timedelta())],
            )

    def waits_to_be_timed(self, id: str) -> bool:
        with self.database.transaction() as session:
            needs = session.scalar(select(Job.needs).where(Job.id == id, backlog.IS_WAITING))
        return needs is not None and Needs.parse(needs).is_timed

    def claim(self, id: str, worker: str, offer: Offer) -> "Lease | None":
        """Takes the job, if it still waits and the worker may have it. If its result is cached, it ends instead."""
        waiting = select(Job).where(Job.id == id, backlog.IS_WAITING)
        with self.database.transaction() as session:
            if (name := session.scalar(waiting.with_only_columns(Job.tenant))) is None:
                return None
        with self.database.locking(name) as (session, tenant):
            job, now = session.scalar(waiting), clock(session)
            if job is None or not self._rule(session, offer)(Needs.parse(job.needs), now - job.created_at):
                return None
            if endings.end_from_cache(session, job, [offer.build]):
                return None
            if job.attempts == 0:
                tallies.time_stages(session, name, {"queue": (now - job.created_at).total_seconds()})
            job.status, job.stage, job.attempts = Status.RUNNING, "start", job.attempts + 1
            job.build, job.started_at, job.lease_expires_at = offer.build, now, now + self.term
            tenant.served_at = now
            endings.log(session, job, "INFO", f"Attempt {job.attempts} began on {worker}.")
        return Lease(self, job)

    def expire(self) -> list[Job]:
        """Requeues each job whose lease ran out, or fails it if that was its last attempt. Returns those jobs."""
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
                    expired.append(job)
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

    def _rule(self, session: Session, offer: Offer) -> Callable[[Needs, timedelta], bool]:
        """Returns the test of whether a worker with this offer may take a job of such needs that has waited so long."""
        alive, recent = (cache(partial(fleet.offers, session, within)) for within in (timedelta(), self.wait))

        def may_take(needs: Needs, waited: timedelta) -> bool:
            if not needs.are_met_by(offer):
                return waited >= self.wait and not any(map(needs.are_met_by, recent()))
            if not needs.preferred or needs.preferred.is_in(offer.hardware) or waited >= PREFERENCE:
                return True
            return offer in needs.suited_among([offer, *alive()])

        return may_take


@dataclass(frozen=True)
class Lease:
    """One attempt at a job. A method that returns False or None did nothing, since the attempt is not held."""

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
            ledger.name_in_job(session, outcome.stored)
            endings.end(session, job, outcome)
            tallies.time_stages(session, job.tenant, seconds)
            equal = select(Job).where(Job.tenant == job.tenant, Job.request == job.request, Job.status == Status.QUEUED)
            for follower in session.scalars(equal).all():
                endings.end_as(session, follower, job)
            return True

    def release(self, cause: str, error: KilnError) -> Job | None:
        """Gives the job back for another attempt, and returns it. If no attempt is left, it fails with `error`."""
        with self.leases.database.locking(self.job.tenant) as (session, _):
            if job := session.scalar(select(Job).where(self._is_held)):
                self.leases.retry_or_fail(session, job, cause, error)
            return job

    @property
    def _is_held(self) -> ColumnElement[bool]:
        return (Job.id == self.job.id) & (Job.status == Status.RUNNING) & (Job.attempts == self.job.attempts)

    def _update(self, session: Session, **values: Any) -> bool:
        return changed(session, update(Job).where(self._is_held).values(values)) > 0
