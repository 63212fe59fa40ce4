"""What a bundle is made of on each operating system."""

from dataclasses import dataclass

from compiler.target import Target

GLIBC = "2.28"


@dataclass(frozen=True)
class System:
    """Sources are named by their paths in `compiler/runtime/`."""

    library: str
    """The library's file, in which `{}` stands for the spec's name."""
    runtime_files: tuple[str, ...]
    selftest_sources: tuple[str, ...] = ()
    selftest: str = "selftest"
    oldest_version: str | None = None
    export: str = '__attribute__((visibility("default")))'
    """What makes a function one of the library's API."""


_SYSTEMS = {
    "linux": System(
        "lib{}.so",
        ("systems/linux.c", "systems/posix.c", "systems/quotas.c"),
        ("selftest.c", "systems/selftest_linux.c", "systems/selftest_posix.c"),
    ),
    "macos": System(
        "lib{}.dylib",
        ("systems/macos.c", "systems/posix.c"),
        ("selftest.c", "systems/selftest_macos.c", "systems/selftest_posix.c"),
        oldest_version="11.0",
    ),
    "windows": System(
        "{}.dll",
        ("systems/windows.c", "systems/windows_text.h"),
        ("selftest.c", "systems/selftest_windows.c"),
        selftest="selftest.exe",
        oldest_version="10",
        export="__declspec(dllexport)",
    ),
    "wasi": System("{}.wasm", ("systems/wasi.c",)),
}


def system_of(target: Target) -> System:
    return _SYSTEMS[target.system]


def library_file(name: str, target: Target) -> str:
    return system_of(target).library.format(name)


def import_library_file(dll: str) -> str:
    """Returns the file that a Windows program links with in order to call the DLL."""
    return f"{dll.removesuffix('.dll')}.lib"
