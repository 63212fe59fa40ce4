"""A job's wheel, which is stored in parts so that its weights and libraries take no room a second time.

the wheel     headers and small files | lib/libdnnl.so.3 | more of those | weights.bin | the rest
its parts     a file of its own       | that artifact    | its own       | that artifact | its own
"""

from collections.abc import Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from compiler.bundle.wheel import Wheel
from workers.records import Blob
from workers.store import measure

_LEAST_SHARED_BYTES = 256 << 10  # Each part costs a row, and a request to the store in each download.


@dataclass(frozen=True)
class SplitWheel:
    name: str
    whole: Blob
    parts: list[Blob]
    new_files: dict[Blob, IO[bytes]]
    """The parts that are not artifacts."""


def split_wheel(bundle: Path, artifacts: Mapping[str, Blob], scratch: Path) -> SplitWheel:
    """Packages a bundle whose files are the `artifacts`. Raises `CannotPackage`."""
    wheel, parts, new_files = Wheel.of(bundle), [], dict[Blob, IO[bytes]]()
    with TemporaryFile(dir=scratch) as file:
        spans = wheel.write(file)
        whole = measure(file)

        def keep_up_to(end: int) -> None:
            between = BytesIO(file.read(end - file.tell()))
            parts.append(blob := measure(between))
            new_files[blob] = between

        file.seek(0)
        for name, span in spans.items():
            if len(span) >= _LEAST_SHARED_BYTES:
                keep_up_to(span.start)
                parts.append(artifacts[name])
                file.seek(span.stop)
        keep_up_to(whole.size)
    return SplitWheel(wheel.file_name, whole, parts, new_files)
