"""One exception, whose `code` says what went wrong, whether the service found it or the client did."""

from typing import Any, Self

from tensorkiln_client.models import Problem

_TITLES = {
    "cancelled": "The job was cancelled",
    "damaged_bundle": "The bundle is damaged",
    "forbidden": "The request is not allowed",
    "invalid_request": "The request is not valid",
    "limit_exceeded": "A limit was exceeded",
    "no_result": "The job has no result",
    "unauthorized": "A valid token is needed",
    "unavailable": "The service is unavailable",
}


class ClientError(Exception):
    """A request was refused, a job did not succeed, the service is out of reach, or a bundle is damaged."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return self.problem.detail

    @property
    def code(self) -> str:
        return self.problem.code

    @classmethod
    def of(cls, code: str, detail: str, **data: Any) -> Self:
        """A problem that the client found for itself."""
        return cls(Problem(type=f"urn:tensorkiln:error:{code}", title=_TITLES[code], code=code, detail=detail, **data))
