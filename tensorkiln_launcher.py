"""Starts `kiln` and its child processes so that they import Tensorkiln's modules, and never a project's.

Our packages are named `app`, `compiler` and `workers`, as many projects' are. So a wheel keeps them in a folder that is
not on Python's path, and each of our processes arranges its own path before it imports anything:

    our packages
    the standard library, and the packages of this environment
    the folders on PYTHONPATH into which something has been installed, such as a plug-in
    the rest of PYTHONPATH, but only once a plug-in is loaded, which may need it

Coming last would not be enough for the rest. Libraries try to import what they can do without, and would then find a
project's `websockets.py` or `email_validator.py`.

Until the path is arranged, any import could be a project's. So this file takes only what Python starts with.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_HERE = os.path.dirname(os.path.abspath(__file__))
_INSTALLED = os.path.join(_HERE, "tensorkiln-packages")
_OWN_FOLDERS = [_INSTALLED] if os.path.isdir(_INSTALLED) else [_HERE, os.path.join(_HERE, "client")]
_OWN_PACKAGES = ("app", "compiler", "workers")


def main() -> None:
    """The `kiln` command."""
    _arrange_path()
    from app import cli

    cli.main()


def python_command(*arguments: str) -> list[str]:
    """Returns the command of a child that runs `FILE`, `-m MODULE` or `-c CODE` with this process's path."""
    return [sys.executable, "-P", __file__, os.pathsep.join(sys.path), *arguments]


def pythonpath() -> list[str]:
    given = os.environ.get("PYTHONPATH")
    return [os.path.abspath(folder) for folder in given.split(os.pathsep)] if given else []


def admit_pythonpath() -> None:
    """Makes the rest of PYTHONPATH importable, for a plug-in."""
    sys.path += [folder for folder in pythonpath() if folder not in sys.path]


def offer_compiler() -> None:
    """Lets any program of the environment import `compiler.plugin`, unless it has a `compiler` of its own.

    `tensorkiln.pth` calls this as Python starts. A folder on the path would not do, since even from the last place its
    packages hide a project's that have no `__init__.py`.
    """
    sys.meta_path.append(_LastResort)


class _LastResort:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "compiler":
            return None
        from importlib.machinery import PathFinder

        # The finder of a project that is installed as editable may have been added after this one.
        later = sys.meta_path[sys.meta_path.index(_LastResort) + 1 :]
        theirs = (finder.find_spec(name, None) for finder in later if finder is not _LastResort)
        return next(filter(None, theirs), None) or PathFinder.find_spec(name, _OWN_FOLDERS)


def _arrange_path(inherited: str = "") -> None:
    """A child keeps its parent's path, and adds any folder that has been installed since the parent started."""
    given = [folder for folder in pythonpath() if not _is_environment(folder)]
    # Unless it is told not to, Python puts the script's folder first.
    environment = [folder for folder in sys.path[0 if sys.flags.safe_path else 1 :] if folder not in given]
    folders = [*_OWN_FOLDERS, *environment, *filter(_holds_distributions, given)]
    sys.path[:] = dict.fromkeys([*inherited.split(os.pathsep), *folders] if inherited else folders)
    _forget_strangers(set(given).difference(sys.path))


def _is_environment(folder: str) -> bool:
    """PYTHONPATH may also name the standard library, or where Tensorkiln is installed. Those keep their places."""
    standard = os.path.dirname(os.__file__), os.path.join(sys.base_prefix, "DLLs")
    return folder == _HERE or any(os.path.join(folder, "").startswith(os.path.join(each, "")) for each in standard)


def _holds_distributions(folder: str) -> bool:
    try:
        return any(_is_installed(folder, name) for name in os.listdir(folder))
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # A file on the path is an archive, such as a wheel or an egg.


def _is_installed(folder: str, name: str) -> bool:
    """setuptools leaves an `.egg-info` without a version in a project's own folder. That counts only for a plug-in."""
    stem, suffix = os.path.splitext(name)
    if suffix == ".egg-info" and "-" not in stem:
        try:
            with open(os.path.join(folder, name, "entry_points.txt"), "rb") as entry_points:
                return b"[tensorkiln." in entry_points.read()
        except OSError:
            return False
    return name.endswith((".dist-info", ".egg-info", "EGG-INFO"))


def _forget_strangers(dropped: set[str]) -> None:
    """A `.pth` file or a `sitecustomize` has run before this, and may have imported a project's modules."""
    strangers = {name for name in sys.modules if "." not in name and _is_stranger(name, dropped)}
    for name in [name for name in sys.modules if name.partition(".")[0] in strangers]:
        del sys.modules[name]


def _is_stranger(name: str, dropped: set[str]) -> bool:
    fields = getattr(sys.modules[name], "__dict__", {})
    homes = {os.path.dirname(place) for place in fields.get("__path__") or [fields.get("__file__") or ""]}
    if name in _OWN_PACKAGES:
        return set(map(os.path.realpath, homes)) != {os.path.realpath(_OWN_FOLDERS[0])}
    return not homes.isdisjoint(dropped)


def _run_child(inherited: str, first: str, *rest: str) -> None:
    _arrange_path(inherited)
    import runpy

    program, *arguments = rest if first in ("-c", "-m") else (first, *rest)
    sys.argv[1:] = arguments
    if first == "-c":
        exec(program, {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    _run_child(*sys.argv[1:])
