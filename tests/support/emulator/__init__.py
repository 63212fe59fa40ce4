"""An NVIDIA card and its driver, emulated on the CPU. It shows what a bundle computes, and nothing of its speed.

The runtime opens `driver.c` as libcuda.so.1. NVRTC builds a bundle's images as always, and the same source is also
built for the CPU, behind `language.h`. The driver runs that build when it is given one of those images. A misaligned
access, or one past the end of a private array or of an allocation, stops the process.

Triton builds its kernels as always too. The driver holds each launch of one against its PTX and metadata, and then has
`interpreter.py` run its source.
"""

import ctypes
import re
import zlib
from collections import Counter
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pytest

from compiler.backends.cuda import Cuda
from compiler.backends.triton import building
from compiler.bundle import toolchain
from compiler.target import probe_host

ARCH = "sm_90"
HERE = Path(__file__).parent

_Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
_ASM = re.compile(r'\basm(?: volatile)?\("([\w.]+) ([^"]*)"(\s*:.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"[=+]?\w"\((.*?)\)\s*(?:[,:]|$)', re.DOTALL)
_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)\s*(?:\.maxntid (\d+))?", re.DOTALL)
_TRITON_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)\s*\.reqntid (\d+)", re.DOTALL)


class Card(ctypes.Structure):
    """The driver's `emulator`. `live` counts the objects that it has handed out and not got back."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("version", "devices", "capability", "shared_bytes")),
        *((name, ctypes.c_int) for name in ("misuses", "live", "captures")),
        ("hook", _Hook),
    )


class Emulator:
    def __init__(self, folder):
        self.folder, self.path = folder, folder / "libcuda.so.1"
        sources = (HERE / "driver.c", HERE / "threads.c")
        places = f'-DFOLDER="{folder}"', f'-DROOT="{HERE.parents[2]}"'
        _build(self.path, "-O2", *places, "-I", nvidia_headers(), *sources, "-ldl", "-lpthread")
        self.driver = ctypes.CDLL(str(self.path))
        self.card = Card.in_dll(self.driver, "emulator")

    @contextmanager
    def installed(self):
        """What is compiled within can run on the card, here and in child processes. Its settings are put back."""
        build_images, build_triton, card = Cuda.images, building.build, self.card
        settings, misuses = (card.version, card.devices, card.capability, card.shared_bytes), card.misuses

        def images(backend, source):
            built = build_images(backend, source)
            self._add_own(source, built)
            return built

        def triton_builds(kernels, attrs):
            builds = build_triton(kernels, attrs)
            for name, built in builds.items():
                self._add_triton(kernels[name].text, built)
            return builds

        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Cuda, "images", images)
                patch.setattr(building, "build", triton_builds)
                patch.setenv("KILN_CUDA_DRIVER", str(self.path))
                yield self
        finally:
            card.version, card.devices, card.capability, card.shared_bytes = settings
        assert card.misuses == misuses, "The emulated driver was misused, and has said how on stderr."

    def _file_of(self, image, suffix):
        return self.folder / f"{len(image)}-{zlib.adler32(image)}{suffix}"

    def _add_triton(self, source, built):
        name, parameters, threads = _TRITON_ENTRY.search(built.ptx.decode()).groups()
        assert set(re.findall(r"\.param (\S+)", parameters)) == {".u64"}
        (file := self._file_of(built.ptx, ".py")).write_text(source)
        for image in built.cubin, built.ptx:
            facts = name, parameters.count(".param"), threads, built.shared_bytes, file
            self._file_of(image, ".txt").write_text(" ".join(map(str, facts)))

    def _add_own(self, source, images):
        first, *others = (self._file_of(image, ".so") for image in images.values())
        if first.exists():
            return
        entries = [_entry(*found) for found in _ENTRY.findall(images["ptx"].decode())]
        file = first.with_suffix(".cpp")
        file.write_text("\n".join(['#include "language.h"', _ASM.sub(_as_call, source), *entries]))
        checks = ("-fsanitize=alignment,array-bounds", "-fsanitize-trap=all")
        _build(first, "-O1", "-ffp-contract=off", "-nostdinc++", "-fno-exceptions", *checks, "-I", HERE, file, "-lm")
        for other in others:
            other.unlink(missing_ok=True)
            other.symlink_to(first)

    @contextmanager
    def watched(self, fails=lambda function, count: 0):
        """Counts the calls of each function. One for which `fails` gives an error returns that and does nothing."""
        calls = Counter()

        def hook(name):
            function = name.decode().removesuffix("_v2")
            calls[function] += 1
            return fails(function, calls[function])

        self.card.hook = kept = _Hook(hook)
        try:
            yield calls
        finally:
            self.card.hook = _Hook()
            del kept


def nvidia_headers():
    return Path(metadata.distribution("nvidia-cuda-runtime-cu12").locate_file("nvidia/cuda_runtime/include"))


def _as_call(statement):
    """`asm("a.b %1, %0;" : "=r"(x) : "f"(y));` becomes `emulated::a_b(y, x);`, which `ptx.h` defines."""
    opcode, template, constraints = statement.groups()
    operands = _OPERAND.findall(constraints)
    arguments = (operands[int(number)] for number in re.findall(r"%(\d+)", template))
    return f"emulated::{opcode.replace('.', '_')}({', '.join(arguments)});"


def _entry(name, parameters, max_threads):
    count = parameters.count(".param")
    arguments = ", ".join(f"{'(char *)' * (i < 2)}p[{i}]" for i in range(count))
    run = f"[](const int64_t *p) {{ {name}({arguments}); }}"
    return f'extern "C" const entry entry_{name} = {{{run}, {count}, {max_threads or 1024}, emulated::prepare}};'


def _build(library, *arguments):
    host = probe_host()
    flags = (*toolchain._machine_flags(host, tuned=True), "-shared", "-fPIC", "-g0", "-rtlib=none", "-Wl,-z,defs")
    toolchain._zig(library, *flags, *arguments)
