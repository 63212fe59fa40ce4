"""`kiln diff`."""

from dataclasses import asdict
from typing import Annotated

import typer

from app.cli.diff.difference import difference_of
from app.cli.diff.text import print_difference
from app.cli.output import AsJson, note, print_json, reporting_errors
from app.cli.source import Server, open_source
from tensorkiln_client import DEFAULT_URL


def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A folder, a placement.json, or a job's id.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Another.")],
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 3 on a fallback, more copies or a slowdown.")
    ] = False,
    server: Server = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Show what moved between two compiles, and how their measured speed differs."""
    with reporting_errors(as_json):
        sources = open_source(old, server), open_source(new, server)
        difference = difference_of(*sources)
    if as_json:
        print_json({name: part for name, part in asdict(difference).items() if part is not None})
    else:
        print_difference(difference, *sources)
    if fail_on_regression and difference.regressions:
        note(f"error: The compile has regressed. {' '.join(difference.regressions)}")
        raise typer.Exit(3)
