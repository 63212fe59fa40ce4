"""What a tenant can do with its jobs. No query here sees another tenant's."""

import hashlib
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from datetime import timedelta
from typing import TypeVar

from pydantic import ByteSize
from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from compiler.spec import Spec, parse_spec
from workers.errors import IdempotencyConflict, JobEnded, NotFound, TooManyJobs
from workers.needs import Needs
from workers.records import endings, fleet, listing
from workers.records.database import Database, clock
from workers.records.ledger import Ledger, check_room
from workers.records.tables import Blob, Job, JobFile, Label, LogLine, Role, Webhook
from workers.status import Status

T = TypeVar("T")


@dataclass(frozen=True)
class Input:
    role: Role
    name: str
    blob: Blob


@dataclass(frozen=True)
class Order:
    """A request whose files are stored."""

    spec: Spec
    inputs: Sequence[Input] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    webhook: str | None = None
    idempotency_key: str | None = None
    prefix: str = ""

    @property
    def digest(self) -> str:
        """A digest of the spec and the files, which is equal for orders that have the same result."""
        asked = [self.spec.model_dump(mode="json"), sorted(map(astuple, self.inputs))]
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Jobs:
    ledger: Ledger
    max_queued: int
    max_stored: ByteSize

    @property
    def database(self) -> Database:
        return self.ledger.database

    @property
    def tenant(self) -> str:
        return self.ledger.tenant

    def create(self, order: Order) -> Job:
        """Creates a job, which ends at once if its result is cached.

        A repeated idempotency key gives the earlier job.
        """
        with self.database.locking(self.tenant) as (session, tenant):
            if earlier := self._with_key(session, order.idempotency_key):
                self.ledger.name_in_job(session, (file.blob for file in earlier.inputs))
                return _repeated(earlier, order)
            self._check_queue(session)
            check_room(tenant.stored_bytes, 0, self.max_stored)
            self.ledger.name_in_job(session, (each.blob for each in order.inputs))
            job = self._new(session, order)
            able = Needs.parse(job.needs).suited_among(fleet.offers(session))
            endings.end_from_cache(session, job, {offer.build for offer in able})
        return job

    def has_key(self, idempotency_key: str | None) -> bool:
        with self.database.transaction() as session:
            return self._with_key(session, idempotency_key) is not None

    def check_queue(self) -> None:
        with self.database.transaction() as session:
            self._check_queue(session)

    def get(self, id: str) -> Job:
        with self.database.transaction() as session:
            return self._get(session, id)

    def page(
        self, limit: int, *, cursor: str | None = None, status: Status | None = None, labels: Sequence[str] = ()
    ) -> tuple[Sequence[Job], str | None]:
        """Jobs, newest first, and the cursor of the next page. Each of `labels` is `KEY=VALUE`, or only `KEY`."""
        with self.database.transaction() as session:
            ids, next_cursor = listing.page(session, self.tenant, limit, cursor, status, labels)
            jobs = _load(session, Job.id.in_(ids))
        return [job for job in jobs if status in (None, job.status)], next_cursor

    def obstacles(self, jobs: Iterable[Job]) -> dict[str, str | None]:
        """Says for each queued job what keeps it from starting, or gives None if it only waits for its turn."""
        if not (queued := [job for job in jobs if job.status is Status.QUEUED]):
            return {}
        running = select(Job.request, Job.id).where(Job.tenant == self.tenant, Job.status == Status.RUNNING)
        with self.database.transaction() as session:
            workers = fleet.offers(session)
            equal = dict(session.execute(running).all())
        return {
            job.id: f"Job {equal[job.request]} is compiling the same, and this one will share its result."
            if job.request in equal and equal[job.request] != job.id
            else Needs.parse(job.needs).obstacle(workers)
            for job in queued
        }

    def cancel(self, id: str) -> Job:
        """Marks the job as cancelled. A worker that holds the job then finds its lease gone, and ends the compile."""
        with self.database.reserve.lent(), self.database.locking(self.tenant) as (session, _):
            if not (job := self._get(session, id)).status.ended:
                endings.end(session, job, None)
        if job.status is not Status.CANCELLED:
            raise JobEnded(f"Job {id} has {job.status}, so there is nothing to cancel.", job_status=job.status)
        return job

    def delete(self, id: str) -> None:
        """Removes the job in any state. If it is running, it stops as on `cancel`."""
        with self.database.reserve.lent(), self.database.locking(self.tenant) as (session, _):
            self._delete(session, [_found(id, session.scalar(select(Job.id).where(self._has_id(id))))])

    def delete_all(self, ids: Collection[str]) -> None:
        with self.database.reserve.lent(), self.database.locking(self.tenant) as (session, _):
            self._delete(session, ids)

    def logs(self, id: str) -> Sequence[LogLine]:
        with self.database.transaction() as session:
            _found(id, session.scalar(select(Job.id).where(self._has_id(id))))
            return session.scalars(select(LogLine).where(LogLine.job_id == id).order_by(LogLine.id)).all()

    def _new(self, session: Session, order: Order) -> Job:
        made = {"tenant": self.tenant, "created_at": clock(session)}
        job = Job(id=secrets.token_hex(8), status=Status.QUEUED, spec=order.spec.model_dump(mode="json"), **made)
        job.request, job.needs, job.idempotency_key = order.digest, Needs.of(order.spec).text, order.idempotency_key
        job.files = [JobFile(role=it.role, name=it.name, **vars(it.blob)) for it in order.inputs]
        job.labels = [Label(key=key, value=value, **made) for key, value in sorted(order.labels.items())]
        job.webhook = Webhook(url=order.webhook, prefix=order.prefix) if order.webhook else None
        session.add(job)
        session.flush()
        return job

    def _delete(self, session: Session, ids: Collection[str]) -> None:
        self.ledger.let_go(session, ids)
        session.execute(delete(Job).where(Job.tenant == self.tenant, Job.id.in_(ids)))

    def _with_key(self, session: Session, key: str | None) -> Job | None:
        if key is None:
            return None
        return session.scalar(select(Job).where(Job.tenant == self.tenant, Job.idempotency_key == key))

    def _check_queue(self, session: Session) -> None:
        queued = select(func.count()).where(Job.tenant == self.tenant, Job.status == Status.QUEUED)
        if (count := session.scalars(queued).one()) >= self.max_queued:
            raise TooManyJobs(
                f"You have {count} jobs queued, and the service's KILN_MAX_QUEUED_JOBS allows {self.max_queued}. "
                "Wait until some have begun, or cancel them.",
                max_queued_jobs=self.max_queued,
            )

    def _get(self, session: Session, id: str) -> Job:
        return _found(id, next(iter(_load(session, self._has_id(id))), None))

    def _has_id(self, id: str) -> ColumnElement[bool]:
        _found(id, re.fullmatch("[0-9a-f]+", id))  # PostgreSQL raises on some text, such as NUL, instead of comparing.
        return (Job.tenant == self.tenant) & (Job.id == id)


def unended(database: Database, ids: Collection[str]) -> set[str]:
    """Returns the `ids` of the jobs that are queued or running. The caller must have checked who owns the jobs."""
    with database.transaction() as session:
        jobs = session.execute(select(Job.id, Job.status).where(Job.id.in_(ids)))
        return {id for id, status in jobs if not status.ended}


def outdated(database: Database, age: timedelta) -> dict[str, list[str]]:
    """Returns the ids of a batch of the jobs that ended at least `age` ago and owe no webhook, by tenant."""
    ids = defaultdict(list)
    with database.transaction() as session:
        old = select(Job.tenant, Job.id).where(Job.finished_at < clock(session) - age)
        for tenant, id in session.execute(old.where(~Job.webhook.has(Webhook.due_at.is_not(None))).limit(100)):
            ids[tenant].append(id)
    return ids


def _load(session: Session, condition: ColumnElement[bool]) -> list[Job]:
    """Loads jobs, newest first. A job without files was deleted between the two queries, and is left out."""
    jobs = session.scalars(select(Job).where(condition).order_by(Job.created_at.desc(), Job.id.desc()))
    return [job for job in jobs if job.files]


def _found(id: str, value: T | None) -> T:
    if value is None:
        raise NotFound(f"There is no job {id!r}.")
    return value


def _repeated(job: Job, order: Order) -> Job:
    """Returns the earlier job of an idempotency key, or raises if the `order` differs from that job's.

    The job's digest is worked out again, since the spec may have gained fields after the job was stored."""
    inputs = [Input(file.role, file.name, file.blob) for file in job.inputs]
    was = Order(parse_spec(job.spec), inputs).digest, {label.key: label.value for label in job.labels}
    if was != (order.digest, order.labels) or (job.webhook and job.webhook.url) != order.webhook:
        raise IdempotencyConflict(
            f"The Idempotency-Key {order.idempotency_key!r} made job {job.id}, which has other files, spec, labels or "
            "webhook. Give each new request a key of its own."
        )
    return job
