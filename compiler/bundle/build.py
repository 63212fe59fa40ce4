"""Turns a linked model into the files of a bundle. The library is built from the very `src/` that is shipped."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.bundle import texts, toolchain
from compiler.bundle.linked import Linked
from compiler.bundle.manifest import write_manifest
from compiler.bundle.toolchain import RUNTIME
from compiler.bundle.weights import SECTION, write_weights
from compiler.errors import LimitExceeded
from compiler.ir.types import Signature
from compiler.spec import Spec

MAX_RANK = 16  # KILN_MAX_RANK

# These are the same in every library, and so are compiled once. Only exports.c knows the name and the weights.
_SHARED_SOURCES = ("api.c", "cpu.c", "cpu_count.c", "error.c", "pool.c", "tensors.c", "weights.c")
_RUNTIME_SOURCES = (*_SHARED_SOURCES, "exports.c")
_RUNTIME_HEADERS = ("kiln_program.h", "kiln_runtime.h", "kiln_types.h")


def build_bundle(linked: Linked, spec: Spec, model_sha256: str, out: Path) -> None:
    """Writes all but the evidence, which is `verify_bundle`'s. Files already in `out` are listed in the manifest."""
    _check_ranks(linked.signature)
    model_files = _write_sources(linked, spec, out / "src")
    _write_binaries(linked, spec, model_files, out)
    (out / f"{spec.name}.h").write_text(texts.public_header(spec.name, linked.signature), encoding="utf-8")
    for name in ("model.py", "__init__.py"):
        shutil.copyfile(RUNTIME / name, out / name)
    write_manifest(linked, spec, model_sha256, out)


def _check_ranks(signature: Signature) -> None:
    for port in (*signature.inputs, *signature.outputs):
        if port.type.rank > MAX_RANK:
            raise LimitExceeded(
                f"{port.name!r} has rank {port.type.rank}; an input or output can have at most {MAX_RANK} "
                "dimensions. Reshape it inside the model."
            )


def _write_sources(linked: Linked, spec: Spec, src: Path) -> list[Path]:
    """Fills `src`, and returns the model's own C files."""
    (src / "runtime").mkdir(parents=True, exist_ok=True)
    for name in (*_RUNTIME_SOURCES, *_RUNTIME_HEADERS):
        shutil.copyfile(RUNTIME / name, src / "runtime" / name)
    model_files = sorted(name for name in linked.sources if name.endswith(".c"))
    makefile = texts.makefile(spec.name, spec.host, model_files, _RUNTIME_SOURCES)
    for name, text in {**linked.sources, "Makefile": makefile}.items():
        (src / name).write_text(text, encoding="utf-8")
    return [src / name for name in model_files]


def _write_binaries(linked: Linked, spec: Spec, model_files: list[Path], out: Path) -> None:
    """Packs the weights while the C compiles."""
    target, src = spec.host, out / "src"
    with TemporaryDirectory(prefix="kiln-") as temporary, ThreadPoolExecutor(1) as background:
        objects = Path(temporary)
        model = background.submit(toolchain.compile_objects, model_files, target, objects)
        digest = write_weights({SECTION: linked.weights}, out / "weights.bin")
        (src / "kiln_build.h").write_text(texts.build_header(spec.name, target, digest), encoding="utf-8")
        exports = toolchain.compile_baseline(src / "runtime/exports.c", target, objects / "exports.rt.o", headers=src)
        shared = [toolchain.runtime_object(name, target) for name in _SHARED_SOURCES]
        toolchain.link_library([*model.result(), exports, *shared], target, out / f"lib{spec.name}.so")
