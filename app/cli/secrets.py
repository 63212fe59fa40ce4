"""Keeps the caller's variables, and with them its tokens and keys, from a bundle's code.

Deleting a variable would not do. It would stay in the process's memory and in its entry under /proc, where a library
in the process, or a child of it, can read it. So the process replaces itself with one that never had the variable.
"""

import os
import sys

import typer

from workers.isolation import child_environment

OWN_PROCESS = object()
"""The context's `obj` if the process is the `kiln` command. Another program that calls a command is not replaced."""

# These are passed on besides what a worker passes to a compile. They serve the terminal and the interpreter.
_PASSED = (
    *("TMPDIR", "TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR"),
    *("PYTHONIOENCODING", "PYTHONUNBUFFERED", "PYTHONWARNINGS", "LD_PRELOAD"),
)

# This variable holds the id of the process that has replaced itself. The id survives exec, and a child has another.
_REPLACED = "KILN_REPLACED_PROCESS"


def shed_secrets(context: typer.Context) -> None:
    """Restarts the command without the caller's variables. Call this before anything is read or written."""
    process = str(os.getpid())
    if context.obj is OWN_PROCESS and os.environ.get(_REPLACED) != process:
        named = os.environ.get("KILN_PASS_ENV", "").replace(",", " ").split()
        environment = child_environment([*_PASSED, *named]) | {_REPLACED: process}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
