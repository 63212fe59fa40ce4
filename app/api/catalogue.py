"""What this service can compile, and for what."""

from fastapi import APIRouter

from app import schemas

router = APIRouter(prefix="/v1", tags=["catalogue"])


@router.get("/targets")
def list_targets() -> schemas.Targets:
    """The presets that a spec can name."""
    return schemas.Targets.presets()
