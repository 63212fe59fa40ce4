"""Probes for whatever supervises the service."""

from fastapi import APIRouter

from app import schemas
from app.api.dependencies import TheService
from workers.errors import Unavailable

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def check_alive() -> schemas.Health:
    """Answers while the process is alive."""
    return schemas.Health()


@router.get("/readyz")
def check_ready(service: TheService) -> schemas.Health:
    """Answers 200 only if the database, the files and the broker can all be used."""
    if failing := service.failing():
        raise Unavailable(f"The service cannot use its {' or '.join(failing)}. Its log says why.", failing=failing)
    return schemas.Health()
