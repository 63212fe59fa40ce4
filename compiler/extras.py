"""Says how to add an extra to this installation, whichever tool made it."""

import re
import sys
from importlib.metadata import distribution
from pathlib import Path


def how_to_add(extra: str) -> str:
    """Returns a sentence with the command, which has no path of this machine, since a service's users read it too.

    The command names the extra's packages. Tensorkiln is on no index, so its own name could fetch a stranger's.
    """
    required = (line.partition(";") for line in distribution("tensorkiln").requires or ())
    packages = [f'"{package}"' for package, _, marker in required if re.search(rf"extra == .{extra}\b", marker)]
    return f"To add the extra tensorkiln[{extra}], run `{_installer()} {' '.join(packages)}`."


def _installer() -> str:
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return "pipx inject tensorkiln"
    if Path(sys.prefix, "uv-receipt.toml").exists():
        return 'uv pip install --python "$(uv tool dir)/tensorkiln"'
    is_uv = (distribution("tensorkiln").read_text("INSTALLER") or "").strip() == "uv"
    return "uv pip install" if is_uv else "pip install"
