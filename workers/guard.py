"""Runs a command so that neither it nor its children outlive their limits, their worker or their job.

    worker --stdin--> guard --> command --> C compiler, ...
                      \\________ one process group ________/

The guard is this file, run as a script. It leads the group, and kills the whole of it, itself included, when the
command exits, the deadline passes, the group takes too much memory or its stdin closes. The kernel closes that pipe
however the worker dies. The guard is a process of its own because a thread could be starved by a command that is stuck
in native code, and because a frozen worker must not lift the limits.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_TIMED_OUT, _TOO_LARGE = "timed-out", "too-large"
_POLL_SECONDS = 0.05


class Guarded:
    """The worker's side of a guard."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def wait(self, seconds: float) -> int | None:
        """The command's exit code, negative for a signal, or None if it is still running after `seconds`.

        Raises `TimeoutError` or `MemoryError` if it was ended for passing a limit.
        """
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        assert self._process.stdout is not None
        verdict = self._process.stdout.read().strip()
        if verdict in (_TIMED_OUT, _TOO_LARGE):
            raise TimeoutError if verdict == _TIMED_OUT else MemoryError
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
    def end_with_the_worker() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.killpg(0, signal.SIGKILL)

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # Should the machine run out first, the kernel picks this group and not the worker.
            Path("/proc/self/oom_score_adj").write_text("1000")
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        threading.Thread(target=end_with_the_worker, daemon=True).start()
        print(_verdict(process, time.monotonic() + seconds, memory_bytes), flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def _verdict(process: subprocess.Popen[bytes], deadline: float, memory_bytes: int) -> int | str:
    """Waits for the command, and returns its exit code or the name of the limit that it has passed."""
    while time.monotonic() < deadline:
        if _memory_of_the_group() > memory_bytes:
            return _TOO_LARGE
        with suppress(subprocess.TimeoutExpired):
            return process.wait(_POLL_SECONDS)
    return _TIMED_OUT


def _memory_of_the_group() -> int:
    """Returns the bytes that the group's processes hold and the kernel cannot reclaim. Mapped files do not count.

    An rlimit would hold for each process alone, and native code that meets one dies without saying why."""
    kib, group = 0, os.getpgrp()
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError):  # The process has just exited.
            if os.getpgid(int(pid)) == group:
                lines = Path("/proc", pid, "status").read_bytes().splitlines()
                kib += sum(int(it.split()[1]) for it in lines if it.startswith((b"RssAnon", b"RssShmem", b"VmSwap")))
    return kib << 10


if __name__ == "__main__":
    _guard(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
