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

_LAST_WORDS = 1000  # An error quotes this many bytes from the end of what the child printed.


class ModelInChild:
    """A proxy with the methods of `Model` that verification calls. It raises what they raise in the child."""

    def __init__(self, process: subprocess.Popen[bytes], printed: IO[bytes]) -> None:
        self._process, self._printed = process, printed
        self._devices: dict[str, str] = self._reply()
        self._device_types: dict[str, str] = self._reply()

    def get_devices(self) -> dict[str, str]:
        return self._devices

    def get_device_types(self) -> dict[str, str]:
        return self._device_types

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        return list(self._call("run", output_names, dict(feeds)))

    def profile(self, feeds: Mapping[str, Any], runs: int) -> dict[str, Any]:
        return dict(self._call("profile", dict(feeds), runs))

    def _call(self, method: str, *arguments: object) -> Any:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            send((method, *arguments), self._process.stdin)
        return self._reply()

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
    """Waits for a `child` that has stopped answering, and says how it ended and what it printed last."""
    status = process.wait()
    printed.seek(0)
    words = printed.read()[-_LAST_WORDS:].decode(errors="replace").strip()
    cause = f"signal {-status}" if status < 0 else f"status {status}"
    return f"The process that held the library ended with {cause}{hint}. {words}".strip()


@contextmanager
def child(command: Sequence[str]) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """Starts a process with pipes for requests and replies, and yields it with the file that holds its stderr."""
    with TemporaryFile() as printed:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=printed)
        try:
            yield process, printed
        finally:
            process.kill()
            with suppress(BrokenPipeError), process:  # Leaving this block closes the pipes, and waits for the process.
                pass


def send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _serve(model_py: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A driver's printing goes to stderr, where it cannot be taken for a reply.
    try:
        model = runpy.run_path(model_py)["Model"]()
    except Exception as error:
        send(error, replies)
        return
    send(model.get_devices(), replies)
    send(model.get_device_types(), replies)
    while True:  # The loop ends when the process is killed or the pipe closes.
        method, *arguments = pickle.load(sys.stdin.buffer)
        try:
            send(getattr(model, method)(*arguments), replies)
        except Exception as error:
            send(error, replies)


if __name__ == "__main__":
    _serve(sys.argv[1])
