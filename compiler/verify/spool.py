"""A list that lies on disk, so that the results of many cases take the memory of one."""

import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import mkdtemp
from typing import Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    """The items are files in a new folder under `parent`. Whoever owns `parent` removes them."""

    def __init__(self, parent: Path, items: Iterable[T] = ()) -> None:
        self._folder, self._length = Path(mkdtemp(dir=parent)), 0
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        with (self._folder / str(self._length)).open("wb") as file:
            pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
        self._length += 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> T:
        with (self._folder / str(position)).open("rb") as file:
            item: T = pickle.load(file)
        return item

    def __iter__(self) -> Iterator[T]:
        return (self[position] for position in range(self._length))
