"""Checks the folder of a bundle that a command is given. This needs none of the compiler."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel

from app.cli.documents import Report, parse, parse_report, read_file
from app.cli.output import note
from app.cli.replacement import JOURNAL
from compiler.errors import VerificationFailed
from tensorkiln_client import ClientError, check_bundle
from workers.archive import MANIFEST, PLACEMENT, VERIFICATION
from workers.errors import InvalidRequest

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle's folder.")]


class _Contents(BaseModel):
    format: int
    library: str = ""
    links: list[str] = []
    files: dict[str, Any]


class _Verdict(BaseModel):
    status: str
    reason: str | None = None


def read_checked(folder: Path, manifest: type[Report]) -> Report:
    """Returns the bundle's manifest, or raises `damaged_bundle` if the files in `folder` do not match it."""
    _check_is_bundle(folder)
    check_bundle(folder)
    content, what = read_file(folder / MANIFEST), f"The manifest in {str(folder)!r}"
    _check_no_unlisted_libraries(folder, parse_report(_Contents, content, what))
    return parse(manifest, content, what)


def check_verdict(folder: Path) -> None:
    """Refuses a bundle that failed its verification, and warns of one that is not known to have passed."""
    path = folder / VERIFICATION
    if not path.exists():
        note(f"warning: The bundle has no {VERIFICATION}, so it is not known to match its model.")
        return
    verdict = parse(_Verdict, read_file(path), repr(str(path)))
    if verdict.status == "failed":
        raise VerificationFailed(f"The bundle {str(folder)!r} failed its verification. {verdict.reason}")
    if verdict.status != "passed":
        note(f"warning: The bundle is not verified. {verdict.reason}")


def damaged(faults: Mapping[str, str]) -> ClientError:
    """Returns a `damaged_bundle` error. `faults` maps the name of each file to what is wrong with it."""
    lines = [f"{name!r} {fault}." for name, fault in faults.items()]
    return ClientError.of("damaged_bundle", "\n".join(lines), files=list(faults))


def _check_is_bundle(folder: Path) -> None:
    name = repr(str(folder))
    if not folder.is_dir():
        raise InvalidRequest(f"{name} is not a folder. Name the one that `kiln compile` wrote, or unpack bundle.tar.")
    if not (folder / MANIFEST).exists() and (folder / JOURNAL).exists():
        raise InvalidRequest(
            f"A compile is replacing the bundle in {name}, or was killed while it did. "
            "The next compile into that folder first puts the old bundle back."
        )
    if not (folder / MANIFEST).exists():
        plan = ", but only a placement, as after `plan_only` or a missed gate" if (folder / PLACEMENT).exists() else ""
        raise InvalidRequest(f"{name} holds no bundle: it has no {MANIFEST}{plan}.")


def _check_no_unlisted_libraries(folder: Path, manifest: _Contents) -> None:
    """Refuses libraries that the manifest does not list.

    The dynamic loader searches the folders of the `links` before the system's folders, so it could load any library
    that lies in them. Windows does so with the folder of the self-test.
    """
    searched = {Path(link).parent for link in manifest.links if link in manifest.files}
    found = {path.relative_to(folder).as_posix() for each in searched for path in (folder / each).rglob("*.so*")}
    if manifest.library.endswith(".dll"):
        found |= {path.name for path in folder.iterdir() if path.suffix.lower() == ".dll"}
    if unlisted := sorted(found.difference(manifest.files)):
        raise damaged(dict.fromkeys(unlisted, "is not in the manifest, and lies where the library would load it"))
