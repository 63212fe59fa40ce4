"""The one way in which a job ends. All of it happens under the tenant's lock, and so happens once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from sqlalchemy import select
from sqlalchemy.orm import Session

from workers.needs import Needs
from workers.records import tallies
from workers.records.database import clock
from workers.records.tables import Blob, Job, JobFile, LogLine, Role
from workers.status import Status


@dataclass(frozen=True)
class Outcome:
    """The result of a compile: its problem if it failed, its verification report, and its stored files."""

    error: dict[str, Any] | None = None
    verification: dict[str, Any] | None = None
    artifacts: Mapping[str, Blob] = field(default_factory=dict)
    parts: Mapping[str, Sequence[Blob]] = field(default_factory=dict)
    """For each artifact that is not stored itself, the stored files that make it up."""

    @classmethod
    def of(cls, job: Job) -> Self:
        artifacts = {name: it.blob for name, it in job.files_of(Role.ARTIFACT).items()}
        return cls(job.error, job.verification, artifacts, job.parts)

    @property
    def stored(self) -> list[Blob]:
        return [part for name, blob in self.artifacts.items() for part in self.parts.get(name, [blob])]


def end(session: Session, job: Job, outcome: Outcome | None) -> None:
    """Ends the job with `outcome`, or as cancelled if that is None, and makes its webhook due."""
    assert not job.status.ended
    if outcome is None:
        job.status = Status.CANCELLED
        log(session, job, "INFO", "Cancelled.")
    elif outcome.error:
        job.status = Status.FAILED
        log(session, job, "ERROR", f"Failed with {outcome.error['code']}: {outcome.error['detail']}")
    else:
        job.status, job.stage, job.progress = Status.SUCCEEDED, "done", 1
        log(session, job, "INFO", "Succeeded.")
    if outcome is not None:
        job.error, job.verification = outcome.error, outcome.verification
        for name, blob in outcome.artifacts.items():
            job.files.append(JobFile(role=Role.ARTIFACT, name=name, sha256=blob.sha256, size=blob.size))
            for number, part in enumerate(outcome.parts.get(name, ())):
                job.files.append(JobFile(role=Role.PART, name=f"{name}/{number}", sha256=part.sha256, size=part.size))
    job.finished_at, job.lease_expires_at = clock(session), None
    if job.webhook:
        job.webhook.due_at = job.finished_at
    code = job.error["code"] if job.error else ""
    tallies.count(session, job.tenant, tallies.ENDED, job.status, code, str(job.cached).lower())


def end_as(session: Session, job: Job, equal: Job) -> None:
    """Ends the job with the result of the `equal` job, which asked for the same."""
    job.cached, job.build, job.started_at = True, equal.build, job.started_at or clock(session)
    log(session, job, "INFO", f"The result is that of job {equal.id}, which asked for the same.")
    end(session, job, Outcome.of(equal))


def end_from_cache(session: Session, job: Job, builds: Collection[str]) -> bool:
    """Ends the job if one of the `builds` has compiled the same request for its tenant, and returns whether it did.

    A job that times something asks for the times of now, so it never ends this way.
    """
    if Needs.parse(job.needs).is_timed:
        return False
    same = select(Job).where(Job.tenant == job.tenant, Job.request == job.request, Job.status == Status.SUCCEEDED)
    if earlier := session.scalar(same.where(Job.build.in_(builds)).limit(1)):
        end_as(session, job, earlier)
    return earlier is not None


def log(session: Session, job: Job, level: str, message: str) -> None:
    # Names in a message come from the model. Databases take no lone surrogates, and PostgreSQL no NUL.
    storable = message.encode(errors="backslashreplace").decode().replace("\0", r"\0")
    session.add(LogLine(job_id=job.id, attempt=job.attempts, level=level, message=storable))
