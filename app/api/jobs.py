"""Submitting, watching and stopping jobs."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field

from app import schemas
from app.api import upload
from app.api.dependencies import Tenant, TenantJobs, TheService
from app.api.views import describe, job_url
from workers.status import Status

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_POLL_SECONDS = 0.2


class Listing(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt filter would otherwise list everything.

    status: Status | None = None
    label: list[str] = Field([], max_length=32, description="`KEY=VALUE`, or only `KEY`. A job must have them all.")
    limit: int = Field(50, ge=1, le=200)
    cursor: str | None = Field(None, description="The `next_cursor` of the page before.")


@router.post("", status_code=202, openapi_extra=upload.OPENAPI)
async def submit_job(request: Request, response: Response, service: TheService, tenant: Tenant) -> schemas.Job:
    """Queues a compile. A fault in the model itself is not refused here: it fails the job."""
    async with upload.read_submission(request, service.settings.max_upload_bytes) as submission:
        job = await run_in_threadpool(service.submit, tenant, submission)
    response.headers["Location"] = job_url(job)
    return describe(job)


@router.get("")
def list_jobs(jobs: TenantJobs, listing: Annotated[Listing, Query()]) -> schemas.JobPage:
    """Jobs, newest first."""
    found, next_cursor = jobs.page(listing.limit, cursor=listing.cursor, status=listing.status, labels=listing.label)
    return schemas.JobPage(jobs=[describe(job) for job in found], next_cursor=next_cursor)


@router.get("/{id}")
async def get_job(
    id: str,
    request: Request,
    jobs: TenantJobs,
    wait: Annotated[float, Query(ge=0, le=3600, description="Seconds to hold the answer until the job ends.")] = 0,
) -> schemas.Job:
    """The job as it stands."""
    deadline = time.monotonic() + wait
    # The row is polled because any process may end the job. Between polls, a waiting client holds no thread.
    while (left := deadline - time.monotonic()) > 0 and not (await run_in_threadpool(jobs.status, id)).ended:
        if request.app.state.closing.is_set() or await request.is_disconnected():
            break
        await asyncio.sleep(min(left, _POLL_SECONDS))
    return describe(await run_in_threadpool(jobs.get, id))


@router.post("/{id}/cancel")
def cancel_job(id: str, jobs: TenantJobs) -> schemas.Job:
    """Stops a job that is queued or running."""
    return describe(jobs.cancel(id))


@router.delete("/{id}", status_code=204)
def delete_job(id: str, jobs: TenantJobs) -> None:
    """Removes a job, and stops it if it is running."""
    jobs.delete(id)
