"""A user's project whose modules have the names of Tensorkiln's, of its dependencies' and of the standard library's."""

import subprocess
import sys
from importlib.metadata import packages_distributions

# Libraries import these if they can, and do without them otherwise.
OPTIONAL = ("brotli", "django", "email_validator", "h2", "httptools", "msvcrt", "org", "uvloop", "websockets")


def write_namesakes(folder):
    """Writes a package `app`, a package `compiler` that has no `__init__.py`, and a module `workers`."""
    for name in "app/__init__.py", "app/cli.py", "compiler/plugin.py", "workers.py":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("OWNER = 'project'\n")
    return folder


def write_project(folder, python=sys.executable):
    """Beside the namesakes, it has a module for every other name, which ends any process that imports it."""
    write_namesakes(folder)
    (folder / "project.egg-info").mkdir(exist_ok=True)  # `pip install -e .` leaves this.
    # These are imported before any of Tensorkiln runs: as Python starts, or by the script that an installer writes.
    early = subprocess.check_output([python, "-IXimporttime", "-c", "import re"], stderr=subprocess.STDOUT, text=True)
    names = {*sys.stdlib_module_names, *packages_distributions(), *OPTIONAL, "tensorkiln", "tensorkiln_client"}
    for name in names - {*early.split(), "app", "compiler", "workers", "tensorkiln_launcher"}:
        if name.isidentifier() and not name.startswith("_"):
            (folder / f"{name}.py").write_text(f'import os\nos.write(2, b"The project\'s {name} ran.")\nos._exit(9)\n')
    return folder
