"""Shows the calls that a bundle really makes of OpenCL, by putting `opencl_log.c` between the two.

    with logged(bundle) as (model, log):
        loading = log.take()
        model.run(None, feeds)
        assert copies(log.take()) == [("in", 64), ("out", 16)]

It also makes the device as late as OpenCL allows: nothing that is queued starts before the host waits. So a host that
reads too early, or reuses memory too early, gets wrong answers every time.
"""

import ctypes
import os
import re
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

from compiler.bundle.toolchain import RUNTIME, compile_baseline, link_library
from compiler.target import probe_host
from compiler.verify.running.in_child import load_in_child

LIBRARY = "libOpenCL.so.1"

_WAYS = {"clEnqueueWriteBuffer": "in", "clEnqueueReadBuffer": "out"}


class Call(NamedTuple):
    """`args` are the first five. One that is narrower than a pointer may have rubbish in its high bits."""

    name: str
    args: tuple[int, ...]


class Log:
    """A process that is started with `env` is logged.

    `fail` is a function that returns a status, how many of its calls succeed before one fails, and that one's error.
    `pretend` is a property of the platform's last device, and the 64 bits that it is said to be."""

    def __init__(self, folder, fail=(), pretend=()):
        (folder / LIBRARY).write_bytes(_library())
        self._path, self._position = folder / "calls", 0
        self._path.touch()
        self.env = {
            **os.environ,
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
            "OPENCL_LOG_REAL": _real_path(),
            "OPENCL_LOG_FILE": str(self._path),
            "OPENCL_LOG_FAIL": " ".join(map(str, fail)),
            "OPENCL_LOG_PRETEND": " ".join(map(str, pretend)),
        }

    def take(self):
        """The calls since the last time."""
        text = self._path.read_text()[self._position :]
        self._position += len(text)
        return [Call(name, tuple(map(int, args))) for name, *args in map(str.split, text.splitlines())]


@contextmanager
def logged(bundle, **options):
    """The bundle, loaded in a process of its own, and that process's `Log`."""
    with TemporaryDirectory() as folder:
        log = Log(Path(folder), **options)
        with mock.patch.dict(os.environ, log.env), load_in_child(bundle) as model:
            yield model, log


def copies(calls):
    """The way and the bytes of each copy of a tensor in a run. The fault word, at offset 0, is none."""
    return [(_WAYS[name], args[4]) for name, args in calls if name in _WAYS and args[3] != 0]


def reported_copies(placement):
    """The same of a placement. They hold at typical sizes."""
    return [("in" if copy.source == "cpu" else "out", copy.bytes) for copy in placement.copies]


def count(calls, prefix):
    return sum(call.name.startswith(prefix) for call in calls)


@cache
def _library():
    with TemporaryDirectory() as temporary:
        folder, host = Path(temporary), probe_host()
        made = compile_baseline(Path(__file__).with_suffix(".c"), host, folder / "log.o", headers=RUNTIME)
        link_library([made], host, folder / "log.so", uses_dlopen=True)
        return (folder / "log.so").read_bytes()


@cache
def _real_path():
    ctypes.CDLL(LIBRARY)
    return re.search(r"/.*/libOpenCL\.so.*", Path("/proc/self/maps").read_text())[0]
