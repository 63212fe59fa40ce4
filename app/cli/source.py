"""Loads the placement and any benchmark that a command's argument names, from a folder, a file or a job."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from app.cli.documents import parse_report, read_file
from compiler.spec import Benchmark, Placement
from tensorkiln_client import Client, ClientError
from workers.archive import BENCHMARK, PLACEMENT
from workers.errors import InvalidRequest, NoResult, NotFound

Server = Annotated[str, typer.Option(metavar="URL", help="The service to ask about a job.")]

_JOB_ID = re.compile("[0-9a-f]{16}")
_PLACEMENT_FILE = re.compile(r"(?P<prefix>(.+\.)?)placement(\.x86-64[\w+.-]*)?\.json")


@dataclass(frozen=True)
class Source:
    """`content` is the bytes of the `placement`, and `folder` is where its bundle would be."""

    name: str
    content: bytes
    placement: Placement
    folder: Path | None
    benchmark: Benchmark | None


def open_source(argument: str, server: str) -> Source:
    """Loads a placement.

    The service is asked only about an argument that looks like a job's id, so that a mistyped folder is reported as a
    missing folder.
    """
    path = Path(argument)
    file: Path | None
    if argument and os.path.lexists(path):
        file = path / PLACEMENT if os.path.isdir(path) else path  # noqa: PTH112  (Path.is_dir can raise.)
        name, content = repr(str(file)), read_file(file)
        measured = _read_benchmark(file)
    elif _JOB_ID.fullmatch(argument):
        name, file, (content, measured) = f"job {argument}", None, _fetch(argument, server)
    else:
        raise InvalidRequest(
            f"There is no folder or file {argument!r}, and it is not a job's id, which is 16 hexadecimal digits."
        )
    placement = parse_report(Placement, content, f"The placement in {name}")
    benchmark = None if measured is None else parse_report(Benchmark, measured, f"The benchmark that goes with {name}")
    folder = file.parent if file and file.name in (PLACEMENT, f"placement.{placement.level}.json") else None
    return Source(name, content, placement, folder, benchmark)


def _read_benchmark(placement: Path) -> bytes | None:
    """Reads the benchmark beside a placement, if there is one. `NAME.placement.json` has `NAME.benchmark.json`."""
    named = _PLACEMENT_FILE.fullmatch(placement.name)
    path = placement.with_name(named["prefix"] + BENCHMARK) if named else None
    return read_file(path) if path and os.path.lexists(path) else None


def _fetch(id: str, server: str) -> tuple[bytes, bytes | None]:
    """Returns the job's placement, and its benchmark if it has one."""
    with Client(server) as client:
        try:
            placement, job = client.placement(id), client.job(id)
            return placement, client.read(job, BENCHMARK) if BENCHMARK in (it.name for it in job.artifacts) else None
        except ClientError as error:
            if error.code in (NotFound.code, NoResult.code):
                raise InvalidRequest(str(error)) from None
            raise
