"""Probes and metrics, for whatever supervises the service."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from app import schemas
from app.api.dependencies import TheCaller, TheService
from workers.errors import Unavailable
from workers.metrics import Metrics

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def check_alive() -> schemas.Health:
    """Answers while the process is alive."""
    return schemas.Health()


@router.get("/readyz")
def check_ready(service: TheService) -> schemas.Health:
    """Answers 200 only if the database, the files, the broker and the local disk can all be used."""
    if failing := service.failing():
        raise Unavailable(f"The service cannot use its {' or '.join(failing)}. Its log says why.", failing=failing)
    shortfalls = {offer.sandbox_shortfall for offer in service.fleet.offers()}
    return schemas.Health(warnings=sorted(f"On a worker: {each}" for each in shortfalls if each))


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(service: TheService, caller: TheCaller) -> Response:
    """Prometheus metrics of the caller's tenant, or for an operator's token, of all tenants."""
    return Response(generate_latest(Metrics(service.database, caller)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
