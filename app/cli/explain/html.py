"""`kiln explain --html`: the web page's view of a compile, as one file that asks for nothing else."""

import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, RootModel

from app import schemas, web
from app.cli.documents import parse, read_file
from app.cli.explain.profile import Profile
from app.cli.outcome import OUTCOME, SHOWN_SPEC_FIELDS, Outcome
from app.cli.source import Source
from tensorkiln_client import Client
from workers.archive import ACCURACY, MANIFEST, VERIFICATION
from workers.errors import InvalidRequest

_ENTRY = "report/saved.js"
_STYLES = ("common/common.css", "report/report.css")
_IMPORT = re.compile(r'^(import .* from )"(\..+)";$', re.MULTILINE)
_SHOWN = re.compile(rf"{re.escape(VERIFICATION)}|{re.escape(ACCURACY)}|src/(?!runtime/).*\.(c|cl|cu)")

_Report = RootModel[dict[str, Any] | None]


class _Manifest(BaseModel):
    name: str
    model: dict[str, str]
    target: dict[str, Any]


def write_html(what: str, source: Source, server: str, profile: Profile | None, path: Path) -> None:
    """Writes the page to `path`. `what` is the command's argument that named the `source`."""
    job, files = _from_disk(source.folder) if Path(what).exists() else _from_service(what, server)
    title, presets = Path(what).resolve().name, schemas.Targets.presets().model_dump()["targets"]
    reports = _as_script({"title": title, "job": job, "presets": presets, **_reports(source, files, profile)})
    page = Template(_text("report/saved.html")).substitute(
        # No name in the reports can contain this nonce, since it is their digest.
        nonce=hashlib.sha256(reports.encode()).hexdigest(),
        styles="".join(map(_text, _STYLES)),
        reports=reports,
        modules=_as_script({"imports": _modules()}),
        entry=_ENTRY,
    )
    try:
        path.write_text(page, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InvalidRequest(f"{str(path)!r} cannot be written: {error.strerror}.") from None


def _from_service(id: str, server: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Gives the fields of the job that the view shows, and its reports and generated code.

    The file is made to be passed on, so the job's webhook, other labels and `constants` stay out of it."""
    with Client(server) as client:
        job = client.job(id)
        files = {it.name: client.read(job, it.name) for it in job.artifacts if _SHOWN.fullmatch(it.name)}
    shown: dict[str, Any] = {
        **dict.fromkeys(["id", "status", "error"], True),
        "labels": {"model", "target"},
        "uploads": {"model"},
        "spec": SHOWN_SPEC_FIELDS,
    }
    return job.model_dump(mode="json", include=shown), files


def _from_disk(folder: Path | None) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns what `_from_service` returns, as far as the folder holds it."""
    if folder is None:
        return {}, {}
    paths = [*folder.glob(VERIFICATION), *folder.glob(ACCURACY), *sorted(folder.glob("src/**/*"))]
    names = (path.relative_to(folder).as_posix() for path in paths)
    files = {name: read_file(folder / name) for name in names if _SHOWN.fullmatch(name)}
    return _as_job(folder), files


def _as_job(folder: Path) -> dict[str, Any]:
    """Describes the compile in `folder` in the fields of a job. Reports that were copied alone give no fields."""
    if (folder / MANIFEST).exists():
        manifest = parse(_Manifest, read_file(folder / MANIFEST), f"The manifest in {str(folder)!r}")
        spec = {"name": manifest.name, "target": manifest.target}
        return {"spec": spec, "labels": {}, "uploads": {"model": manifest.model["sha256"]}}
    if (folder / OUTCOME).exists():
        return parse(Outcome, read_file(folder / OUTCOME), repr(str(folder / OUTCOME))).model_dump(mode="json")
    return {}


def _reports(source: Source, files: Mapping[str, bytes], profile: Profile | None) -> dict[str, Any]:
    def report(name: str) -> Any:
        return parse(_Report, files.get(name, b"null"), f"The {Path(name).stem} beside {source.name}").model_dump()

    return {
        "placement": source.placement.model_dump(mode="json"),
        "verification": report(VERIFICATION),
        "accuracy": report(ACCURACY),
        "benchmark": source.benchmark and source.benchmark.model_dump(mode="json"),
        "sources": {
            name: content.decode(errors="replace") for name, content in files.items() if name.startswith("src/")
        },
        "profile": profile and profile.model_dump(mode="json"),
    }


def _modules() -> dict[str, str]:
    """Returns each module that the entry needs as a data URL, for an import map.

    A data URL has no folder, so relative imports are rewritten to the names in that map.
    """
    urls: dict[str, str] = {}
    pending = [_ENTRY]

    def resolved(statement: re.Match[str]) -> str:
        pending.append(posixpath.normpath(posixpath.join(posixpath.dirname(name), statement[2])))
        return f'{statement[1]}"{pending[-1]}";'

    while pending:
        if (name := pending.pop()) not in urls:
            urls[name] = f"data:text/javascript,{quote(_IMPORT.sub(resolved, _text(name)))}"
    return urls


def _text(name: str) -> str:
    return (web.ROOT / name).read_text(encoding="utf-8")


def _as_script(value: object) -> str:
    """Returns JSON that is safe inside a script element: `<`, which alone could end the element, is escaped."""
    return json.dumps(value).replace("<", "\\u003c")
