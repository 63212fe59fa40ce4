"""Keeps what the C compiler builds for the tests, by content, so that the same C is compiled only once.

The product has no such cache, since it would hold one tenant's generated code for the next. So this one wraps the
toolchain in the tests' own processes, and `kiln` and the service compile afresh even when a test starts them.
"""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.bundle import toolchain

FOLDER = Path(__file__).parents[2] / "build/objects"
MOST_BYTES = 512 << 20

_ZIG = version("ziglang")
_FILE_NAME = re.compile(rb'["<]([\w./-]+\.\w+)[">]')
_uncached = toolchain._zig


def install(folder=FOLDER):
    """From now on, this process and its forks use the cache."""
    folder.mkdir(parents=True, exist_ok=True)
    toolchain._zig = partial(_zig, folder, os.environ.get("KILN_CACHE_DIR"))


def trim(folder=FOLDER, most_bytes=MOST_BYTES):
    """Removes the objects that were used longest ago, until the rest fit."""
    entries = [(path.stat(), path) for path in folder.glob("*.built")]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        most_bytes -= status.st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)


def _zig(folder, usual_cache, output, *arguments, **options):
    """A link is too quick to be worth keeping, and a test that moves the toolchain's own cache must see it at work."""
    sources = [word for word in arguments if isinstance(word, Path) and word.suffix in (".c", ".cpp")]
    if not sources or os.environ.get("KILN_CACHE_DIR") != usual_cache:
        return _uncached(output, *arguments, **options)
    kept = folder / f"{_key(output, arguments, sources)}.built"
    with suppress(FileNotFoundError):
        os.utime(kept)
        shutil.copy(kept, output)
        return None
    _uncached(output, *arguments, **options)
    with TemporaryDirectory(dir=folder) as temporary:  # Other processes see the whole file, or none.
        Path(shutil.copy(output, temporary)).replace(kept)
    return None


def _key(output, arguments, sources):
    """Paths are temporary and leave no trace in an object, so only the contents of files count."""
    folders = [word for word in arguments if isinstance(word, Path) and word.is_dir()]
    flags = [word if isinstance(word, str) else word.suffix for word in arguments]
    digest = hashlib.sha256(repr((_ZIG, output.suffix, flags)).encode())
    for name, data in _contents(sources, folders):
        digest.update(repr((name, len(data))).encode() + data)
    return digest.hexdigest()


def _contents(sources, folders):
    """The sources, and every file that they name in quotes or brackets, as `#include` and `.incbin` do."""
    pending, seen = [(source.name, source) for source in sources], set()
    while pending:
        name, path = pending.pop()
        if path not in seen and path.is_file():
            seen.add(path)
            yield name, (data := path.read_bytes())
            names = sorted({found.decode() for found in _FILE_NAME.findall(data)})
            pending += [(each, (folder / each).resolve()) for each in names for folder in (path.parent, *folders)]
