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
from compiler.bundle.toolchain import RUNTIME
from compiler.bundle.weights import write_weights
from compiler.errors import BackendFailed, CompilerBug, InvalidSpec, LimitExceeded
from compiler.link.levels import levels_of
from compiler.link.linked import Linked, backend_folder
from compiler.spec import Spec
from compiler.target import Target

MAX_WASM_BYTES = (2 << 30) - (1 << 20)  # Its allocator may take twice a context's size, and there are 4 GiB in all.

# These are the same in every library, and so are compiled once. Only exports.c knows the name and the weights.
_SHARED_SOURCES = (
    *("api.c", "checksum.c", "cpu.c", "cpu_count.c", "error.c", "pool.c"),
    *("profile.c", "routines.c", "tensors.c", "weights.c"),
)
_FORK_GUARD = "fork_guard.c", "libkiln_fork_guard.so.1"
_RUNTIME_HEADERS = ("kiln_backend.h", "kiln_program.h", "kiln_runtime.h", "kiln_types.h")


def build_bundle(linked: Linked, spec: Spec, model_sha256: str, out: Path) -> None:
    """Writes all but the evidence, which is `verify_bundle`'s. Files already in `out` are listed in the manifest."""
    if spec.host.is_wasm:
        _check_addresses(linked)
    if linked.uses_openmp:
        linked = replace(linked, runtime_links=[toolchain.runtime_library(*_FORK_GUARD, spec.host)])
    _carry_libraries(linked, spec, out)
    _write_sources(linked, spec, out / "src")
    _write_binaries(linked, spec, out)
    (out / f"{spec.name}.h").write_text(headers.public_header(spec.name, spec.host, linked), encoding="utf-8")
    for name in ("model.mjs",) if spec.host.is_wasm else ("model.py", "__init__.py"):
        shutil.copyfile(RUNTIME / name, out / name)
    selftest = toolchain.selftest_program(spec.host, is_static=spec.host.attrs.libc == "musl")
    shutil.copyfile(selftest, out / "selftest")
    (out / "selftest").chmod(0o755)
    write_manifest(linked, spec, model_sha256, out)


def _check_addresses(linked: Linked) -> None:
    own, ports = (
        memory_bytes(linked),
        sum(p.type.max_bytes for p in (*linked.signature.inputs, *linked.signature.outputs)),
    )
    if own + ports > MAX_WASM_BYTES:
        raise LimitExceeded(
            f"wasm32 has 32-bit addresses, and a model can take {MAX_WASM_BYTES} bytes there. This one takes {own}, "
            f"and {ports} more for its largest inputs and outputs. Lower its largest sizes, or quantise its weights."
        )


def _carry_libraries(linked: Linked, spec: Spec, out: Path) -> None:
    for name, path in linked.carried.items():
        if path.name == f"lib{spec.name}.so":
            raise InvalidSpec(f"name: the bundle carries a backend's library {name}. Choose another name.")
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, out / name)


def _shared_files(linked: Linked) -> list[str]:
    return [*_SHARED_SOURCES, *["openmp.c"] * linked.uses_openmp, *runtime_files(linked.devices), *_RUNTIME_HEADERS]


def _shared_sources(linked: Linked) -> list[str]:
    return [name for name in _shared_files(linked) if name.endswith(".c")]


def _write_sources(linked: Linked, spec: Spec, src: Path) -> None:
    (src / "runtime").mkdir(parents=True, exist_ok=True)
    for name in (*_shared_files(linked), "exports.c", *_FORK_GUARD[:1] * linked.uses_openmp):
        shutil.copyfile(RUNTIME / name, src / "runtime" / name)
    images = write_device_sources(linked.devices, src) if linked.devices else []
    recipe = recipes.Recipe(spec.name, spec.host, linked, [*_shared_sources(linked), "exports.c"], images)
    for name, text in {**linked.sources, **recipe.files()}.items():
        (src / name).parent.mkdir(parents=True, exist_ok=True)
        (src / name).write_text(text, encoding="utf-8")


def _write_binaries(linked: Linked, spec: Spec, out: Path) -> None:
    """Packs the weights while the C compiles."""
    target, src = spec.host, out / "src"
    with TemporaryDirectory(prefix="kiln-") as temporary, ThreadPoolExecutor(1) as background:
        objects = Path(temporary)
        model = background.submit(_compile_model, linked, target, src, objects)
        sections = {level.section: each.weights for level, each in zip(levels_of(target), linked.levels, strict=True)}
        sections |= {device.name: device.weights for device in linked.devices}
        fingerprint = write_weights(sections, out / "weights.bin")
        header = headers.build_header(spec.name, target, fingerprint, linked)
        (src / "kiln_build.h").write_text(header, encoding="utf-8")
        exports = toolchain.compile_baseline(src / "runtime/exports.c", target, objects / "exports.rt.o", headers=src)
        shared = [toolchain.runtime_object(name, target) for name in _shared_sources(linked)]
        with _blaming(linked.libraries):
            library = out / toolchain.library_file(spec.name, target)
            toolchain.link_library(
                [*model.result(), exports, *shared], target, library, linked.links, linked.uses_dlopen
            )


def _compile_model(linked: Linked, target: Target, src: Path, into: Path) -> list[Path]:
    groups = recipes.files_by_level(linked, target).items()
    return [path for level, files in groups for path in toolchain.compile_objects(src, files, level.target, into)]


@contextmanager
def _blaming(backends: Iterable[str]) -> Iterator[None]:
    """The C compiler and the linker both name the file at fault, and a backend's files are in its own folder."""
    try:
        yield
    except CompilerBug as error:
        for backend in backends:
            if f"/{backend_folder(backend)}/" in error.detail:
                raise BackendFailed(f"The backend {backend!r} wrote bad C. {error.detail}", backend=backend) from None
        raise
