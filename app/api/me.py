"""Who the service takes the caller for."""

from hashlib import sha256

from fastapi import APIRouter
from pydantic import BaseModel, Field

from app.api.access import Credentials
from app.api.dependencies import TheCaller, TheService

router = APIRouter(tags=["access"])


class Me(BaseModel):
    tenant: str
    token: str | None = Field(description="The token's name, which may be empty. Null while the service has no tokens.")
    operator: bool = Field(description="Whether `/metrics` shows this caller every tenant.")


@router.get("/me")
def get_me(service: TheService, caller: TheCaller, given: Credentials) -> Me:
    """The tenant and the token that this request was made with."""
    digest = given and sha256(given.credentials.encode()).hexdigest()
    name = next((token.name for token in service.tokens.all() if token.sha256 == digest), None)
    return Me(tenant=caller.tenant, token=name, operator=caller.is_operator)
