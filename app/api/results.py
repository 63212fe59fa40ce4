"""What a job made: its result, reports, log and files."""

import json
from base64 import b64encode
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from app import schemas
from app.api import views
from app.api.dependencies import TenantFiles, TenantJobs, TheJob
from app.api.download import RESPONSES, content, download
from app.api.prefix import Prefix
from compiler.errors import did_you_mean
from compiler.spec import Placement
from workers.archive import MANIFEST, PLACEMENT
from workers.errors import NoResult, NotFound
from workers.records import Job, JobFile, Role
from workers.status import Status

router = APIRouter(prefix="/jobs/{id}", tags=["results"])

MAX_INLINE_BYTES = 32 << 20


@router.get("/result")
def get_result(
    job: TheJob,
    store: TenantFiles,
    prefix: Prefix,
    inline: Annotated[bool, Query(description="Adds the files' contents, smallest first, up to 32 MiB.")] = False,
) -> schemas.Result:
    """The manifest, placement and files of a job that succeeded."""
    if job.status is not Status.SUCCEEDED:
        raise _lacks(job, "result")
    artifacts = [schemas.InlineArtifact(**artifact.model_dump()) for artifact in views.artifacts(job, prefix)]
    files = job.files_of(Role.ARTIFACT)
    if inline:
        room = MAX_INLINE_BYTES
        for artifact in sorted(artifacts, key=lambda artifact: artifact.size):
            if (room := room - artifact.size) >= 0:
                artifact.content_base64 = b64encode(b"".join(content(store, job, files[artifact.name]))).decode()
    return schemas.Result(
        manifest=json.loads(store.read(files[MANIFEST].sha256)) if MANIFEST in files else None,
        placement=json.loads(store.read(files[PLACEMENT].sha256)),
        artifacts=artifacts,
    )


@router.get("/placement", response_model=Placement)
def get_placement(job: TheJob, store: TenantFiles) -> Response:
    """Where every node went, and why. A failed job has this too, if it got that far."""
    if (file := job.files_of(Role.ARTIFACT).get(PLACEMENT)) is None:
        raise _lacks(job, "placement")
    return Response(store.read(file.sha256), media_type="application/json")


@router.get("/logs", response_class=PlainTextResponse)
def get_logs(id: str, jobs: TenantJobs) -> str:
    """The job's log so far, over all its attempts."""
    return "".join(f"{line.at:%Y-%m-%dT%H:%M:%S}Z {line.level} {line.message}\n" for line in jobs.logs(id))


@router.head("/artifacts/{name:path}", name="head_artifact", response_class=Response)
@router.get("/artifacts/{name:path}", response_class=Response, responses=RESPONSES)
def get_artifact(name: str, job: TheJob, store: TenantFiles, request: Request) -> Response:
    """One file, with `ETag` and `Range`. `bundle.tar` holds the whole bundle, and the `.whl` is for pip."""
    return download(request, store, job, _artifact(job, name))


def _artifact(job: Job, name: str) -> JobFile:
    files = job.files_of(Role.ARTIFACT)
    if name in files:
        return files[name]
    if job.status is not Status.SUCCEEDED:
        raise _lacks(job, repr(name))
    raise NotFound(f"Job {job.id} has no artifact {name!r}. {did_you_mean(name, files)}")


def _lacks(job: Job, what: str) -> NoResult:
    """Returns the error that says why the job has no `what`."""
    if job.error:
        why = f"it failed with {job.error['code']}. {job.error['detail']}"
    elif job.status is Status.CANCELLED:
        why = "it was cancelled."
    else:
        why = f"it is still {job.status}. To wait for it, GET the job with `?wait=60`."
    return NoResult(f"Job {job.id} has no {what}: {why}", job_status=job.status)
