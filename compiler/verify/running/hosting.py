"""Keeps an object in a fresh Python process, which is this file as a script, and calls its methods there."""

import os
import pickle
import runpy
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from tensorkiln_launcher import python_command

_LAST_WORDS = 1000  # An error quotes this many bytes from the end of what the child printed.


@dataclass(frozen=True)
class Hosted:
    _process: subprocess.Popen[bytes]
    _printed: IO[bytes]

    def call(self, method: str, *arguments: object) -> Any:
        """Returns what the method returns, or raises what it raises. Raises `RuntimeError` if the process dies."""
        return self._ask((method, arguments))

    def _ask(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            send(request, self._process.stdin)
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            cause = last_words(self._process, self._printed, ", as a driver may if it is refused memory")
            raise RuntimeError(cause) from None
        if isinstance(reply, Exception):
            raise reply
        return reply


@contextmanager
def hosted(file: Path | str, name: str, *arguments: object) -> Iterator[Hosted]:
    """Makes an object of the class `name` in `file`, in a process that ends with the block. Arguments are pickled."""
    with child(python_command(__file__)) as (process, printed):
        (proxy := Hosted(process, printed))._ask((str(file), name, arguments))
        yield proxy


def last_words(process: subprocess.Popen[bytes], printed: IO[bytes], hint: str = "") -> str:
    """Waits for a `child` that has stopped answering, and says how it ended and what it printed last."""
    status = process.wait()
    printed.seek(0)
    words = printed.read()[-_LAST_WORDS:].decode(errors="replace").strip()
    cause = f"signal {-status}" if status < 0 else f"status {status}"
    return f"The process that held the library ended with {cause}{hint}. {words}".strip()


@contextmanager
def child(
    command: Sequence[str], env: Mapping[str, str] | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """Starts a process with pipes for requests and replies, and yields it with the file that holds its stderr."""
    with TemporaryFile() as printed:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=printed, env=env)
        try:
            yield process, printed
        finally:
            process.kill()
            with suppress(BrokenPipeError), process:  # Leaving this block closes the pipes, and waits for the process.
                pass


def send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _serve() -> None:
    """The child's side. It ends when the process is killed or the pipe closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A driver's printing goes to stderr, where it cannot be taken for a reply.
    # The warning that a device is a CPU would pass for the cause of a crash.
    warnings.simplefilter("ignore", RuntimeWarning)
    try:
        file, name, arguments = pickle.load(sys.stdin.buffer)
        target = runpy.run_path(file)[name](*arguments)
    except Exception as error:
        send(error, replies)
        return
    send(None, replies)
    while True:
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            send(getattr(target, method)(*arguments), replies)
        except Exception as error:
            send(error, replies)


if __name__ == "__main__":
    _serve()
