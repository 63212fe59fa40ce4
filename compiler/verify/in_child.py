"""Runs a bundle in a process of its own, which is this file as a script.

A driver starts threads, installs signal handlers, may end the process, and is of no use to its forks afterwards. The
compiler is a library, so it opens none itself.
"""

import os
import pickle
import runpy
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

_LAST_WORDS = 1000


class ModelInChild:
    """Has the methods of `Model` that verification calls, and raises what they raise."""

    def __init__(self, process: subprocess.Popen[bytes], printed: IO[bytes]) -> None:
        self._process, self._printed = process, printed
        self._devices: dict[str, str] = self._reply()
        self._device_types: dict[str, str] = self._reply()

    def get_devices(self) -> dict[str, str]:
        return self._devices

    def get_device_types(self) -> dict[str, str]:
        return self._device_types

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            _send((output_names, dict(feeds)), self._process.stdin)
        return list(self._reply())

    def _reply(self) -> Any:
        assert self._process.stdout
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            cause = last_words(self._process, self._printed, ", as a driver may if it is refused memory")
            raise RuntimeError(cause) from None
        if isinstance(reply, Exception):
            raise reply
        return reply


@contextmanager
def load_in_child(bundle: Path) -> Iterator[ModelInChild]:
    quiet = "-Wignore::RuntimeWarning"  # The warning that a device is a CPU would pass for the cause of a crash.
    with child([sys.executable, "-P", quiet, __file__, str(bundle / "model.py")]) as (process, printed):
        yield ModelInChild(process, printed)


def last_words(process: subprocess.Popen[bytes], printed: IO[bytes], hint: str = "") -> str:
    """Of a `child` that has stopped answering."""
    status = process.wait()
    printed.seek(0)
    words = printed.read()[-_LAST_WORDS:].decode(errors="replace").strip()
    cause = f"signal {-status}" if status < 0 else f"status {status}"
    return f"The process that held the library ended with {cause}{hint}. {words}".strip()


@contextmanager
def child(command: Sequence[str]) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """A process that is spoken to through pipes, and the file that holds what it prints."""
    with TemporaryFile() as printed:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=printed)
        try:
            yield process, printed
        finally:
            process.kill()
            with suppress(BrokenPipeError), process:  # Leaving it closes the pipes, and waits.
                pass


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _serve(model_py: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a driver prints is no reply.
    try:
        model = runpy.run_path(model_py)["Model"]()
    except Exception as error:
        _send(error, replies)
        return
    _send(model.get_devices(), replies)
    _send(model.get_device_types(), replies)
    while True:  # Until it is killed, or the pipe closes.
        request = pickle.load(sys.stdin.buffer)
        try:
            _send(model.run(*request), replies)
        except Exception as error:
            _send(error, replies)


if __name__ == "__main__":
    _serve(sys.argv[1])
