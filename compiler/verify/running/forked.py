"""Runs third-party native code in a fork, so that its crash does not end the compiler. A fork imports nothing again."""

import faulthandler
import os
import pickle
import signal
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from compiler.verify.running.hosting import send

T = TypeVar("T")


class Crashed(Exception):
    """The fork ended before its work did."""


def forked(produce: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Runs `produce` in a fork, yields its items, and raises its exception. Raises `Crashed` if the fork dies."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as replies:
        with os.fdopen(writing, "wb") as pipe:
            if not (child := os.fork()):
                try:
                    replies.close()
                    _serve(produce, pipe)
                finally:
                    os._exit(0)
        try:
            while not isinstance(reply := pickle.load(replies), StopIteration):
                if isinstance(reply, Exception):
                    raise reply
                yield reply
            return
        except (EOFError, pickle.UnpicklingError):
            pass  # The child is already exiting, so the kill below does not change its status.
        finally:
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGKILL:  # This is how the kernel ends a process that takes too much memory.
        raise MemoryError
    raise Crashed(f"It crashed with {signal.Signals(-status).name if status < 0 else f'status {status}'}.")


def in_fork(work: Callable[[], T]) -> T:
    (result,) = forked(lambda: iter([work()]))
    return result


def _serve(produce: Callable[[], Iterator[Any]], pipe: IO[bytes]) -> None:
    faulthandler.disable()
    try:
        for item in produce():
            send(item, pipe)
        send(StopIteration(), pipe)
    except Exception as error:
        send(error, pipe)
