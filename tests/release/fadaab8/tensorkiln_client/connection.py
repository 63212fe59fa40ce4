"""Requests to one service: the token, what an answer means, and when to ask again.

Every request that the client makes is safe to repeat. An address that has never answered as Tensorkiln does is
probably wrong, and is given up quickly. One that has is probably restarting, and is waited for.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential, wait_random

from tensorkiln_client.errors import ClientError
from tensorkiln_client.models import Problem

log = logging.getLogger("tensorkiln_client")

Answer = TypeVar("Answer", bound=BaseModel)
Result = TypeVar("Result")

TIMEOUT = httpx.Timeout(60, connect=4)

_FIRST_CONTACT_SECONDS = 2
_BACKOFF = wait_exponential(multiplier=0.25, max=5) + wait_random(0, 0.25)
_PASSING = (429, 502, 503, 504)

# An answer to HEAD holds no problem, and neither does a proxy's.
_BARE_STATUSES = {
    401: ("unauthorized", "Set KILN_TOKEN to a token of that service, as `kiln token create` prints it."),
    403: ("forbidden", "A service without tokens must be addressed by its loopback name."),
    413: ("limit_exceeded", "A proxy in front of the service may limit the size of uploads."),
    **dict.fromkeys(_PASSING, ("unavailable", "Try again later.")),
}


class Passing(Exception):
    """A failure that may be gone at the next attempt. `error` is what the caller gets if it never goes."""

    def __init__(self, error: ClientError, *, retry_after: float = 0, is_answer: bool = False) -> None:
        self.error, self.retry_after, self.is_answer = error, retry_after, is_answer


class Connection:
    def __init__(self, url: str, token: str) -> None:
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise ClientError.of("invalid_request", f"The server's address is not valid: {error}.") from None
        self.where = str(base.copy_with(userinfo=b""))
        if base.scheme not in ("http", "https") or not base.host:
            detail = f"The server's address {self.where!r} must be a URL, as in http://127.0.0.1:8000."
            raise ClientError.of("invalid_request", detail)
        if not re.fullmatch("[!-~]*", token):  # httpx would refuse the header, and quote it.
            raise ClientError.of("unauthorized", "The token has a space, or a character that no token has.")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=base, headers=headers, timeout=TIMEOUT)
        self._has_answered = False

    def close(self) -> None:
        self._http.close()

    def persist(self, attempt: Callable[[], Result], patience: float) -> Result:
        """Repeats `attempt` for up to `patience` seconds from its first failure, which may come late in an upload."""
        first_failure: float | None = None

        def is_hopeless(state: RetryCallState) -> bool:
            nonlocal first_failure
            first_failure = first_failure or time.monotonic()
            if self._has_answered or _failure(state).is_answer:
                return time.monotonic() + state.upcoming_sleep > first_failure + patience
            return (state.seconds_since_start or 0) + state.upcoming_sleep > min(patience, _FIRST_CONTACT_SECONDS)

        def announce(state: RetryCallState) -> None:
            if self._has_answered or _failure(state).is_answer:
                log.warning("Trying again in %.1f s. %s", state.upcoming_sleep, _failure(state).error)

        retrying = Retrying(
            retry=retry_if_exception_type(Passing),
            wait=lambda state: _failure(state).retry_after + _BACKOFF(state),
            stop=is_hopeless,
            before_sleep=announce,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except Passing as failure:
            raise failure.error from None

    @contextmanager
    def request(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """One attempt, for `persist` to make. Only a success is yielded, or a 404 to HEAD."""
        try:
            with self._http.stream(method, path, **options) as response:
                self._has_answered |= response.headers.get("content-type", "").endswith("json")
                if not (response.is_success or (method, response.status_code) == ("HEAD", 404)):
                    raise self._refusal(response)
                yield response
        except httpx.RequestError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            detail = f"Cannot reach {self.where}: {cause}. Is `kiln serve` running there?"
            raise Passing(ClientError.of("unavailable", detail)) from None

    def read(self, answer: type[Answer], response: httpx.Response) -> Answer:
        try:
            return answer.model_validate_json(response.read())
        except ValidationError:
            detail = f"{self._answered(response)}, and not as Tensorkiln does. Check the URL."
            raise ClientError.of("unavailable", detail) from None

    def _refusal(self, response: httpx.Response) -> ClientError | Passing:
        try:
            error = ClientError(self.read(Problem, response))
        except ClientError:
            if response.status_code not in _BARE_STATUSES:
                raise
            code, advice = _BARE_STATUSES[response.status_code]
            error = ClientError.of(code, f"{self._answered(response)}. {advice}", status=response.status_code)
        if response.status_code not in _PASSING:
            return error
        seconds = response.headers.get("retry-after", "")  # Only a proxy would give a date, and backing off will do.
        return Passing(error, retry_after=float(seconds) if seconds.isdecimal() else 0, is_answer=True)

    def _answered(self, response: httpx.Response) -> str:
        return f"{self.where} answered {response.status_code} {response.reason_phrase}"


def _failure(state: RetryCallState) -> Passing:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, Passing)
    return failure
