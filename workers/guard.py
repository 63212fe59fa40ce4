"""Runs a command so that neither it nor its children outlive their limits, their worker or their job.

    worker --stdin--> guard --> command --> C compiler, ...
                      \\________ one process group ________/

The guard is this file, run as a script. It leads the group, and kills the whole of it, itself included, when the
command exits, the deadline passes or its stdin closes. The kernel closes that pipe however the worker dies. The guard
is a process of its own because a thread could be starved by a command that is stuck in native code.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_TIMED_OUT = "timed-out"


class Guarded:
    """The worker's side of a guard."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def wait(self, seconds: float) -> int | None:
        """The command's exit code, negative for a signal, or None if it is still running after `seconds`.

        Raises `TimeoutError` if it was ended for passing its deadline.
        """
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        assert self._process.stdout is not None
        verdict = self._process.stdout.read().strip()
        if verdict == _TIMED_OUT:
            raise TimeoutError
        return int(verdict) if verdict else self._process.returncode


@contextmanager
def guarded(
    command: Sequence[str], *, seconds: float, memory_bytes: int, output: Path, env: Mapping[str, str]
) -> Iterator[Guarded]:
    """Starts `command`, with all that it prints going to `output`. Leaving the block ends its whole group."""
    guard = [sys.executable, "-I", "-S", __file__, str(seconds), str(memory_bytes), *command]
    pipe = subprocess.PIPE
    with (
        output.open("wb") as file,
        subprocess.Popen(guard, stdin=pipe, stdout=pipe, stderr=file, env=env, text=True, start_new_session=True) as it,
    ):
        try:
            yield Guarded(it)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(it.pid, signal.SIGKILL)


def _guard(seconds: float, memory_bytes: int, command: list[str]) -> None:
    def limit() -> None:
        # RLIMIT_DATA counts the heap and private mappings, so weights that are mapped read-only are free.
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        allowed = memory_bytes if most == resource.RLIM_INFINITY else min(memory_bytes, most)
        resource.setrlimit(resource.RLIMIT_DATA, (allowed, allowed))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def end_with_the_worker() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.killpg(0, signal.SIGKILL)

    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, preexec_fn=limit)
    try:
        threading.Thread(target=end_with_the_worker, daemon=True).start()
        print(process.wait(seconds), flush=True)
    except subprocess.TimeoutExpired:
        print(_TIMED_OUT, flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _guard(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
