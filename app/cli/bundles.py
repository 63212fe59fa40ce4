"""Reads and checks a bundle's folder, for the commands that run the bundle's code."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from pydantic import BaseModel

from app.cli.output import note
from app.cli.replacement import JOURNAL
from app.cli.source import parse, read_file
from compiler.spec import Range, TensorReport
from compiler.target import host_libc, resolve_target
from tensorkiln_client import ClientError, check_bundle
from workers.archive import MANIFEST, PLACEMENT
from workers.errors import InvalidRequest

if TYPE_CHECKING:
    from compiler.runtime import Model

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle's folder.")]
Threads = Annotated[int | None, typer.Option(min=1, max=1024, metavar="N", help="[default: one for each CPU]")]


class _Format(BaseModel):
    format: int


class Manifest(BaseModel):
    name: str
    target: dict[str, Any]
    links: list[str] = []
    files: dict[str, Any]
    inputs: list[TensorReport]
    outputs: list[TensorReport]
    state: list[dict[str, TensorReport]] = []
    generate: dict[str, Any] | None = None
    dims: dict[str, Range]
    memory: dict[str, Any]

    def with_state(self, side: Literal["input", "output"]) -> list[TensorReport]:
        """Returns the inputs or the outputs of a run that is given its state."""
        return [*(self.inputs if side == "input" else self.outputs), *(pair[side] for pair in self.state)]


def checked_manifest(folder: Path) -> Manifest:
    """Returns the bundle's manifest, or raises `damaged_bundle` if the files in `folder` do not match it."""
    _check_is_bundle(folder)
    check_bundle(folder)
    manifest = _read_manifest(folder)
    _check_no_unlisted_libraries(folder, manifest)
    return manifest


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


def _read_manifest(folder: Path) -> Manifest:
    content, what = read_file(folder / MANIFEST), f"The manifest in {str(folder)!r}"
    if (version := parse(_Format, content, what).format) > 1:
        raise InvalidRequest(f"{what} has format {version}; this release reads format 1. Upgrade Tensorkiln.")
    return parse(Manifest, content, what)


def _check_no_unlisted_libraries(folder: Path, manifest: Manifest) -> None:
    """Refuses libraries that the manifest does not list.

    The dynamic loader searches the folders of the `links` before the system's folders, so it could load any library
    that lies in them.
    """
    searched = {Path(link).parent for link in manifest.links if link in manifest.files}
    found = {path.relative_to(folder).as_posix() for each in searched for path in (folder / each).rglob("*.so*")}
    if unlisted := sorted(found.difference(manifest.files)):
        raise damaged(dict.fromkeys(unlisted, "is not in the manifest, and lies where the library would load it"))


def load_here(folder: Path, manifest: Manifest, threads: int | None) -> "Model":
    """Loads the bundle, or says why this machine cannot run it."""
    from compiler.bundle.load import load_model
    from compiler.verify.emulation import why_not_native

    refusal, target = f"The bundle {str(folder)!r} does not run here.", resolve_target(manifest.target)
    if obstacle := why_not_native(target):
        advice = "`kiln verify` can test it under an emulator, but only the target's own hardware can time it."
        raise InvalidRequest(f"{refusal} {obstacle} {advice}")
    if target.attrs.libc != host_libc():
        obstacle = f"The library is for {target.attrs.libc}, and this Python runs on {host_libc()}."
        raise InvalidRequest(f"{refusal} {obstacle} Try `kiln verify`, which runs its self-test.")
    try:
        with warnings.catch_warnings(record=True) as caught:
            model = load_model(folder, threads)
    except (OSError, RuntimeError) as error:
        raise InvalidRequest(f"{refusal} {error}") from None
    for warning in caught:
        note(f"warning: {warning.message}")
    return model
