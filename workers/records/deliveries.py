"""Webhooks that are owed. One falls due in the transaction that ends its job, and stays due until it is settled."""

import base64
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from workers.records import endings
from workers.records.database import Database, changed, clock
from workers.records.tables import Job, Tenant, Webhook
from workers.status import WebhookStatus

MAX_ATTEMPTS = 14
_LONGEST_PAUSE_SECONDS = 6 * 3600
# A receiver can ask for a longer pause than the usual one, up to this.
_LONGEST_ASKED_PAUSE_SECONDS = 24 * 3600

# A secret that was replaced goes on signing for this long, in which receivers can be given the new one.
_OVERLAP = timedelta(hours=24)
# Each replaced secret adds a signature to a header, so only this many of the latest are used.
_MOST_REPLACED_SECRETS = 10


@dataclass(frozen=True)
class Delivery:
    job: Job
    url: str
    attempt: int
    secrets: Sequence[str]


@dataclass(frozen=True)
class Fault:
    """Why an attempt failed, and what the receiver asked for."""

    cause: str
    is_final: bool = False
    retry_after_seconds: float = 0


@dataclass(frozen=True)
class Deliveries:
    database: Database

    def secret(self, tenant: str, *, renew: bool = False) -> str:
        """Returns the tenant's signing secret, which is made when it is first needed. `renew` replaces it."""
        with self.database.locking(tenant) as (session, row):
            if renew and row.webhook_secret is not None:
                until = (clock(session) + _OVERLAP).timestamp()
                row.replaced_secrets = _replaced_secrets(session, row) | {row.webhook_secret: until}
                row.webhook_secret = None
            return _current_secret(row)

    def take(self, most: int, term: timedelta) -> list[Delivery]:
        """Claims up to `most` due webhooks. A webhook that is not settled within `term` falls due again."""
        with self.database.transaction() as session:
            now = clock(session)
            # Each tenant's oldest come first, so a backlog for a dead receiver holds up no other tenant.
            turn = func.row_number().over(partition_by=Job.tenant, order_by=Webhook.due_at)
            due = select(Webhook.job_id).join(Job).where(Webhook.due_at <= now).order_by(turn, Webhook.due_at)
            take = update(Webhook).where(Webhook.due_at <= now).values(due_at=now + term, attempts=Webhook.attempts + 1)
            # Workers lock the rows in the same order, so that they cannot deadlock.
            ids = sorted(session.scalars(due.limit(most)))
            if not (taken := [id for id in ids if changed(session, take.where(Webhook.job_id == id))]):
                return []
            jobs = session.scalars(select(Job).where(Job.id.in_(taken))).all()
        signing = {tenant: self._signing_secrets(tenant) for tenant in {job.tenant for job in jobs}}
        return [Delivery(it, it.webhook.url, it.webhook.attempts, signing[it.tenant]) for it in jobs if it.webhook]

    def settle(self, delivery: Delivery, fault: Fault | None) -> str:
        """Records an attempt, and returns what the job's log says of it."""
        with self.database.locking(delivery.job.tenant) as (session, _):
            if fault is None:
                status, due_at, message = WebhookStatus.DELIVERED, None, "The webhook was delivered."
            elif fault.is_final or delivery.attempt >= MAX_ATTEMPTS:
                status, due_at, message = WebhookStatus.FAILED, None, f"The webhook is given up: {fault.cause}."
            else:
                usual = min(2 * 3 ** (delivery.attempt - 1), _LONGEST_PAUSE_SECONDS)
                pause = max(usual, min(fault.retry_after_seconds, _LONGEST_ASKED_PAUSE_SECONDS))
                status, due_at = WebhookStatus.PENDING, clock(session) + timedelta(seconds=pause)
                message = f"The webhook will be sent again in {pause:.0f} seconds: {fault.cause}."
            owed = update(Webhook).where(Webhook.job_id == delivery.job.id, Webhook.status == WebhookStatus.PENDING)
            if changed(session, owed.values(status=status, due_at=due_at)):
                endings.log(session, delivery.job, "WARNING" if fault else "INFO", message)
        return message

    def _signing_secrets(self, tenant: str) -> list[str]:
        with self.database.locking(tenant) as (session, row):
            return [_current_secret(row), *_replaced_secrets(session, row)]


def _current_secret(tenant: Tenant) -> str:
    if tenant.webhook_secret is None:
        tenant.webhook_secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
    return tenant.webhook_secret


def _replaced_secrets(session: Session, tenant: Tenant) -> dict[str, float]:
    """Returns the replaced secrets that still sign, each with the Unix time until which it does."""
    now, latest = clock(session).timestamp(), list((tenant.replaced_secrets or {}).items())[-_MOST_REPLACED_SECRETS:]
    return {secret: until for secret, until in latest if until > now}
