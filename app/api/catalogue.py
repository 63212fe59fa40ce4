"""What this service can compile, and for what."""

from fastapi import APIRouter

from app import schemas
from workers.catalogue import Operators, operators

router = APIRouter(prefix="/v1", tags=["catalogue"])


@router.get("/targets")
def list_targets() -> schemas.Targets:
    """The presets that a spec can name."""
    return schemas.Targets.presets()


@router.get("/ops")
def list_ops() -> Operators:
    """The operators that the compiler takes."""
    return operators()
