"""`kiln explain`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from app.cli.explain.explanation import explanation_of
from app.cli.explain.html import write_html
from app.cli.explain.nodes import nodes_matching, print_nodes
from app.cli.explain.profile import Profile, read_profile, recorded_profile, take_profile
from app.cli.explain.text import print_explanation
from app.cli.output import AsJson, print_json, reporting_errors
from app.cli.secrets import shed_secrets
from app.cli.source import Server, open_source
from compiler.spec import Placement
from tensorkiln_client import DEFAULT_URL
from workers.errors import InvalidRequest


def explain(
    context: typer.Context,
    what: Annotated[str, typer.Argument(metavar="DIR|JOB", help="A folder, a placement.json, or a job's id.")],
    everything: Annotated[bool, typer.Option("--all", help="Show every row, uncut, and not one screen.")] = False,
    node: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Show only the nodes with such a name or output, in full.")
    ] = None,
    time: Annotated[bool, typer.Option("--time", help="Run the bundle's selftest, and show measured times.")] = False,
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="For --time. [default: 1]")] = None,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show the times that `selftest --profile` wrote.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the web page's view, as one self-contained file.")
    ] = None,
    server: Server = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Show where a model's nodes were placed, and why."""
    if time and os.path.lexists(what):  # Anything else is a job, which is fetched with the token and cannot be timed.
        shed_secrets(context)
    with reporting_errors(as_json):
        if (node is not None) + time + (profile is not None) > 1:
            raise InvalidRequest("Give only one of --node, --time and --profile.")
        if threads is not None and not time:
            raise InvalidRequest("--threads has a meaning only with --time.")
        if html is not None and (node is not None or everything or as_json):
            raise InvalidRequest("--html writes all that there is to a file, and takes no --node, --all or --json.")
        source = open_source(what, server)
        if node is not None:
            _show_nodes(source.placement, node, as_json)
            return
        if time:
            measured: Profile | None = take_profile(source, threads or 1)
        else:
            measured = read_profile(profile, source) if profile else recorded_profile(source)
        if html is not None:
            write_html(what, source, server, measured, html)
            return

    explanation = explanation_of(source.placement, measured)
    if as_json:
        totals = source.placement.model_dump(include={"summary", "copies", "dims", "open_sizes"})
        print_json(totals | asdict(explanation) | {"benchmark": source.benchmark and source.benchmark.model_dump()})
    else:
        print_explanation(source.placement, explanation, source.benchmark, everything)


def _show_nodes(placement: Placement, glob: str, as_json: bool) -> None:
    nodes = nodes_matching(glob, placement)
    if as_json:
        print_json({"nodes": [node.model_dump() for node in nodes]})
    else:
        print_nodes(nodes, placement)
