"""Turns a linked model into the files of a bundle. The library is built from the very `src/` that is shipped."""

import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.bundle import headers, recipes, toolchain
from compiler.bundle.devices import runtime_files, write_device_sources
from compiler.bundle.manifest import memory_bytes, write_manifest
from compiler.bundle.npm import write_npm_files
from compiler.bundle.systems import library_file, system_of
from compiler.bundle.toolchain import RUNTIME
from compiler.bundle.weights import write_weights
from compiler.errors import BackendFailed, CompilerBug, InvalidSpec, LimitExceeded
from compiler.link.levels import levels_of
from compiler.link.linked import Linked, backend_folder
from compiler.spec import Spec
from compiler.target import Target

MAX_WASM_BYTES = (2 << 30) - (1 << 20)  # wasm32 has 4 GiB, and its allocator may take twice a context's size.

# These are the same in every library, and so are compiled once. Only exports.c knows the name and the weights.
_SHARED_SOURCES = (
    *("api.c", "checksum.c", "cpu.c", "error.c", "memory.c", "pool.c"),
    *("profile.c", "routines.c", "state.c", "tensors.c", "weights.c"),
)
_RUNTIME_HEADERS = ("kiln_backend.h", "kiln_program.h", "kiln_runtime.h", "kiln_types.h")


def build_bundle(linked: Linked, spec: Spec, model_sha256: str, out: Path) -> None:
    """Writes all but the files of the verification. Files that are already in `out` are listed in the manifest too."""
    if spec.host.is_wasm:
        _check_fits_wasm32(linked)
    if linked.uses_openmp:
        guard = toolchain.runtime_library("fork_guard.c", "libkiln_fork_guard.so.1", spec.host)
        linked = replace(linked, runtime_links=[guard])
    _carry_libraries(linked, spec, out)
    _write_sources(linked, spec, out / "src")
    _write_binaries(linked, spec, out)
    (out / f"{spec.name}.h").write_text(headers.public_header(spec.name, spec.host, linked), encoding="utf-8")
    python = ("model.py", "__init__.py", "card.py") if linked.card else ("model.py", "__init__.py")
    for name in ("model.mjs",) if spec.host.is_wasm else python:
        shutil.copyfile(RUNTIME / name, out / name)
    if spec.host.is_wasm:
        write_npm_files(spec.name, linked.signature, out)
    selftest = toolchain.selftest_program(spec.host, is_static=spec.host.attrs.libc == "musl")
    shutil.copyfile(selftest, out / system_of(spec.host).selftest).chmod(0o755)
    write_manifest(linked, spec, model_sha256, out)


def _check_fits_wasm32(linked: Linked) -> None:
    own = memory_bytes(linked)
    ports = sum(x.type.max_bytes for x in linked.signature.inputs + linked.signature.outputs if not x.type.is_open)
    if own + ports > MAX_WASM_BYTES:
        raise LimitExceeded(
            f"wasm32 has 32-bit addresses, and a model can take {MAX_WASM_BYTES} bytes there. This one takes {own}, "
            f"and {ports} more for its largest inputs and outputs. Lower its largest sizes, or quantise its weights."
        )


def _carry_libraries(linked: Linked, spec: Spec, out: Path) -> None:
    for name, path in linked.carried.items():
        if path.name == library_file(spec.name, spec.host):
            raise InvalidSpec(f"name: the bundle carries a backend's library {name}. Choose another name.")
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, out / name)


def _shared_files(linked: Linked, target: Target) -> list[str]:
    """Returns the files of the runtime that the library needs and that do not depend on the model."""
    openmp = ["openmp.c"] if linked.uses_openmp else []
    own = [*system_of(target).runtime_files, *openmp, *runtime_files(linked.devices)]
    return [*_SHARED_SOURCES, *own, *_RUNTIME_HEADERS]


def _shared_sources(linked: Linked, target: Target) -> list[str]:
    return [name for name in _shared_files(linked, target) if name.endswith(".c")]


def _write_sources(linked: Linked, spec: Spec, src: Path) -> None:
    (src / "runtime/systems").mkdir(parents=True, exist_ok=True)
    for name in (*_shared_files(linked, spec.host), "exports.c", *(["fork_guard.c"] if linked.uses_openmp else [])):
        shutil.copyfile(RUNTIME / name, src / "runtime" / name)
    images = write_device_sources(linked.devices, src) if linked.devices else []
    runtime = [f"runtime/{name}" for name in (*_shared_sources(linked, spec.host), "exports.c")]
    texts = {**linked.sources, "Makefile": recipes.makefile(spec.name, spec.host, linked, runtime, images)}
    if not spec.host.is_wasm:  # CMake has no kind of library that is a WebAssembly module.
        texts["CMakeLists.txt"] = recipes.cmake_lists(spec.name, spec.host, linked, runtime, images)
    for name, text in texts.items():
        (src / name).parent.mkdir(parents=True, exist_ok=True)
        (src / name).write_text(text, encoding="utf-8")


def _write_binaries(linked: Linked, spec: Spec, out: Path) -> None:
    """Writes weights.bin and the library. The weights are packed while the model's C compiles in the background."""
    target, src = spec.host, out / "src"
    with TemporaryDirectory(prefix="kiln-") as temporary, ThreadPoolExecutor(1) as background:
        objects = Path(temporary)
        model = background.submit(_compile_model, linked, target, src, objects)
        sections = {level.section: each.weights for level, each in zip(levels_of(target), linked.levels, strict=True)}
        sections |= {device.name: device.weights for device in linked.devices}
        fingerprint = write_weights(sections, out / "weights.bin")
        header = headers.build_header(spec, fingerprint, linked)
        (src / "kiln_build.h").write_text(header, encoding="utf-8")
        exports = toolchain.compile_baseline(src / "runtime/exports.c", target, objects / "exports.rt.o", headers=src)
        shared = [toolchain.runtime_object(name, target) for name in _shared_sources(linked, target)]
        with _attributing_errors(linked.libraries):
            parts, library = [*model.result(), exports, *shared], out / library_file(spec.name, target)
            toolchain.link_library(parts, target, library, linked.links, linked.uses_dlopen)


def _compile_model(linked: Linked, target: Target, src: Path, into: Path) -> list[Path]:
    groups = recipes.files_by_level(linked, target).items()
    return [path for level, files in groups for path in toolchain.compile_objects(src, files, level.target, into)]


@contextmanager
def _attributing_errors(backends: Iterable[str]) -> Iterator[None]:
    """Raises `BackendFailed` in place of an error of the C compiler or linker that names a file of a backend."""
    try:
        yield
    except CompilerBug as error:
        for backend in backends:
            if f"/{backend_folder(backend)}/" in error.detail:
                raise BackendFailed(f"The backend {backend!r} wrote bad C. {error.detail}", backend=backend) from None
        raise
