"""The `--out` folder. It never holds a mix of two compiles, loses no file of the user's, and loses its bundle only to
a new one."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from app.cli.replacement import locked, replace_files
from compiler.errors import NO_ROOM, DiskFull, KilnError
from tensorkiln_client import ClientError
from workers.archive import MANIFEST, REPORTS, names_in, reports_in
from workers.errors import InvalidRequest
from workers.workspace import stays_inside

# A compile that gives no bundle puts its reports here, if the folder holds one already.
_SUBFOLDER = "kiln-reports"
_SET_ASIDE = [f"{_SUBFOLDER}/{name}" for name in REPORTS]

# The files of a bundle that its manifest does not list, or did not in an earlier release.
_UNLISTED = (MANIFEST, *REPORTS, "selftest", "selftest.bin")


@dataclass
class Delivery:
    """A compile fills the empty `folder`. Afterwards, `reports` is the folder in which its reports have landed."""

    out: Path
    folder: Path
    reports: Path

    @property
    def kept_bundle(self) -> str | None:
        """What to tell the user if the compile has left an earlier bundle in place."""
        if self.reports == self.out:
            return None
        return (
            f"The bundle in {str(self.out)!r} is an earlier one. This compile's reports are in {str(self.reports)!r}."
        )

    def put_bundle(self) -> None:
        with locked(self.out):
            self._replace([*(_bundle_in(self.out) or REPORTS), *_SET_ASIDE], names_in(self.folder))

    def put_reports(self) -> None:
        names = reports_in(self.folder)
        with locked(self.out):
            if not _bundle_in(self.out):
                self._replace(REPORTS, names)
                return
            (self.folder / _SUBFOLDER).mkdir()
            for name in names:
                (self.folder / name).rename(self.folder / _SUBFOLDER / name)
            self._replace(_SET_ASIDE, [f"{_SUBFOLDER}/{name}" for name in names])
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

    Only a manifest could tell the next compile that any other file is not the user's.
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
    """An empty folder from which files can be renamed into `out`."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with locked(out):  # If the last compile was killed halfway, its bundle is back even if this one fails.
            temporary = TemporaryDirectory(prefix=".kiln-", dir=out)
        with temporary as folder:
            yield Path(folder).absolute()
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()


def _point_at_reports(error: KilnError | ClientError, delivery: Delivery) -> None:
    note, where = f"\n{delivery.kept_bundle}" if delivery.kept_bundle else "", {"reports": str(delivery.reports)}
    if isinstance(error, KilnError):
        error.detail, error.data = error.detail + note, error.data | where
    else:
        error.problem = error.problem.model_copy(update={"detail": error.problem.detail + note, **where})


def _bundle_in(out: Path) -> list[str]:
    """The names of its files, or none if the folder holds no bundle."""
    try:
        manifest = json.loads((out / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return []
    match manifest:
        case {"compiler": {"name": "tensorkiln"}, "files": dict(files)}:
            return [*_UNLISTED, *filter(stays_inside, files)]
    return []
