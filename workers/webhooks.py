"""Tells a job's owner that it has ended, in the Standard Webhooks format, at an address that the operator allows."""

import asyncio
import base64
import hmac
import json
import logging
import time
from collections.abc import Sequence
from datetime import UTC, timedelta
from email.utils import parsedate_to_datetime

import httpx

from compiler import __version__
from workers.errors import InvalidRequest
from workers.records import Deliveries, Delivery, Fault, Job

log = logging.getLogger(__name__)

MAX_URL_LENGTH = 2048

_SECONDS = 15
_AT_ONCE = 32


def check_address(address: str, hosts: Sequence[str]) -> httpx.URL:
    """Parses a webhook's address, and raises unless `hosts` allows it.

    It makes no DNS query and no connection. The sender calls the URL that is returned, so that the check and the
    request cannot read the address differently.
    """
    try:
        url = httpx.URL(address)
        host = url.raw_host.decode("ascii").lower()
    except (httpx.InvalidURL, UnicodeError) as error:
        raise InvalidRequest(f"The webhook is not a URL: {error}.") from None
    port = {"http": 80, "https": 443}.get(url.scheme)
    if port is None or not host or not 0 < (url.port or port) < 1 << 16 or len(address) > MAX_URL_LENGTH:
        raise InvalidRequest(f"The webhook must be an http or https URL of at most {MAX_URL_LENGTH} characters.")
    names = [f"[{host}]" if ":" in host else host, *(f"*{host[at:]}" for at, it in enumerate(host) if it == ".")]
    if not {*names, *(f"{name}:{url.port or port}" for name in names)} & set(hosts):
        raise InvalidRequest(
            f"This service sends no webhook to {url.netloc.decode()!r}. Its operator can allow that in "
            "KILN_WEBHOOK_HOSTS."
        )
    return url


def deliver_due(deliveries: Deliveries, hosts: Sequence[str]) -> None:
    """Sends all webhooks that are due, in batches, and records how each attempt went."""

    async def send_all(batch: Sequence[Delivery]) -> list[Fault | None]:
        async with httpx.AsyncClient(follow_redirects=False, timeout=None) as client:
            return await asyncio.gather(*(_send(client, delivery, hosts) for delivery in batch))

    while batch := deliveries.take(_AT_ONCE, timedelta(seconds=2 * _SECONDS)):
        for delivery, fault in zip(batch, asyncio.run(send_all(batch))):
            log.info("%s", deliveries.settle(delivery, fault), extra={"job": delivery.job.id})


async def _send(client: httpx.AsyncClient, delivery: Delivery, hosts: Sequence[str]) -> Fault | None:
    """Sends one webhook, and returns what went wrong, or None. The answer's body is not read."""
    try:
        url = check_address(delivery.url, hosts)  # The operator may have changed the list since the job came.
    except InvalidRequest:
        return Fault("its host is not in the worker's KILN_WEBHOOK_HOSTS")
    body = json.dumps(event(delivery.job), separators=(",", ":")).encode()
    headers = _headers(f"msg_{delivery.job.id}", body, delivery.secrets)
    try:
        async with asyncio.timeout(_SECONDS), client.stream("POST", url, content=body, headers=headers) as response:
            return None if response.is_success else _refusal(response)
    except TimeoutError:
        return Fault(f"the receiver did not answer within {_SECONDS} seconds")
    except Exception as error:  # One odd address or answer must not hold up the others.
        return Fault(f"the request failed with {type(error).__name__}")


def _refusal(response: httpx.Response) -> Fault:
    return Fault(
        f"the receiver answered {response.status_code}",
        is_final=response.status_code == httpx.codes.GONE,
        retry_after_seconds=_seconds_until(response.headers.get("retry-after", "")),
    )


def _seconds_until(retry_after: str) -> float:
    """Parses a Retry-After header, which holds seconds or a date. Anything else gives 0."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        date = parsedate_to_datetime(retry_after)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0


def event(job: Job) -> dict[str, object]:
    assert job.finished_at and job.webhook
    data = {
        "id": job.id,
        "url": f"{job.webhook.prefix}/v1/jobs/{job.id}",
        "status": job.status,
        "cached": job.cached,
        "error": job.error["code"] if job.error else None,
        "verification": job.verification and {key: job.verification.get(key) for key in ("status", "how", "reason")},
        "labels": {label.key: label.value for label in job.labels},
    }
    return {"type": f"job.{job.status}", "timestamp": job.finished_at.isoformat(), "data": data}


def _headers(id: str, body: bytes, secrets: Sequence[str]) -> dict[str, str]:
    timestamp = str(int(time.time()))
    signed = f"{id}.{timestamp}.".encode() + body
    return {
        "content-type": "application/json",
        "user-agent": f"tensorkiln/{__version__}",
        "webhook-id": id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(_signature(signed, secret) for secret in secrets),
    }


def _signature(content: bytes, secret: str) -> str:
    digest = hmac.digest(base64.b64decode(secret.removeprefix("whsec_")), content, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"
