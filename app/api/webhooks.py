"""The secret that a tenant's webhooks are signed with."""

from fastapi import APIRouter, Response

from app import schemas
from app.api.dependencies import TheCaller, TheService

router = APIRouter(prefix="/webhook-secret", tags=["webhooks"])


@router.get("")
def get_webhook_secret(service: TheService, caller: TheCaller, response: Response) -> schemas.WebhookSecret:
    """Give this to your receiver's Standard Webhooks library."""
    response.headers["Cache-Control"] = "no-store"
    return schemas.WebhookSecret(secret=service.deliveries.secret(caller.tenant))


@router.post("")
def replace_webhook_secret(service: TheService, caller: TheCaller) -> schemas.WebhookSecret:
    """Makes a new secret. For 24 hours, webhooks carry a signature by the old one too."""
    return schemas.WebhookSecret(secret=service.deliveries.secret(caller.tenant, renew=True))
