"""Who the service takes the caller for."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from app.api.dependencies import TheCaller

router = APIRouter(tags=["access"])


class Me(BaseModel):
    tenant: str
    token: str | None = Field(description="The token's name, which may be empty. Null while the service has no tokens.")
    operator: bool = Field(description="Whether `/metrics` shows this caller every tenant.")


@router.get("/me")
def get_me(caller: TheCaller) -> Me:
    """The tenant and the token that this request was made with."""
    return Me(tenant=caller.tenant, token=caller.token_name, operator=caller.is_operator)
