"""Turns a job's database rows into the JSON that its owner sees."""

from collections.abc import Sequence
from urllib.parse import quote

from app import schemas
from workers.records import Job, Jobs, Role


def job_url(job: Job, prefix: str) -> str:
    return f"{prefix}/v1/jobs/{job.id}"


def artifacts(job: Job, prefix: str) -> list[schemas.Artifact]:
    folder = f"{job_url(job, prefix)}/artifacts"
    return [
        schemas.Artifact(name=name, size=file.size, sha256=file.sha256, url=f"{folder}/{quote(name, safe='/+')}")
        for name, file in job.files_of(Role.ARTIFACT).items()
    ]


def describe(owner: Jobs, job: Job, prefix: str) -> schemas.Job:
    return describe_all(owner, [job], prefix)[0]


def describe_all(owner: Jobs, jobs: Sequence[Job], prefix: str) -> list[schemas.Job]:
    obstacles = owner.obstacles(jobs)
    return [_describe(job, obstacles.get(job.id), prefix) for job in jobs]


def _uploads(job: Job) -> schemas.Uploads:
    single = {file.role: file.sha256 for file in job.files}
    data = {location: file.sha256 for location, file in job.files_of(Role.DATA).items()}
    return schemas.Uploads(model=single[Role.MODEL], data=data, samples=single.get(Role.SAMPLES))


def _describe(job: Job, waiting_for: str | None, prefix: str) -> schemas.Job:
    return schemas.Job(
        id=job.id,
        status=job.status,
        waiting_for=waiting_for,
        stage=job.stage,
        progress=job.progress,
        cached=job.cached,
        attempts=job.attempts,
        created_at=job.created_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        labels={label.key: label.value for label in job.labels},
        uploads=_uploads(job),
        spec=job.spec,
        webhook=schemas.Webhook.model_validate(job.webhook, from_attributes=True) if job.webhook else None,
        error=schemas.Problem(**job.error) if job.error else None,
        verification=job.verification,
        artifacts=artifacts(job, prefix),
    )
