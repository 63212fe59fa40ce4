"""Finds oneDNN among the installed packages, and says what a bundle takes of it."""

from importlib import metadata
from pathlib import Path

from compiler.extras import how_to_add
from compiler.placement import Library, Unavailable
from compiler.target import Target

_SUPPORT = Path(__file__).with_name("support")
_HEADERS = ("dnnl.h", "dnnl_common.h", "dnnl_common_types.h", "dnnl_config.h", "dnnl_types.h", "dnnl_version.h")


def library_for(target: Target) -> Library:
    if target.attrs.arch != "x86_64":
        raise Unavailable(f"Its build of oneDNN is for x86_64, and the target is {target.attrs.arch}.")
    headers = {name: _installed_file("onednn-devel-cpu-gomp", name) for name in (f"oneapi/dnnl/{h}" for h in _HEADERS)}
    sources = {**headers, **{path.name: path for path in sorted(_SUPPORT.glob("*.[ch]"))}}
    return Library(
        header='#include "problem.h"\n',
        sources={name: path.read_text(encoding="utf-8") for name, path in sources.items()},
        links=[_installed_file("onednn-cpu-gomp", "libdnnl.so.3")],
        carries=[_installed_file("onednn-cpu-gomp", f"onednn/{name}") for name in ("LICENSE", "THIRD-PARTY-PROGRAMS")],
        needs=["libgomp.so.1", "libstdc++.so.6", "libgcc_s.so.1"],
        openmp=True,
    )


def _installed_file(package: str, ending: str) -> Path:
    """Returns the package's file whose path ends in `ending`."""
    try:
        files = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        missing = f"It needs the package {package}, which is not installed, and exists only for x86-64 Linux."
        raise Unavailable(f"{missing} {how_to_add('dnnl')}") from None
    for file in files:
        if file.match(ending) and (path := Path(file.locate())).is_file():
            return path
    raise Unavailable(f"The package {package} has no file {ending}. {how_to_add('dnnl')}")
