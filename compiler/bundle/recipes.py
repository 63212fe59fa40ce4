"""The Makefile and the CMakeLists.txt with which a user's own compiler builds `src/`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from compiler.bundle.headers import fill
from compiler.bundle.toolchain import language_flags, library_file, library_flags, link_flags, portable_target_flags
from compiler.link.levels import Level, levels_of
from compiler.link.linked import DEVICE_TABLE, Linked, backend_folder
from compiler.target import Target


def files_by_level(linked: Linked, target: Target) -> dict[Level, list[str]]:
    """The model's C files, by the level that they are built for. Every level calls the backends' files."""
    levels = levels_of(target)
    files: dict[Level, list[str]] = {level: [] for level in levels}
    for name in linked.c_files:
        is_shared = name.startswith(backend_folder(""))
        files[next(level for level in reversed(levels) if is_shared or name.startswith(level.folder))].append(name)
    return files


@dataclass(frozen=True)
class Recipe:
    """`runtime` names the files of `src/runtime/` to build, and `images` those that are embedded."""

    name: str
    target: Target
    linked: Linked
    runtime: Sequence[str]
    images: Sequence[str]

    def files(self) -> dict[str, str]:
        """CMake has no kind of library that is a WebAssembly module."""
        return {"Makefile": self._makefile()} | ({} if self.target.is_wasm else {"CMakeLists.txt": self._cmake()})

    def _makefile(self) -> str:
        linked, library = self.linked, library_file(self.name, self.target)
        (best, _), *lower = files_by_level(linked, self.target).items()
        rules = [f"{_objects(files)}: TARGET_FLAGS = {_flags(level)}\n" for level, files in lower]
        rules += [f"{folder}/%.o: KILN_FLAGS += -I {folder}\n" for folder in map(backend_folder, linked.libraries)]
        if self.images:
            rules.append(f"\n# These are embedded as they are.\n{_objects([DEVICE_TABLE])}: {' '.join(self.images)}\n")
        return fill(
            "Makefile",
            name=self.name,
            library=library,
            threads=int(not self.target.is_wasm),
            flags=" ".join(language_flags(self.target)),
            target_flags=_flags(best),
            link_flags=" ".join(library_flags(library, self.target)),
            model_objects=_objects(linked.c_files),
            libraries=shlex.join(link_flags(linked.links, linked.uses_dlopen, bundle="../")).replace("$", "$$"),
            rules="".join(rules),
            runtime_objects=_objects([f"runtime/{file}" for file in self.runtime]),
        )

    def _cmake(self) -> str:
        linked = self.linked
        groups = files_by_level(linked, self.target).items()
        rules = [_property(files, "COMPILE_OPTIONS", _flags(level)) for level, files in groups]
        for folder in map(backend_folder, linked.libraries):
            files = [name for name in linked.c_files if Path(name).is_relative_to(folder)]
            rules.append(_property(files, "INCLUDE_DIRECTORIES", f'"${{BUNDLE}}/src/{folder}"'))
        if self.images:
            images = " ".join(f'"${{BUNDLE}}/src/{image}"' for image in self.images)
            rules.append(_property([DEVICE_TABLE], "OBJECT_DEPENDS", images))
        carried = [f'"${{BUNDLE}}/{path}"' for path in linked.links]
        kept = ["-Wl,--no-as-needed", *carried, "-Wl,--as-needed"] if carried else []
        return fill(
            "CMakeLists.txt",
            name=self.name,
            flags=" ".join(language_flags(self.target)),
            runtime_files=" ".join(f"runtime/{file}" for file in self.runtime),
            model_files=" ".join(linked.c_files),
            libraries=" ".join([*kept, *["dl"] * linked.uses_dlopen, "m"]),
            rules="".join(rules),
        )


def _objects(files: Sequence[str]) -> str:
    return " ".join(f"{file.removesuffix('.c')}.o" for file in files)


def _flags(level: Level) -> str:
    return " ".join(portable_target_flags(level.target))


def _property(files: Sequence[str], name: str, values: str) -> str:
    return f"set_property(SOURCE {' '.join(files)}\n    PROPERTY {name} {values})\n"
