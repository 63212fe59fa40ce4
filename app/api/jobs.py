"""Submitting, watching and stopping jobs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field

from app import schemas
from app.api import form, order
from app.api.body import Body
from app.api.dependencies import TenantJobs, TheService
from app.api.prefix import Prefix
from app.api.problems import UnsupportedMediaType
from app.api.views import describe, describe_all, job_url
from workers.service import Service, Submission
from workers.status import Status

router = APIRouter(prefix="/jobs", tags=["jobs"])

IdempotencyKey = Annotated[
    str | None,
    Header(pattern="^[ -~]{1,255}$", description="A request that is repeated under its key gets the same job."),
]


class Listing(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt filter would otherwise list everything.

    status: Status | None = None
    label: list[str] = Field([], max_length=32, description="`KEY=VALUE`, or only `KEY`. A job must have them all.")
    limit: int = Field(50, ge=1, le=200)
    cursor: str | None = Field(None, description="The `next_cursor` of the page before.")


@router.post("", status_code=202)
async def submit_job(
    request: Request,
    response: Response,
    service: TheService,
    jobs: TenantJobs,
    prefix: Prefix,
    idempotency_key: IdempotencyKey = None,
) -> schemas.Job:
    """Queues a compile. A fault in the model itself is not refused here: it fails the job."""
    async with _submission(request, service, jobs.tenant, idempotency_key) as submission:
        job = await run_in_threadpool(service.submit, jobs.tenant, replace(submission, prefix=prefix), idempotency_key)
    request.state.job = job.id
    response.headers["Location"] = job_url(job, prefix)
    return await run_in_threadpool(describe, jobs, job, prefix)


@asynccontextmanager
async def _submission(request: Request, service: Service, tenant: str, key: str | None) -> AsyncIterator[Submission]:
    """Reads the request's body, as a form or as JSON.

    FastAPI's own parameters would read the whole body before the token, the size or the quotas were checked.
    """
    match request.headers.get("content-type", "").partition(";")[0].strip().lower():
        case "multipart/form-data":
            body = Body.of_upload(request, service.settings)
            await run_in_threadpool(service.admit, tenant, body.announced_bytes, key)
            async with form.reading(body) as submission:
                yield submission
        case "application/json":
            body = order.body_of(request)
            await run_in_threadpool(service.admit, tenant, 0, key)
            yield await run_in_threadpool(order.parse, b"".join([chunk async for chunk in body.chunks()]))
        case other:
            raise UnsupportedMediaType(
                f"The body is {other!r}; it must be 'application/json', or 'multipart/form-data' as from "
                f"`{form.EXAMPLE}`."
            )


@router.get("")
def list_jobs(jobs: TenantJobs, prefix: Prefix, listing: Annotated[Listing, Query()]) -> schemas.JobPage:
    """Jobs, newest first."""
    found, next_cursor = jobs.page(listing.limit, cursor=listing.cursor, status=listing.status, labels=listing.label)
    return schemas.JobPage(jobs=describe_all(jobs, found, prefix), next_cursor=next_cursor)


@router.get("/{id}")
async def get_job(
    id: str,
    request: Request,
    jobs: TenantJobs,
    prefix: Prefix,
    wait: Annotated[float, Query(ge=0, le=3600, description="Seconds to hold the answer until the job ends.")] = 0,
) -> schemas.Job:
    """The job as it stands."""
    job = await run_in_threadpool(jobs.get, id)
    if wait and not job.status.ended:
        await request.app.state.waiting.until_ended(id, wait, request)
        job = await run_in_threadpool(jobs.get, id)
    return await run_in_threadpool(describe, jobs, job, prefix)


@router.post("/{id}/cancel")
def cancel_job(id: str, jobs: TenantJobs, prefix: Prefix) -> schemas.Job:
    """Stops a job that is queued or running."""
    return describe(jobs, jobs.cancel(id), prefix)


@router.delete("/{id}", status_code=204)
def delete_job(id: str, jobs: TenantJobs) -> None:
    """Removes a job, and stops it if it is running."""
    jobs.delete(id)
