"""The jobs that wait, as their rows have them. The broker's queues are kept equal to this.

A tenant's jobs with equal needs form a lane, which is one Celery queue. Within a lane the oldest job goes first.
Between lanes the tenant with the fewest running jobs does, and on a tie the one that was served longest ago.
"""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Self

from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session, aliased

from workers.needs import Needs
from workers.records.tables import Job, Tenant
from workers.records.tokens import DEFAULT_TENANT
from workers.status import Status

_EQUAL = aliased(Job)

# A job whose equal is running does not wait for a worker, since it will share that result.
IS_WAITING = (Job.status == Status.QUEUED) & ~exists().where(
    _EQUAL.tenant == Job.tenant, _EQUAL.request == Job.request, _EQUAL.status == Status.RUNNING
)


@dataclass(frozen=True)
class Lane:
    tenant: str
    needs_text: str

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.tenant, job.needs)

    @cached_property
    def needs(self) -> Needs:
        return Needs.parse(self.needs_text)

    @cached_property
    def queue(self) -> str:
        return f"tensorkiln.{self.needs.name}{'' if self.tenant == DEFAULT_TENANT else f'@{self.tenant}'}"


@dataclass(frozen=True)
class Waiting:
    """`since` is when the oldest of the jobs was submitted."""

    jobs: int
    since: datetime


def lanes_in_fair_order(session: Session) -> dict[Lane, Waiting]:
    running = select(Job.tenant, func.count().label("jobs")).where(Job.status == Status.RUNNING).group_by(Job.tenant)
    loads, oldest = running.subquery(), func.min(Job.created_at)
    lanes = (
        select(Job.tenant, Job.needs, func.count(), oldest)
        .join(Tenant, Tenant.name == Job.tenant)
        .outerjoin(loads, loads.c.tenant == Job.tenant)
        .where(IS_WAITING)
        .group_by(Job.tenant, Job.needs, loads.c.jobs, Tenant.served_at)
    )
    was_served = Tenant.served_at.is_not(None)  # SQLite before 3.30 has no NULLS FIRST.
    rows = session.execute(lanes.order_by(func.coalesce(loads.c.jobs, 0), was_served, Tenant.served_at, oldest))
    return {Lane(tenant, needs): Waiting(jobs, since) for tenant, needs, jobs, since in rows}


def jobs_in(session: Session, lane: Lane) -> list[str]:
    """Returns the ids of the lane's jobs, oldest first."""
    ids = select(Job.id).where(IS_WAITING, Job.tenant == lane.tenant, Job.needs == lane.needs_text)
    return list(session.scalars(ids.order_by(Job.created_at)))
