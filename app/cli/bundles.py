"""Reads and checks a bundle's folder, for the commands that run the bundle's code."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from pydantic import BaseModel

from app.cli.folders import read_checked
from app.cli.output import note
from compiler.spec import Range, TensorReport
from compiler.target import host_libc, host_system, resolve_target
from workers.errors import InvalidRequest

if TYPE_CHECKING:
    from compiler.runtime import Model

Threads = Annotated[int | None, typer.Option(min=1, max=1024, metavar="N", help="[default: one for each CPU]")]


class Manifest(BaseModel):
    name: str
    target: dict[str, Any]
    files: dict[str, Any]
    inputs: list[TensorReport]
    outputs: list[TensorReport]
    state: list[dict[str, TensorReport]] = []
    generate: dict[str, Any] | None = None
    dims: dict[str, Range]
    memory: dict[str, Any]

    @property
    def selftest(self) -> str:
        """The file of the self-test's program."""
        from compiler.bundle.systems import system_of

        return system_of(resolve_target(self.target)).selftest

    def with_state(self, side: Literal["input", "output"]) -> list[TensorReport]:
        """Returns the inputs or the outputs of a run that is given its state."""
        return [*(self.inputs if side == "input" else self.outputs), *(pair[side] for pair in self.state)]


def checked_manifest(folder: Path) -> Manifest:
    """Returns the bundle's manifest, or raises `damaged_bundle` if the files in `folder` do not match it."""
    return read_checked(folder, Manifest)


def load_here(folder: Path, manifest: Manifest, threads: int | None) -> "Model":
    """Loads the bundle, or says why this machine cannot run it."""
    from compiler.bundle.load import load_model
    from compiler.verify.running.emulation import why_not_native

    refusal, target = f"The bundle {str(folder)!r} does not run here.", resolve_target(manifest.target)
    if obstacle := why_not_native(target):
        advice = "`kiln verify` can test it under an emulator, but only the target's own hardware can time it."
        is_emulated = host_system() == "linux" and target.system != "macos"
        raise InvalidRequest(f"{refusal} {obstacle} {advice if is_emulated else 'Run it on such a machine.'}")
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
