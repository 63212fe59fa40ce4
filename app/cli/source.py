"""Loads the placement that a command's argument names, from a folder, a file or a job."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from pydantic import BaseModel, ValidationError

from compiler.spec import Placement
from tensorkiln_client import Client, ClientError
from workers.archive import PLACEMENT
from workers.errors import InvalidRequest, NoResult, NotFound

Server = Annotated[str, typer.Option(metavar="URL", help="The service to ask about a job.")]
Report = TypeVar("Report", bound=BaseModel)

_JOB_ID = re.compile("[0-9a-f]{16}")


@dataclass(frozen=True)
class Source:
    """`content` is the bytes of the `placement`, and `folder` is where its bundle would be."""

    name: str
    content: bytes
    placement: Placement
    folder: Path | None


class _Format(BaseModel):
    format: int = 1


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
    elif _JOB_ID.fullmatch(argument):
        name, content, file = f"job {argument}", _fetch(argument, server), None
    else:
        raise InvalidRequest(
            f"There is no folder or file {argument!r}, and it is not a job's id, which is 16 hexadecimal digits."
        )
    what = f"The placement in {name}"
    if (version := parse(_Format, content, what).format) > 1:
        raise InvalidRequest(f"{what} has format {version}; this release reads format 1. Upgrade Tensorkiln.")
    placement = parse(Placement, content, what)
    folder = file.parent if file and file.name in (PLACEMENT, f"placement.{placement.level}.json") else None
    return Source(name, content, placement, folder)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"{str(path)!r} cannot be read: {error.strerror}.") from None


def parse(report: type[Report], content: bytes, what: str) -> Report:
    """Parses `content` as a `report`. `what` names the file in the error message."""
    try:
        return report.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        fault = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InvalidRequest(f"{what} is damaged, or is another kind of file. {fault}.") from None


def _fetch(job: str, server: str) -> bytes:
    with Client(server) as client:
        try:
            return client.placement(job)
        except ClientError as error:
            if error.code in (NotFound.code, NoResult.code):
                raise InvalidRequest(str(error)) from None
            raise
