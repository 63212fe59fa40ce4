"""What routes are given: the service, the caller's tenant and that tenant's jobs."""

from typing import Annotated

from fastapi import Depends, Request

from workers.records import Job, Jobs
from workers.service import Service


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _tenant() -> str:
    """Callers are not told apart, so all of them are one tenant."""
    return "default"


TheService = Annotated[Service, Depends(_service)]
Tenant = Annotated[str, Depends(_tenant)]


async def _jobs(service: TheService, tenant: Tenant) -> Jobs:
    return service.jobs(tenant)


TenantJobs = Annotated[Jobs, Depends(_jobs)]


def _job(id: str, jobs: TenantJobs) -> Job:
    return jobs.get(id)


TheJob = Annotated[Job, Depends(_job)]
