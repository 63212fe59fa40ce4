"""The folder in which the C toolchain and the drivers keep what they have built, and the bound on its size.

The folder holds a cache of its own, and one for each tenant of a service. zig's files refer to each other, so a cache
is emptied whole, and only while no compile holds its lock. Everything in it is built again when it is needed.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ByteSize, TypeAdapter, ValidationError

from compiler.errors import NO_ROOM, KilnError

TENANTS = "tenants"

_DEFAULT_BOUND = "4GiB"
_REMOVED = ".kiln-removed-"
# Of the folder itself nothing else is removed, since it may hold the user's files too.
_PARTS = ("drivers", "runtime", "triton", "zig", f"{_REMOVED}*")
_STAMP, _TRIM_SECONDS = "trimmed", 600


def cache_root() -> Path:
    if chosen := os.environ.get("KILN_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorkiln")
    except RuntimeError as error:
        raise _no_cache(error) from None


def cache_folder(part: str) -> Path:
    folder = cache_root() / part
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise _no_cache(error) from None
    return folder.absolute()


def bound_bytes() -> int:
    text = os.environ.get("KILN_CACHE_BYTES") or _DEFAULT_BOUND
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise KilnError(f"KILN_CACHE_BYTES is {text!r}; it must be a size such as {_DEFAULT_BOUND}.") from None


@contextmanager
def in_use() -> Iterator[None]:
    """Keeps the cache from being emptied during the block. Every few minutes, it first trims the whole folder."""
    root, _ = cache_root(), bound_bytes()  # A bad bound is refused even if no trim is due.
    with ExitStack() as stack:
        with suppress(OSError):  # The toolchain reports a cache that cannot be used, if the compile needs it.
            root.mkdir(parents=True, exist_ok=True)
            os.utime(root)
            if not (stamp := root / _STAMP).exists() or time.time() - stamp.stat().st_mtime > _TRIM_SECONDS:
                stamp.touch()
                trim()
        with suppress(OSError):
            stack.enter_context(_locked(root, fcntl.LOCK_SH))
        yield


def trim() -> None:
    """Empties the caches that were used longest ago, until the rest fit the bound. It skips those that are in use."""
    root, caches = cache_root(), []
    for folder in (root, *root.glob(f"{TENANTS}/*")):
        with suppress(OSError):
            parts = [path for pattern in (_PARTS if folder == root else ["*"]) for path in folder.glob(pattern)]
            caches.append((folder.stat().st_mtime, sum(map(_bytes_in, parts)), folder, parts))
    excess = sum(size for _, size, *_ in caches) - bound_bytes()
    for _, size, folder, parts in sorted(caches):
        if excess > 0:
            with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for part in parts:
                    _remove(part, folder)
                excess -= size


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _bytes_in(path: Path) -> int:
    """Links are not followed, here or in `_remove`, since a confined compile can make them."""
    try:
        own = path.lstat().st_blocks * 512
        return own + sum(map(_bytes_in, path.iterdir())) if path.is_dir() and not path.is_symlink() else own
    except OSError:
        return 0


def _remove(path: Path, cache: Path) -> None:
    """The part is moved aside first, so that a process which is killed here leaves no half of it in use."""
    if os.path.lexists(path):
        with TemporaryDirectory(prefix=_REMOVED, dir=cache, ignore_cleanup_errors=True) as aside:
            path.rename(Path(aside, path.name))


def _no_cache(error: Exception) -> KilnError:
    return KilnError(f"The C compiler's cache cannot be created: {error}. Set KILN_CACHE_DIR to a writable folder.")
