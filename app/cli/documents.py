"""Reads the JSON files that a compile writes, with errors that name the file."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from workers.errors import InvalidRequest

Report = TypeVar("Report", bound=BaseModel)


class _Format(BaseModel):
    format: int = 1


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


def parse_report(report: type[Report], content: bytes, what: str) -> Report:
    """Works as `parse` does, but first refuses a newer format."""
    if (version := parse(_Format, content, what).format) > 1:
        raise InvalidRequest(f"{what} has format {version}; this release reads format 1. Upgrade Tensorkiln.")
    return parse(report, content, what)
