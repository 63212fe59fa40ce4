"""The compiler and the service need Linux. Every other command also runs on Windows and macOS."""

import platform

from workers.errors import InvalidRequest


def require_linux(what: str, advice: str) -> None:
    """Call this before importing what it guards, whose packages are installed only on Linux."""
    if (system := platform.system().replace("Darwin", "macOS")) != "Linux":
        raise InvalidRequest(f"{what} needs Linux, and this is {system}. {advice}")
