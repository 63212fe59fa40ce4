"""From a job's rows to what its owner sees of them."""

from urllib.parse import quote

from app import schemas
from workers.records import Job, Role


def job_url(job: Job) -> str:
    return f"/v1/jobs/{job.id}"


def artifacts(job: Job) -> list[schemas.Artifact]:
    return [
        schemas.Artifact(name=name, size=file.size, sha256=file.sha256, url=f"{job_url(job)}/artifacts/{quote(name)}")
        for name, file in job.files_of(Role.ARTIFACT).items()
    ]


def describe(job: Job) -> schemas.Job:
    return schemas.Job(
        id=job.id,
        status=job.status,
        stage=job.stage,
        progress=job.progress,
        attempts=job.attempts,
        created_at=job.created_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        labels={label.key: label.value for label in job.labels},
        spec=job.spec,
        error=schemas.Problem(**job.error) if job.error else None,
        verification=job.verification,
        artifacts=artifacts(job),
    )
