"""The `kiln` command. A subcommand's module is imported only when it is asked for, so that each starts quickly.

`kiln --help` imports them all, on any system. So what is heavy, or what only Linux has, is imported where it is used.
"""

import os
import sys
from collections import UserDict
from contextlib import suppress
from io import TextIOWrapper
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from app.cli.secrets import OWN_PROCESS

# Each is a function or a `Typer` in this package, and the help lists them in this order.
_COMMANDS = {
    "compile": "compile:compile",
    "explain": "explain:explain",
    "diff": "diff:diff",
    "run": "run:run",
    "generate": "generate:generate",
    "verify": "verify:verify",
    "package": "package:package",
    "host": "host:host",
    "serve": "service:serve",
    "worker": "service:worker",
    "targets": "targets:targets",
    "probe": "targets:probe",
    "jobs": "jobs:jobs",
    "token": "tokens:token",
}


class _LazyCommands(UserDict[str, Any]):
    """Holds where each subcommand is defined, and returns the subcommand itself."""

    def __getitem__(self, name: str) -> Any:
        definition, holder = resolve_name(f"{__name__}.{self.data[name]}"), typer.Typer(rich_markup_mode=None)
        if isinstance(definition, typer.Typer):
            holder.add_typer(definition, name=name)
        else:
            holder.command(name)(definition)
        return typer.main.get_group(holder).commands[name]


class _LazyGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _LazyCommands(_COMMANDS)


kiln = typer.Typer(
    cls=_LazyGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tensorkiln {version('tensorkiln')}")
        raise typer.Exit


@kiln.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile ONNX models into small, verified native libraries."""


def _allow_many_open_files() -> None:
    """A model may keep each of a thousand tensors in a file of its own, and the API holds a form's files all open."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS refuses the ceiling that it reports.
        import resource

        _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))


def _allow_any_text() -> None:
    """A model's names may have any letters, but Windows writes to a file or a pipe in a code page that has few."""
    is_code_page = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if is_code_page else None, errors="backslashreplace")


def main() -> None:
    _allow_many_open_files()
    _allow_any_text()
    # On Windows, Typer would otherwise expand wildcards and variables in every argument, even in a prompt or a label.
    kiln(obj=OWN_PROCESS, windows_expand_args=False)
