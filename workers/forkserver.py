"""Starts compiles warm: one process imports the compiler once, and is forked for each attempt.

    worker --request--> fork server --fork--> guard --fork--> module

The server is this file, run as a module. It has only the variables that a compile may see, and of a job it learns only
the paths, so a fork inherits nothing of another tenant's. A fork has one thread, whatever threads the imports started,
so it can still confine itself whole. `multiprocessing` has such a server too, but gives it the worker's environment,
and lets each fork ask it for further forks, which would not be confined.
"""

import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from tensorkiln_launcher import python_command
from workers.guard import Command, Guarded, guard

_MOST_REQUEST_BYTES = 1 << 16


class ForkServer:
    """The worker's side of the server. `modules` are imported ahead."""

    def __init__(self, modules: Sequence[str], env: Mapping[str, str]) -> None:
        self._modules, self._env = modules, env
        self._lock = threading.Lock()
        self._start()

    @contextmanager
    def guarded(self, command: Command, output: Path) -> Iterator[Guarded]:
        """Starts `command`, with all that it prints going to `output`. Leaving the block ends its whole group."""
        ours, theirs = _socket_pair()
        with ours:
            with theirs, output.open("wb") as file, self._lock:
                if self._process.poll() is not None:
                    self._requests.close()
                    self._start()
                socket.send_fds(
                    self._requests, [json.dumps(asdict(command)).encode()], [theirs.fileno(), file.fileno()]
                )
            process = Guarded(ours)
            try:
                yield process
            finally:
                process.end()

    def restart(self) -> None:
        """Imports the modules afresh, as after an upgrade. Commands that are running go on."""
        with self._lock:
            self.close()
            self._start()

    def close(self) -> None:
        """The server exits once it has forked what was asked, and its guards have ended."""
        self._requests.close()
        threading.Thread(target=self._process.wait, name="reaper", daemon=True).start()

    def _start(self) -> None:
        self._requests, theirs = _socket_pair()
        command, quiet = python_command("-m", __name__, *self._modules), subprocess.DEVNULL
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, env=self._env, start_new_session=True
            )


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _serve(modules: Sequence[str]) -> None:
    requests = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    for name in modules:
        with suppress(Exception):  # A fork then fails to import it too, and has a job to report that to.
            importlib.import_module(name)
    gc.freeze()  # The collector would otherwise make each fork copy the pages of all these objects.

    signal.signal(signal.SIGCHLD, lambda *_: _reap(os.WNOHANG))
    while (received := socket.recv_fds(requests, _MOST_REQUEST_BYTES, 2))[0]:
        request, (channel, output), *_ = received
        if not os.fork():
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                requests.close()
                importlib.invalidate_caches()  # A plug-in may have been installed since.
                guard(Command(**json.loads(request)), socket.socket(fileno=channel), output)
            finally:
                os._exit(1)
        os.close(channel)
        os.close(output)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _reap(0)


def _reap(flags: int) -> None:
    """Collects the guards that have ended. A guard that was killed or stopped cannot end its group, so this does."""
    with suppress(ChildProcessError):
        # With WNOWAIT the guard keeps its id, so no other group can have taken that.
        while found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOWAIT | flags):
            for kill in (os.killpg, os.kill):
                with suppress(ProcessLookupError):
                    kill(found.si_pid, signal.SIGKILL)
            os.waitpid(found.si_pid, 0)


if __name__ == "__main__":
    _serve(sys.argv[1:])
