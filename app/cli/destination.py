"""Puts a compile's result into the `--out` folder.

The folder never holds a mix of two compiles, loses no file of the user's, and loses its bundle only to a new bundle.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from app.cli.outcome import OUTCOME
from app.cli.replacement import locked, replace_files
from compiler.errors import NO_ROOM, DiskFull, KilnError
from tensorkiln_client import ClientError
from tensorkiln_client.bundle import staging_in
from workers.archive import MANIFEST, is_report, names_in, reports_in
from workers.errors import InvalidRequest
from workers.workspace import stays_inside

# A compile that gives no bundle puts its reports here, if the folder holds one already.
_SUBFOLDER = "kiln-reports"

# A bundle's manifest lists neither these files nor its reports. Only the first release left `selftest` out.
_UNLISTED = (MANIFEST, "selftest", "selftest.bin")


@dataclass
class Delivery:
    """A compile fills the empty `folder`. Afterwards, `reports` is the folder in which its reports have landed."""

    out: Path
    folder: Path
    reports: Path

    @property
    def kept_bundle(self) -> str | None:
        """A note for the user if the compile has left an earlier bundle in place, or else None."""
        if self.reports == self.out:
            return None
        return (
            f"The bundle in {str(self.out)!r} is an earlier one. This compile's reports are in {str(self.reports)!r}."
        )

    def put_bundle(self) -> None:
        with locked(self.out):
            old = [*_bundle_in(self.out), *_left_in(self.out), *_left_in(self.out, _SUBFOLDER)]
            self._replace(old, names_in(self.folder))

    def put_reports(self) -> None:
        """Moves only the reports: into `out`, or into its subfolder if `out` holds an earlier bundle."""
        names = reports_in(self.folder)
        if (self.folder / OUTCOME).exists():
            names.append(OUTCOME)
        with locked(self.out):
            if not _bundle_in(self.out):
                self._replace(_left_in(self.out), names)
                return
            (self.folder / _SUBFOLDER).mkdir()
            for name in names:
                (self.folder / name).rename(self.folder / _SUBFOLDER / name)
            self._replace(_left_in(self.out, _SUBFOLDER), [f"{_SUBFOLDER}/{name}" for name in names])
            self.reports = self.out / _SUBFOLDER

    def _replace(self, old: Sequence[str], new: Sequence[str]) -> None:
        if foreign := [self.out / name for name in new if name not in old and os.path.lexists(self.out / name)]:
            raise InvalidRequest(
                f"{str(foreign[0])!r} is not part of an earlier bundle, and this one would overwrite it. "
                "Move it, or choose another --out."
            )
        replace_files(self.out, set(old), self.folder, new)


@contextmanager
def delivering(out: Path) -> Iterator[Delivery]:
    """Moves the result to `out` at the end: a bundle, or else only the reports.

    A failed compile's other files are dropped. Without a manifest, the next compile would take them for the user's.
    """
    try:
        with _staging(out) as folder:
            delivery = Delivery(out, folder, out)
            try:
                yield delivery
            except (KilnError, ClientError) as error:
                if reports_in(folder) and not isinstance(error, DiskFull):
                    delivery.put_reports()
                    _point_at_reports(error, delivery)
                raise
            if (folder / MANIFEST).exists():
                delivery.put_bundle()
            else:
                delivery.put_reports()
    except OSError as error:
        kind = DiskFull if error.errno in NO_ROOM else InvalidRequest
        raise kind(f"The result cannot be put in {str(out)!r}: {error}.") from None


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """Yields an empty folder inside `out`, so that its files can be moved into place by renaming them."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with ExitStack() as stack:
            with locked(out):  # If the last compile was killed halfway, its bundle is back even if this one fails.
                folder = stack.enter_context(staging_in(out))
            yield folder.absolute()
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()


def _point_at_reports(error: KilnError | ClientError, delivery: Delivery) -> None:
    """Adds the folder of the reports to the error."""
    note, where = f"\n{delivery.kept_bundle}" if delivery.kept_bundle else "", {"reports": str(delivery.reports)}
    if isinstance(error, KilnError):
        error.detail, error.data = error.detail + note, error.data | where
    else:
        error.problem = error.problem.model_copy(update={"detail": error.problem.detail + note, **where})


def _left_in(out: Path, subfolder: str = "") -> list[str]:
    """Returns the names, relative to `out`, of the files that a compile leaves even when it gives no bundle."""
    found = (path for path in (out / subfolder).glob("*.json") if is_report(path.name) or path.name == OUTCOME)
    return [path.relative_to(out).as_posix() for path in found]


def _bundle_in(out: Path) -> list[str]:
    """Returns the names of the files of the bundle in `out`. The list is empty if `out` holds no bundle."""
    try:
        manifest = json.loads((out / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return []
    match manifest:
        case {"compiler": {"name": "tensorkiln"}, "files": dict(files)}:
            return [*_UNLISTED, *filter(stays_inside, files)]
    return []
