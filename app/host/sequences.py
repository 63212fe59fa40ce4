"""Keeps a session of a bundle with state for each sequence that a client has begun and not ended."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from app.host.limits import Limits, LostOutputs, Refusal, TooLarge
from app.host.messages import Parameters


@dataclass
class _Sequence:
    session: Any = None
    """This is None until a run has succeeded. A session is freed with its last reference."""
    idle_since: float | None = None
    """This is None during a request."""


class Sequences:
    def __init__(self, new_session: Callable[[], Any], limits: Limits) -> None:
        self._new_session = new_session
        self._limits = limits
        self._open: dict[int | str, _Sequence] = {}
        self._lock = threading.Lock()

    @contextmanager
    def session(self, asked: Parameters) -> Iterator[Any]:
        """Lends the sequence's session for one run. If that fails, the sequence stays as it was."""
        sequence = self._claim(asked)
        try:
            session = self._new_session() if asked.sequence_start else sequence.session
            yield session
            sequence.session = None if asked.sequence_end else session
        except LostOutputs as error:
            sequence.session = None
            raise TooLarge(f"{error} This has ended the sequence.") from None
        finally:
            with self._lock:
                sequence.idle_since = time.monotonic()
                if sequence.session is None:
                    del self._open[asked.sequence_id]

    def _claim(self, asked: Parameters) -> _Sequence:
        id, limits = asked.sequence_id, self._limits
        with self._lock:
            oldest = time.monotonic() - limits.timeout_seconds
            self._open = {key: it for key, it in self._open.items() if it.idle_since is None or it.idle_since > oldest}
            if sequence := self._open.get(id):
                if sequence.idle_since is None:
                    message = f"The sequence {id!r} is in another request. Wait for each answer before the next step."
                    raise Refusal(message, HTTPStatus.CONFLICT)
                sequence.idle_since = None
                return sequence
            if not asked.sequence_start:
                raise Refusal(
                    f"There is no sequence {id!r}. It has ended, or was idle for {limits.timeout_seconds:g} seconds, "
                    "or its first request lacked `sequence_start`."
                )
            if len(self._open) >= limits.sequences:
                message = f"{limits.sequences} sequences are open, which is the server's --max-sequences."
                raise Refusal(f"{message} End one with `sequence_end`.", HTTPStatus.TOO_MANY_REQUESTS)
            return self._open.setdefault(id, _Sequence())
