"""The `kiln` command. Each subcommand imports its heavy modules when it runs, so that the others start quickly."""

import resource
from contextlib import suppress
from typing import Annotated

import typer

from app.cli import compile, diff, explain, generate, jobs, run, service, targets, tokens, verify
from app.cli.secrets import OWN_PROCESS
from compiler import __version__

kiln = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    *(compile.compile, explain.explain, diff.diff, run.run, generate.generate, verify.verify),
    *(service.serve, service.worker),
    *(targets.targets, targets.probe),
):
    kiln.command()(command)
kiln.add_typer(jobs.jobs)
kiln.add_typer(tokens.token)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tensorkiln {__version__}")
        raise typer.Exit


@kiln.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile ONNX models into small, verified native libraries."""


def main() -> None:
    # A model may keep each of a thousand tensors in a file of its own, and the API holds a form's files all open.
    with suppress(ValueError):  # macOS reports a ceiling that it then refuses.
        _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    kiln(obj=OWN_PROCESS)
