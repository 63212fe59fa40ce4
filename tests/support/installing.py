"""New Python environments, for tests of what pip and uv install."""

import subprocess
import sys
import venv

from uv import find_uv_bin


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder):
    """Gives its folder of programs. It is empty even of pip."""
    venv.create(folder, symlinks=True)
    return folder / "bin"


def pip(programs, *arguments):
    return run(sys.executable, "-m", "pip", "--python", programs / "python", *arguments)


def uv(*arguments):
    return run(find_uv_bin(), "--no-python-downloads", *arguments)
