"""Prints results on stdout and progress and errors on stderr, and chooses the exit code."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from compiler.errors import NO_ROOM, DiskFull, GateFailed, InvalidSpec, KilnError, VerificationFailed
from tensorkiln_client import ClientError
from workers.errors import InvalidRequest, InvalidSettings, Unavailable

AsJson = Annotated[bool, typer.Option("--json", help="Print the result, or the problem, as JSON.")]
OnProgress = Callable[[str, float], None]

# An error whose code is not listed here exits with 1.
_EXIT_CODES = {
    InvalidRequest.code: 2,
    InvalidSettings.code: 2,
    InvalidSpec.code: 2,
    "unauthorized": 2,
    "forbidden": 2,
    "damaged_bundle": 3,
    VerificationFailed.code: 3,
    GateFailed.code: 3,
    Unavailable.code: 4,
    DiskFull.code: 4,
    "too_many_jobs": 4,
    "storage_full": 4,
}


@contextmanager
def reporting_errors(as_json: bool = False) -> Iterator[None]:
    """Prints an error that the block raises, and exits with the error's exit code."""
    try:
        yield
    except (KilnError, ClientError) as error:
        problem = problem_of(error)
        note(f"error: {problem['title']} ({problem['code']}).\n{problem['detail']}")
        if as_json:
            print_json(problem)
        raise typer.Exit(_EXIT_CODES.get(problem["code"], 1)) from None


@contextmanager
def saving(what: str, place: Path) -> Iterator[None]:
    """Turns an `OSError` of the block into an error that says what could not be saved, and where."""
    try:
        yield
    except OSError as error:
        kind = DiskFull if error.errno in NO_ROOM else InvalidRequest
        raise kind(f"{what} cannot be put in {str(place)!r}: {error.strerror}.") from None


def problem_of(error: KilnError | ClientError) -> dict[str, Any]:
    return error.problem() if isinstance(error, KilnError) else error.problem.model_dump()


@contextmanager
def showing_progress() -> Iterator[OnProgress]:
    """Yields a callback that shows progress: as a bar on a terminal, or else as a line for each stage and tenth."""
    if sys.stderr.isatty():
        columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=1)
            yield lambda stage, done: bar.update(task, description=stage, completed=done)
        return
    last: tuple[str, int] | None = None

    def print_stage(stage: str, done: float) -> None:
        nonlocal last
        if (step := (stage, int(done * 10))) != last:
            note(f"[{done:4.0%}] {stage}")
        last = step

    yield print_stage


def note(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(rows: Iterable[Sequence[str]]) -> None:
    """Prints rows in aligned columns. No line is wrapped or cut, so that each can be searched and copied."""
    for line in aligned(rows):
        print(line)


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells]


def printable(text: str) -> str:
    """Escapes unprintable characters, so that a name from a model can neither steer the terminal nor start a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
