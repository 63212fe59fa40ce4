"""The folder in which one attempt runs. The worker fills it, the child compiles in it, and the worker empties it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePath, PurePosixPath

from workers.errors import InvalidRequest


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def inputs(self) -> Path:
        """The model and its external data, and nothing else that a `location` could name."""
        return self.root / "inputs"

    @property
    def samples(self) -> Path:
        return self.root / "samples.npz"

    @property
    def spec(self) -> Path:
        return self.root / "spec.json"

    @property
    def out(self) -> Path:
        return self.root / "out"

    @property
    def temporary(self) -> Path:
        """The child's TMPDIR. The worker reads nothing from it."""
        return self.root / "tmp"

    @property
    def events(self) -> Path:
        """What the child reports, one JSON object a line."""
        return self.root / "events.jsonl"

    @property
    def output(self) -> Path:
        """What the child and its own children print."""
        return self.root / "output.txt"

    def model(self, locations: Sequence[str]) -> Path:
        """Where the model goes: beside its data, under a name that none of the data has."""
        taken = {PurePosixPath(location).parts[0] for location in locations}
        name = "model.onnx"
        while name in taken:
            name = f"_{name}"
        return self.inputs / name


def stays_inside(name: str) -> bool:
    """Whether `folder / name` is a file below `folder`, given that no links lie on the way."""
    path = PurePath(name)  # On Windows, a backslash also separates folders, and a name may begin with a drive.
    if not name.isprintable() or path.anchor or not path.parts or len(name.encode()) > 1024:
        return False
    return all(part != ".." and len(part.encode()) <= 255 for part in path.parts)


def check_locations(locations: Sequence[str]) -> None:
    """Raises unless all of these can be laid out as files in one folder."""
    files: set[PurePosixPath] = set()
    for location in locations:
        if not stays_inside(location):
            raise InvalidRequest(
                f"The data file {location!r} is not named by a path inside the model's folder. Give it the `location` "
                "that the model has for it, such as 'weights.bin' or 'weights/0.bin', with no '..' or leading '/'."
            )
        if PurePosixPath(location) in files:
            raise InvalidRequest(f"The data file {location!r} is given twice.")
        files.add(PurePosixPath(location))
    # In order, a folder comes just before what is in it.
    for folder, below in pairwise(sorted(file.parts for file in files)):
        if below[: len(folder)] == folder:
            raise InvalidRequest(f"{'/'.join(folder)!r} is given as a data file, and also as the folder of another.")
