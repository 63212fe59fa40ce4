"""Runs programs for Windows under Wine, in a prefix that lasts for one use and holds next to nothing.

Wine would first fill a new prefix with a whole Windows: a registry, services and hundreds of DLLs, which take several
seconds, and offers to download .NET and a browser. Our programs need only the system's DLLs. So `wineboot`, which does
all that, is turned off, and Wine is kept in the mode in which it takes those DLLs from its own installation.
"""

import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

NAME = "wine"
DRIVE = "D:"
"""A program sees one folder of this machine, as this drive. Its own path may have characters that Windows forbids."""

_SETTINGS = {
    "WINEDLLOVERRIDES": "wineboot.exe,winedbg.exe=d",  # Without the debugger, a program that crashes simply ends.
    "WINEBOOTSTRAPMODE": "1",
    "WINEDEBUG": "-all",
    "LC_ALL": "C.UTF-8",
}


def can_reach_its_server() -> bool:
    """Wine talks to a server of its own over a Unix socket. A sandbox may refuse to connect any socket at all."""
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("")  # Linux picks a name that is not in use, and that no file has.
        server.listen()
        return client.connect_ex(server.getsockname()) == 0


@contextmanager
def environment(wine: Path, folder: Path) -> Iterator[dict[str, str]]:
    """Yields all the variables to run `wine` with. After the block, no process or file of that Wine is left."""
    with TemporaryDirectory(prefix="kiln-wine-") as temporary:
        prefix = Path(temporary, "prefix").absolute()
        (prefix / "drive_c/windows").mkdir(parents=True)
        (prefix / "dosdevices").mkdir()
        (prefix / "dosdevices/c:").symlink_to("../drive_c")
        (prefix / "dosdevices" / DRIVE.lower()).symlink_to(folder.absolute())
        variables = {**_SETTINGS, "WINEPREFIX": str(prefix), **dict.fromkeys(("HOME", "TMPDIR"), str(prefix.parent))}
        try:
            yield variables
        finally:
            _end_server(wine.with_name("wineserver"), prefix, variables)


def _end_server(server: Path, prefix: Path, variables: dict[str, str]) -> None:
    """Each prefix has a server of its own, which has nothing worth saving. Its socket may lie in a folder outside."""
    for flag in ("--kill=9", "--wait") if server.exists() else ():
        subprocess.run([server, flag], env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    status, user = prefix.stat(), os.getuid()
    for sockets in (f"/run/user/{user}/wine", f"/tmp/.wine-{user}"):
        shutil.rmtree(Path(sockets, f"server-{status.st_dev:x}-{status.st_ino:x}"), ignore_errors=True)
