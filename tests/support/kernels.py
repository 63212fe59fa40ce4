"""Runs loop functions as C, without a bundle."""

import ctypes
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.bundle.toolchain import compile_objects, link_library
from compiler.codegen.helpers import helper_header
from compiler.codegen.kernel import print_kernel
from compiler.target import Target, host_libc, probe_host, resolve_target
from compiler.verify.running.emulation import why_not_native

_VISIBLE = '#include "helpers.h"\n#pragma GCC visibility push(default)\n'


def compile_library(sources, target, library):
    """Builds C files and headers, given by name. A symbol is exported only if it has default visibility."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, text in sources.items():
            (folder / name).write_text(text)
        link_library(compile_objects(folder, [x for x in sources if x.endswith(".c")], target, folder), target, library)


def runnable(preset):
    """The preset if this machine can run it. Its vector types are right on any CPU, so otherwise the machine's own."""
    target = resolve_target(preset)
    if not why_not_native(target) and target.attrs.libc == host_libc():
        return target
    return probe_host()


def scheduled_as(preset, monkeypatch):
    """A target that runs here and gets the preset's schedules. An instruction that is lacking is then plain C."""
    keys = resolve_target(preset).keys
    monkeypatch.setattr(Target, "keys", property(lambda _: keys))
    return runnable(preset)


def callables(functions, target, dims):
    """For each function, one that takes an array for each of its buffers. `dims` gives the run-time sizes."""
    slots = {dim: slot for slot, dim in enumerate(dims)}
    printed = [print_kernel(each, f"k{n}_test", slots) for n, each in enumerate(functions)]
    with TemporaryDirectory() as folder:
        code, header = "\n".join(each.text for each in printed), helper_header([each.uses for each in printed])
        compile_library({"kernels.c": _VISIBLE + code, "helpers.h": header}, target, Path(folder, "kernels.so"))
        library = ctypes.CDLL(Path(folder, "kernels.so"))
    if "amx-tile" in target.attrs.features:  # A bundle's runtime would ask Linux for this permission.
        assert ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0

    def bound(function, symbol):
        def call(arrays):
            pointers = (ctypes.c_void_p * len(arrays))(*(arrays[param].ctypes.data for param in function.params))
            assert symbol(pointers, (ctypes.c_ssize_t * len(dims))(*dims.values()), None, ctypes.c_ssize_t(0)) is None

        symbol.restype = ctypes.c_char_p
        return call

    return [bound(each, library[f"k{n}_test"]) for n, each in enumerate(functions)]
