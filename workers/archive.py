"""A bundle as one tar file, whose bytes depend only on the names and contents of its files."""

import json
import re
import tarfile
from pathlib import Path
from typing import IO

ACCURACY = "accuracy.json"
ARCHIVE = "bundle.tar"
BENCHMARK = "benchmark.json"
MANIFEST = "manifest.json"
PLACEMENT = "placement.json"
TUNING = "tuning.json"
VERIFICATION = "verification.json"

# A compile leaves these files for the user to read, even when it fails. Each lower x86 level has a placement too.
_REPORT = re.compile(r"placement(\.x86-64[\w+.-]*)?\.json|(accuracy|benchmark|tuning|verification)\.json")


def is_report(name: str) -> bool:
    return bool(_REPORT.fullmatch(name))


def names_in(folder: Path) -> list[str]:
    """The files at any depth in `folder`, in order."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def reports_in(folder: Path) -> list[str]:
    """Returns the names of the complete reports in `folder`.

    A compile that failed may not have reached a report, or may have been killed while writing it.
    """
    return sorted(path.name for path in folder.glob("*.json") if is_report(path.name) and _is_json(path))


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def pack(folder: Path, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name in names_in(folder):
            stat = (folder / name).stat()
            member = tarfile.TarInfo(name)  # By default, a member is owned by root and dated 1970.
            member.size = stat.st_size
            member.mode = 0o755 if stat.st_mode & 0o100 else 0o644
            with (folder / name).open("rb") as file:
                tar.addfile(member, file)
