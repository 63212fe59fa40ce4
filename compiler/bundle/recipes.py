"""Writes the Makefile and the CMakeLists.txt with which a user's own compiler builds `src/`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from compiler.bundle.headers import fill
from compiler.bundle.systems import import_library_file, library_file
from compiler.bundle.toolchain import language_flags, library_flags, link_flags, portable_target_flags
from compiler.link.levels import Level, levels_of
from compiler.link.linked import DEVICE_TABLE, Linked, backend_folder
from compiler.target import Target

_WAITING_ON_WINDOWS = "synchronization"  # This import library has WaitOnAddress.


def files_by_level(linked: Linked, target: Target) -> dict[Level, list[str]]:
    """Groups the model's C files by level. All levels call the backends' files, so those are built for the lowest."""
    levels = levels_of(target)
    files: dict[Level, list[str]] = {level: [] for level in levels}
    for name in linked.c_files:
        is_shared = name.startswith(backend_folder(""))
        files[next(level for level in reversed(levels) if is_shared or name.startswith(level.folder))].append(name)
    return files


def makefile(name: str, target: Target, linked: Linked, runtime: Sequence[str], images: Sequence[str]) -> str:
    """`runtime` has the paths of the runtime's C files, and `images` those of the files that the library embeds."""
    library = library_file(name, target)
    (best, _), *lower = files_by_level(linked, target).items()
    rules = [f"{_objects(files)}: TARGET_FLAGS = {_flags(level)}\n" for level, files in lower]
    rules += [f"{folder}/%.o: KILN_FLAGS += -I {folder}\n" for folder in map(backend_folder, linked.libraries)]
    if images:
        rules.append(f"\n# These are embedded as they are.\n{_objects([DEVICE_TABLE])}: {' '.join(images)}\n")
    is_windows = target.system == "windows"
    # Apple's linker hides symbols as it merges objects. Those for Windows cannot, so there is no static library.
    hide = "" if target.system == "macos" else "\t$(OBJCOPY) --localize-hidden whole.o\n"
    libraries = link_flags(linked.links, linked.uses_dlopen, bundle="../") + [f"-l{_WAITING_ON_WINDOWS}"] * is_windows
    return fill(
        "Makefile",
        name=name,
        library=library,
        threads=int(not target.is_wasm),
        thread_flags="" if is_windows else "-pthread",
        compilers=_compilers(target),
        static="" if is_windows else fill("static.mk", name=name, hide=hide),
        products=import_library_file(library) if is_windows else f"lib{name}.a whole.o",
        flags=" ".join(language_flags(target)),
        target_flags=_flags(best),
        link_flags=" ".join(library_flags(library, target)),
        model_objects=_objects(linked.c_files),
        libraries=shlex.join(libraries).replace("$", "$$"),
        rules="".join(rules),
        runtime_objects=_objects(runtime),
    )


def cmake_lists(name: str, target: Target, linked: Linked, runtime: Sequence[str], images: Sequence[str]) -> str:
    groups = files_by_level(linked, target).items()
    rules = [_property(files, "COMPILE_OPTIONS", _flags(level)) for level, files in groups]
    for folder in map(backend_folder, linked.libraries):
        files = [file for file in linked.c_files if Path(file).is_relative_to(folder)]
        rules.append(_property(files, "INCLUDE_DIRECTORIES", f'"${{BUNDLE}}/src/{folder}"'))
    if images:
        rules.append(_property([DEVICE_TABLE], "OBJECT_DEPENDS", " ".join(f'"${{BUNDLE}}/src/{x}"' for x in images)))
    carried = [f'"${{BUNDLE}}/{path}"' for path in linked.links]
    kept = ["-Wl,--no-as-needed", *carried, "-Wl,--as-needed"] if carried else []
    own = [_WAITING_ON_WINDOWS] if target.system == "windows" else ["dl", "m"] if linked.uses_dlopen else ["m"]
    return fill(
        "CMakeLists.txt",
        name=name,
        compilers=_compilers(target),
        flags=" ".join(language_flags(target)),
        runtime_files=" ".join(runtime),
        model_files=" ".join(linked.c_files),
        libraries=" ".join([*kept, *own]),
        rules="".join(rules),
    )


def _compilers(target: Target) -> str:
    return {"windows": "clang for MinGW", "macos": "clang"}.get(target.system, "gcc or clang")


def _objects(files: Sequence[str]) -> str:
    return " ".join(f"{file.removesuffix('.c')}.o" for file in files)


def _flags(level: Level) -> str:
    return " ".join(portable_target_flags(level.target))


def _property(files: Sequence[str], name: str, values: str) -> str:
    return f"set_property(SOURCE {' '.join(files)}\n    PROPERTY {name} {values})\n"
