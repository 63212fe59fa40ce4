"""Drives the C compiler, linker and libc that `ziglang` brings for every target.

The cache folder holds only what all models share: the runtime's objects, and what zig builds of libc. What zig would
cache of generated code goes to a folder that is deleted after each call.
"""

import errno
import hashlib
import os
import shutil
import subprocess
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import ziglang  # type: ignore[import-untyped]

from compiler.bundle import macho
from compiler.bundle.cache import cache_folder, cache_root
from compiler.bundle.disks import is_full
from compiler.bundle.systems import GLIBC, import_library_file, system_of
from compiler.errors import CompilerBug
from compiler.target import Target, usable_cpus
from compiler.target.kinds import ARM_DOTS, x86_level

RUNTIME = Path(__file__).parents[1] / "runtime"

# What the code needs of any compiler. Kernels say themselves where a product is fused into a sum.
_LANGUAGE_FLAGS = (
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
)
_TO_OBJECT = ("-c", "-MD")  # With -MD, zig hands over clang's object as it is, which saves a fifth of a small compile.
# A tile uses every register. LLVM's scheduler may hoist a load in it, and then spills a sum, which halves its speed.
_IN_ORDER = ("-mllvm", "-enable-misched=false")
# Stripping makes the bytes independent of the folder. Without `-rtlib=none`, each new CPU costs ten seconds once.
_LINK_FLAGS = ("-O2", "-s", "-rtlib=none")
# A program that brings its libc along needs the compiler's own helpers too.
_STATIC_LINK_FLAGS = ("-O2", "-s")
_WASM_STACK_BYTES = 1 << 20
# Windows has had all these DLLs since version 10. The parts are those of its C library, the Universal C Runtime.
_UCRT_PARTS = ("convert", "environment", "heap", "math", "private", "runtime", "stdio", "string", "time", "utility")
_WINDOWS_DLLS = ("kernel32", "api-ms-win-core-synch-l1-2-0", *(f"api-ms-win-crt-{part}-l1-1-0" for part in _UCRT_PARTS))
_WINDOWS_PROGRAM = ("-Wl,-e,mainCRTStartup", "-Wl,--subsystem,console")


def language_flags(target: Target) -> list[str]:
    return [*_LANGUAGE_FLAGS, *["-fPIC"] * (target.system == "linux")]


def library_flags(file: str, target: Target) -> list[str]:
    """What makes a library of objects, as any compiler spells it."""
    return {
        "linux": ["-shared", f"-Wl,-soname,{file}"],
        "macos": ["-shared", f"-Wl,-install_name,@rpath/{file}"],
        "windows": ["-shared", f"-Wl,--out-implib,{import_library_file(file)}"],
        "wasi": ["-mexec-model=reactor", "-rdynamic", f"-Wl,-z,stack-size={_WASM_STACK_BYTES}"],
    }[target.system]


def compile_objects(folder: Path, sources: Sequence[str], target: Target, into: Path) -> list[Path]:
    """Compiles files for the target, in parallel, the longest first. The objects are in the order of `sources`."""
    objects = {name: (into / name).with_suffix(".o") for name in sources}
    flags: list[str | Path] = [*_machine_flags(target, tuned=True), *_compile_flags(target), "-iquote", RUNTIME]

    def build(name: str) -> None:
        includes = Path(folder, *Path(name).parent.parts[:2])  # A backend's folder, or else the top one.
        objects[name].parent.mkdir(parents=True, exist_ok=True)
        _zig(objects[name], *flags, "-I", includes, *_TO_OBJECT, folder / name)

    with ThreadPoolExecutor(usable_cpus()) as pool:
        list(pool.map(build, sorted(sources, key=lambda name: -(folder / name).stat().st_size)))
    return list(objects.values())


def compile_baseline(source: Path, target: Target, output: Path, *, headers: Path = RUNTIME) -> Path:
    """Compiles a file so that every CPU of the target's architecture can run it."""
    _zig(output, *_machine_flags(target, tuned=False), *_compile_flags(target), "-iquote", headers, *_TO_OBJECT, source)
    return output


def link_library(
    objects: Iterable[Path],
    target: Target,
    library: Path,
    links: Mapping[str, Path] = {},
    uses_dlopen: bool = False,
) -> None:
    flags: list[str | Path] = [*_machine_flags(target, tuned=False), *library_flags(library.name, target), *objects]
    match target.system:
        case "linux":
            libraries = [*link_flags(links, uses_dlopen), "-lpthread"]
            _zig(library, *flags, *_LINK_FLAGS, "-Wl,-z,defs", *libraries, links=links)
        case "macos":
            _zig(library, *flags, *_system_flags(target))
            macho.finish(library)
        case "windows":
            _zig(library, *flags, *_system_flags(target), "-Wl,-e,DllMain", also=[import_library_file(library.name)])
        case _:
            _zig(library, *flags, *_STATIC_LINK_FLAGS, "-lm")


def _system_flags(target: Target) -> list[str | Path]:
    """Returns the arguments that link a binary against its system's own libraries, and no others."""
    if target.system == "windows":
        missing = runtime_object("systems/windows_crt.c", target)
        return [*_LINK_FLAGS, "-nostdlib", missing, *(f"-l{name}" for name in _WINDOWS_DLLS)]
    if target.system == "macos":
        return [*_LINK_FLAGS, "-Wl,-headerpad,0x100"]  # A signature needs room for its load command.
    return [*_LINK_FLAGS, "-lm", "-ldl"]


def link_flags(links: Collection[str], uses_dlopen: bool, bundle: str = "") -> list[str]:
    """A library finds its `links` by their paths in the bundle. It names them all, since one may need another."""
    files = ["-Wl,--no-as-needed", *(f"{bundle}{path}" for path in links), "-Wl,--as-needed"] if links else []
    search = dict.fromkeys(f"-Wl,-rpath,$ORIGIN/{Path(path).parent}" for path in links)
    return [*files, *search, *["-ldl"] * uses_dlopen, "-lm"]


def runtime_object(name: str, target: Target) -> Path:
    """A file of the runtime, compiled for the baseline CPU, from the cache."""
    return _cached(f"{Path(name).stem}.o", target, [*_compile_flags(target), "-c", RUNTIME / name])


def selftest_program(target: Target, *, is_static: bool) -> Path:
    """From the cache. A static one has musl and a loader of its own, which takes a minute to build once."""
    if target.is_wasm:
        return RUNTIME / "selftest.js"
    system = system_of(target)
    if is_static:
        sources = [RUNTIME / name for name in (*system.selftest_sources, "loader.c")]
        flags = [*_compile_flags(target), *_STATIC_LINK_FLAGS, "-static"]
        return _cached(system.selftest, target.on_linux("musl"), [*flags, *sources, "-lm"])
    objects = [runtime_object(name, target) for name in system.selftest_sources]
    entry = _WINDOWS_PROGRAM if target.system == "windows" else ()
    return _cached(system.selftest, target, [*objects, *_system_flags(target), *entry])


def runtime_library(name: str, soname: str, target: Target) -> Path:
    """A shared library that is never unloaded, made of one file of the runtime, from the cache."""
    flags = ["-shared", "-Wl,-z,nodelete", f"-Wl,-soname,{soname}"]
    return _cached(soname, target, [*_compile_flags(target), *_LINK_FLAGS, *flags, RUNTIME / name, "-lpthread"])


def portable_target_flags(target: Target) -> list[str]:
    """The target, as gcc and clang spell it."""
    if target.attrs.arch == "aarch64":
        extensions = [name for name in target.attrs.features if name in ARM_DOTS]
        return ["+".join(["-march=armv8.2-a", *extensions]) if extensions else "-march=armv8-a"]
    if target.attrs.arch == "riscv64":
        return ["-march=rv64gc"]
    if target.is_wasm:
        return [f"-m{feature}" for feature in target.attrs.features]
    level, extras = x86_level(target)
    rounding = "-mfpmath=sse"  # With -m32, gcc would otherwise round scalars as the x87 does, unlike vectors.
    return [f"-march={level}", *(f"-m{feature}" for feature in extras), rounding, *_width_flags(target)]


def _width_flags(target: Target) -> list[str]:
    """Left alone, compilers cut 512-bit vectors in two and spill them."""
    return ["-mprefer-vector-width=512"] if "avx512" in target.keys else []


def _compile_flags(target: Target) -> list[str]:
    """Apple's ABI needs frame pointers. A call that the oldest macOS lacks would link, and so is made an error."""
    own = "-Werror=unguarded-availability" if target.system == "macos" else "-fomit-frame-pointer"
    return [*language_flags(target), "-O2", "-g0", own, *["-DKILN_NO_THREADS"] * target.is_wasm]


def _machine_flags(target: Target, *, tuned: bool) -> list[str]:
    system = {
        "glibc": f"linux-gnu.{GLIBC}",
        "musl": "linux-musl",
        "libsystem": f"macos.{system_of(target).oldest_version}",
        "ucrt": "windows-gnu",
        "wasi": "wasi",
    }[target.attrs.libc]
    triple = ["-target", f"{target.attrs.arch}-{system}"]
    if not tuned:
        return [*triple, "-mcpu=baseline"]
    base, extras = x86_level(target) if target.attrs.arch == "x86_64" else ("baseline", target.attrs.features)
    if any("vnni" in feature for feature in extras):
        extras = [*extras, "fast-dpwssd"]  # Or LLVM would split VNNI's dot product of int16 into two instructions.
    cpu = "+".join([base, *extras]).replace("-", "_").replace(".", "_")
    return [*triple, f"-mcpu={cpu}", *_width_flags(target), *_IN_ORDER * (target.attrs.arch in ("x86_64", "aarch64"))]


def _cached(name: str, target: Target, arguments: Sequence[str | Path]) -> Path:
    command = [*_machine_flags(target, tuned=False), *arguments]
    flags = [word for word in command if isinstance(word, str)]
    key = hashlib.sha256(repr((_runtime_digest(), flags)).encode()).hexdigest()[:24]
    path = cache_folder(f"runtime/{key}") / name
    if not path.exists():
        with TemporaryDirectory(dir=path.parent) as temporary:  # Other processes see the whole file, or none.
            _zig(Path(temporary, name), *command)
            if target.system == "macos" and path.suffix != ".o":
                macho.finish(Path(temporary, name))
            Path(temporary, name).replace(path)
    return path


@cache
def _runtime_digest() -> str:
    files = [(path.name, path.read_bytes()) for path in sorted(RUNTIME.rglob("*.[ch]"))]
    return hashlib.sha256(repr((version("ziglang"), files)).encode()).hexdigest()


def working_folders() -> dict[str, Path]:
    """Where a build writes, apart from its output."""
    return {"TMPDIR": Path(os.environ.get("TMPDIR") or "/tmp"), "KILN_CACHE_DIR": cache_root()}


def _zig(output: Path, *arguments: str | Path, links: Mapping[str, Path] = {}, also: Sequence[str] = ()) -> None:
    """Runs `zig cc` in a bare environment, so that variables such as CPATH cannot change what it builds.

    It writes only to relative paths, since LLVM takes a `%` in the path of an output for a random letter.
    `links` appear at such paths too, so that no path of this machine gets into the output.
    `also` names further files that zig writes, which are put beside the output."""
    words = [word if isinstance(word, str) else str(word.absolute()) for word in arguments]
    with TemporaryDirectory(prefix="kiln-zig-") as local:
        Path(local, "shared").symlink_to(cache_folder("zig"))
        for name, path in links.items():
            Path(local, name).parent.mkdir(parents=True, exist_ok=True)
            Path(local, name).symlink_to(path.absolute())
        done = subprocess.run(
            [Path(ziglang.__file__).with_name("zig"), "cc", *words, "-o", output.name],
            env={"ZIG_GLOBAL_CACHE_DIR": "shared", "ZIG_LOCAL_CACHE_DIR": "own", "TMPDIR": "."},
            cwd=local,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode and is_full(Path(local)):  # Once this folder is removed, nothing will show that it was.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), local)
        if done.returncode:
            raise CompilerBug(f"The C compiler failed with status {done.returncode}:\n{done.stderr[:4000]}")
        for name in (output.name, *also):
            shutil.move(Path(local, name), output.with_name(name))
