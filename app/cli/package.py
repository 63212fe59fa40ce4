"""`kiln package`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import BaseModel

from app.cli.folders import Folder, check_verdict, read_checked
from app.cli.output import AsJson, note, print_json, reporting_errors, saving
from tensorkiln_client.bundle import staging_in
from workers.errors import InvalidRequest

if TYPE_CHECKING:
    from compiler.bundle.wheel import Wheel


class _Manifest(BaseModel):
    name: str


def package(
    folder: Folder,
    out: Annotated[Path, typer.Option("--wheel", metavar="FOLDER", help="Where to write the wheel.")],
    name: Annotated[str | None, typer.Option(help="The name to import it by. [default: the spec's]")] = None,
    version: Annotated[str | None, typer.Option(help="[default: one that follows from the bundle]")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a Python wheel of a bundle, and print its path."""
    from compiler.bundle.wheel import CannotPackage, Wheel

    with reporting_errors(as_json):
        read_checked(folder, _Manifest)
        check_verdict(folder)
        try:
            wheel = Wheel.of(folder, name, version)
        except CannotPackage as error:
            raise InvalidRequest(str(error)) from None
        path = _save(wheel, out)
    if wheel.package == "model" and name is None:
        note("note: This wheel has the default name, and so replaces any other that has. --name gives it its own.")
    if wheel.system_libraries:
        note(f"note: It needs the system's {', '.join(wheel.system_libraries)}, which pip does not install.")
    if as_json:
        print_json({"wheel": str(path), "name": wheel.package, "version": wheel.version, "platform": wheel.platform})
    else:
        print(path)


def _save(wheel: "Wheel", out: Path) -> Path:
    """The wheel appears whole or not at all."""
    with saving("The wheel", out):
        out.mkdir(parents=True, exist_ok=True)
        with staging_in(out) as staged:
            with (staged / wheel.file_name).open("wb") as file:
                wheel.write(file)
            return (staged / wheel.file_name).replace(out / wheel.file_name)
