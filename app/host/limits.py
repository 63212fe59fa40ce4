"""What the server spends on its clients at most, and how it refuses a request."""

from dataclasses import dataclass
from http import HTTPStatus


@dataclass(frozen=True)
class Limits:
    """`kiln host` has a flag for each, which says what it means."""

    threads: int
    concurrency: int
    request_bytes: int
    output_bytes: int
    memory_bytes: int | None
    pending_bytes: int
    sequences: int
    run_seconds: float
    timeout_seconds: float


@dataclass
class RunOptions:
    """As with onnxruntime's class of this name, another thread ends a run by setting `terminate`."""

    terminate: bool = False


class Refusal(Exception):
    """The client gets the message as `{"error": ...}`."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class TooLarge(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


class LostOutputs(TooLarge):
    """The run may have succeeded, and so moved its state on, but its outputs cannot be had."""
