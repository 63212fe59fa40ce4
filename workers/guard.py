"""Runs a Python module so that neither it nor its children outlive their limits, their worker or their job.

    worker --socket--> guard --> module --> C compiler, ...
                       \\________ one process group ______/

The guard is forked by the fork server. It leads the group, and kills the whole of it, itself included, when the module
exits, the deadline passes, the group takes too much memory or the socket closes. The kernel closes that socket however
the worker dies. The guard is a process of its own because a thread could be starved by a module that is stuck in native
code, and because a frozen worker must not lift the limits.
"""

import os
import resource
import runpy
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

_TIMED_OUT, _TOO_LARGE = "timed-out", "too-large"
_POLL_SECONDS = 0.05
_ENDING_SECONDS = 5


@dataclass(frozen=True)
class Command:
    """What `python -m MODULE ARGUMENTS` would run, with its limits."""

    module: str
    arguments: Sequence[str]
    seconds: float
    memory_bytes: int


class Guarded:
    """The worker's side of a guard."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel

    def wait(self, seconds: float) -> int | None:
        """The module's exit code, negative for a signal, or None if it is still running after `seconds`.

        Raises `TimeoutError` or `MemoryError` if it was ended for passing a limit.
        """
        self._channel.settimeout(seconds)
        try:
            verdict = self._channel.recv(64).decode()
        except (TimeoutError, BlockingIOError):
            return None
        if verdict in (_TIMED_OUT, _TOO_LARGE):
            raise TimeoutError if verdict == _TIMED_OUT else MemoryError
        return int(verdict) if verdict else -signal.SIGKILL  # The guard itself was killed.

    def end(self) -> None:
        """Has the guard kill its group, and waits until it has."""
        self._channel.settimeout(_ENDING_SECONDS)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
            while self._channel.recv(64):
                pass


def guard(command: Command, channel: socket.socket, output: int) -> NoReturn:
    """Turns this process, which must be a fresh fork, into the command's guard. Its printing goes to `output`."""
    os.setsid()

    def end(verdict: int | str) -> None:
        with suppress(OSError):
            channel.send(str(verdict).encode())
        os.killpg(0, signal.SIGKILL)

    try:
        for standard in (1, 2):
            os.dup2(output, standard)
        os.close(output)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # Should the machine run out first, the kernel picks this group and not the worker.
            Path("/proc/self/oom_score_adj").write_text("1000")
        if not (child := os.fork()):
            channel.close()
            _run(command)
        threading.Thread(target=lambda: end(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))).start()
        deadline, worker = time.monotonic() + command.seconds, select.poll()
        worker.register(channel, select.POLLIN)
        while not worker.poll(1000 * _POLL_SECONDS):
            if time.monotonic() >= deadline:
                end(_TIMED_OUT)
            if _memory_of_the_group() > command.memory_bytes:
                end(_TOO_LARGE)
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)
    raise AssertionError("The guard has outlived its group.")


def _run(command: Command) -> NoReturn:
    """Runs the module, and exits as Python would, but without returning into the code that forked it."""
    code = 1
    try:
        sys.argv = [command.module, *command.arguments]
        runpy.run_module(command.module, run_name="__main__")
        code = 0
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _memory_of_the_group() -> int:
    """Returns the bytes that the guard's descendants hold and the kernel cannot reclaim. Mapped files do not count.

    An rlimit would hold for each process alone, and native code that meets one dies without saying why."""
    kib, group = 0, os.getpgrp()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        with suppress(OSError):  # The process has just exited.
            if pid != group and os.getpgid(pid) == group:
                lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
                kib += sum(int(it.split()[1]) for it in lines if it.startswith((b"RssAnon", b"RssShmem", b"VmSwap")))
    return kib << 10
