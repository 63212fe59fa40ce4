"""Keeps the caller's variables, and with them its tokens and keys, from a bundle's code.

Deleting a variable would not do. It would stay in the process's memory and in its entry under /proc, where a library
in the process, or a child of it, can read it. So the process replaces itself with one that never had the variable.
Windows cannot replace a process. There the command runs again as a child, and the first process waits for it.
"""

import ctypes
import os
import signal
import subprocess
import sys

import typer

from workers.isolation import child_environment

OWN_PROCESS = object()
"""The context's `obj` if the process is the `kiln` command. Another program that calls a command is not replaced."""

# These are passed on besides what a worker passes to a compile. They serve the terminal and the interpreter.
_PASSED = (
    *("TMPDIR", "TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR"),
    *("PYTHONIOENCODING", "PYTHONUNBUFFERED", "PYTHONWARNINGS", "LD_PRELOAD", "DYLD_*"),
)
# A program on Windows does not start, or does not find its folders and its CPU, without these.
_PASSED_ON_WINDOWS = (
    *("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "PATHEXT", "TEMP", "TMP"),
    *("USERPROFILE", "APPDATA", "LOCALAPPDATA", "PROCESSOR_*", "NUMBER_OF_PROCESSORS"),
)

# This variable tells the restarted command that it is that. The command removes it, so that no child inherits it.
_RESTARTED = "KILN_RESTARTED"


def shed_secrets(context: typer.Context) -> None:
    """Restarts the command without the caller's variables. Call this once, before anything is read or written."""
    if context.obj is not OWN_PROCESS or os.environ.pop(_RESTARTED, ""):
        return
    passed = [*_PASSED, *os.environ.get("KILN_PASS_ENV", "").replace(",", " ").split()]
    command, mark = [sys.executable, *sys.orig_argv[1:]], {_RESTARTED: "1"}
    if sys.platform == "win32":
        raise typer.Exit(_run_instead(command, child_environment([*passed, *_PASSED_ON_WINDOWS]) | mark))
    os.execve(sys.executable, command, child_environment(passed) | mark)


if sys.platform == "win32":
    _EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000

    def _run_instead(command: list[str], environment: dict[str, str]) -> int:
        """Runs a child that ends with this process however that ends, since both are in a job that only this holds."""
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        job, this_process = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), ctypes.c_void_p(-1)
        limits = (ctypes.c_uint64 * 18)(0, 0, _KILL_ON_CLOSE)  # The flags follow two limits on time.
        is_set = kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        if not (is_set and kernel.AssignProcessToJobObject(job, this_process)):
            raise ctypes.WinError(ctypes.get_last_error())
        signal.signal(signal.SIGINT, lambda number, frame: None)  # Ctrl-C reaches the child too, which answers it.
        return subprocess.call(command, env=environment)
