"""Runs another project's native code in a fork, where its crash is not ours. A fork needs nothing imported again."""

import faulthandler
import os
import pickle
import signal
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

T = TypeVar("T")


class Crashed(Exception):
    """The fork ended before its work did."""


def forked(produce: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Gives what `produce` gives, and raises what it raises."""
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
            pass  # It is ending already, and so keeps its own status.
        finally:
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGKILL:  # So the kernel ends a process that takes too much.
        raise MemoryError
    raise Crashed(f"It crashed with {signal.Signals(-status).name if status < 0 else f'status {status}'}.")


def in_fork(work: Callable[[], T]) -> T:
    (result,) = forked(lambda: iter([work()]))
    return result


def _serve(produce: Callable[[], Iterator[Any]], pipe: IO[bytes]) -> None:
    def send(reply: object) -> None:
        pickle.dump(reply, pipe, pickle.HIGHEST_PROTOCOL)
        pipe.flush()

    faulthandler.disable()
    try:
        for item in produce():
            send(item)
        send(StopIteration())
    except Exception as error:
        send(error)
