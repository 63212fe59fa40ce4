"""Bundles for macOS. Nothing here can run one, so its files are read, and its C is run on Linux."""

import hashlib
import re
import struct
import sys
from pathlib import Path

import pytest
import ziglang

from compiler.bundle import toolchain
from compiler.bundle.load import load_model
from compiler.bundle.macho import finish
from compiler.errors import CompilerBug, GateFailed
from compiler.target import PRESETS
from tests.app.test_run_and_verify import answer
from tests.bundle import toy
from tests.bundle.programs import need, on_x86, run
from tests.bundle.test_threads import ALL_IS_WELL
from tests.cross.bundles import report
from tests.cross.test_emulation import RELU
from tests.support.kernels import compile_library
from tests.support.needs import emulator_for
from tests.support.networks import convnet
from tests.support.running import bundle
from tests.verify.test_divergence import failure

pytestmark = on_x86

ARM, INTEL = "aarch64-macos", "x86-64-v2-macos"
BINARIES = "libmodel.dylib", "selftest"


@pytest.fixture(scope="module", params=[ARM, INTEL])
def built(request):
    need("llvm-objdump")
    emulator_for("aarch64")
    model, spec, _ = convnet()
    with bundle(model, **spec, target=request.param, verify={}) as out:
        yield out


def commands(path):
    """The load commands, as LLVM reads them. It refuses a file whose commands and segments do not add up."""
    blocks = run("llvm-objdump", "--macho", "--private-headers", path).split("Load command ")[1:]
    return [dict(reversed(re.findall(r"^ *(\w+) (\S+)", block, re.M))) for block in blocks]


def command(path, **fields):
    (found,) = (each for each in commands(path) if fields.items() <= each.items())
    return found


def test_the_verdict_says_that_no_mac_has_run_it(built):
    found, requires = report(built, "verification"), report(built, "manifest")["requires"]
    assert (found["status"], found["how"]) == ("not_run", None)
    assert found["stand_in"] == {"status": "passed", "arch": requires["arch"]}
    assert "It has not run on a Mac. The same generated C passed" in found["reason"]
    assert ("under qemu-aarch64" in found["reason"]) == (requires["arch"] == "aarch64")
    assert {case["status"] for case in found["cases"]} == {"not_run"}
    assert "The library is for macOS, and this machine is Linux." in answer(2, "verify", built)["detail"]


def test_it_is_for_the_oldest_macos_that_the_manifest_names(built):
    manifest = report(built, "manifest")
    assert (manifest["library"], manifest["requires"]["os"]) == ("libmodel.dylib", "macos")
    for name in BINARIES:
        assert command(built / name, cmd="LC_BUILD_VERSION")["minos"] == manifest["requires"]["os_version"] == "11.0"
    assert command(built / "libmodel.dylib", cmd="LC_ID_DYLIB")["name"] == "@rpath/libmodel.dylib"


def test_it_imports_only_from_the_systems_library_and_exports_only_its_api(built):
    stub = (Path(ziglang.__file__).parent / "lib/libc/darwin/libSystem.tbd").read_text()
    arch = {"aarch64": "arm64e?", "x86_64": "x86_64"}[report(built, "manifest")["requires"]["arch"]]
    lists = re.findall(r"- targets: +\[([^]]*)\]\s+symbols: +\[([^]]*)\]", stub)
    offered = {
        x for targets, names in lists if re.search(f"{arch}-macos", targets) for x in re.findall(r"[\w$]+", names)
    }
    for name in BINARIES:
        assert command(built / name, cmd="LC_LOAD_DYLIB")["name"] == "/usr/lib/libSystem.B.dylib"
        wanted = set(run("llvm-nm", "--undefined-only", built / name).split())
        assert "_calloc" in wanted and wanted <= offered
    exported = re.findall(r" _([a-z]\w+)", run("llvm-objdump", "--macho", "--exports-trie", built / "libmodel.dylib"))
    assert set(exported) == set(re.findall(r"\b(model_[a-z_]+)\(", (built / "model.h").read_text()))


def test_nothing_rests_on_the_linkers_dso_handle(built):
    """Exported, it breaks the link of a C++ program. A destructor registered by it outlives `dlclose`, and crashes."""
    library = built / "libmodel.dylib"
    exported, symbols = run("llvm-objdump", "--macho", "--exports-trie", library), run("llvm-nm", library).split()
    assert "_model_run" in exported and "dso_handle" not in exported
    assert {"_atexit", "___cxa_atexit", "___dso_handle"}.intersection(symbols) == {"_atexit"}
    assert "__mod_term_func" not in run("llvm-objdump", "--section-headers", library)


@pytest.mark.parametrize("name", BINARIES)
def test_the_signature_has_the_hash_of_every_page(built, name):
    image, pointer = (built / name).read_bytes(), command(built / name, cmd="LC_CODE_SIGNATURE")
    start, last = int(pointer["dataoff"]), command(built / name, segname="__LINKEDIT")
    assert start + int(pointer["datasize"]) == int(last["fileoff"]) + int(last["filesize"]) == len(image)
    assert int(last["vmsize"], 16) >= int(last["filesize"])
    magic, _, count, slot, offset = struct.unpack_from(">5I", image, start)
    assert (magic, count, slot) == (0xFADE0CC0, 1, 0)
    directory = image[start + offset :]
    magic, length, _, flags, hashes, _, _, pages, limit, each, kind, _, bits = struct.unpack_from(">9I4B", directory)
    assert (magic, flags & 2, limit, each, kind) == (0xFADE0C02, 2, start, 32, 2)
    wanted = [hashlib.sha256(image[at : min(at + (1 << bits), limit)]).digest() for at in range(0, limit, 1 << bits)]
    assert pages == len(wanted) and directory[hashes:length] == b"".join(wanted)


def test_our_signature_has_the_form_of_the_linkers(tmp_path):
    """Macs are known to take what zig's linker writes for Apple silicon. Here that is taken off, and made anew."""
    need("llvm-objdump")
    compile_library({"empty.c": "int nothing;"}, PRESETS[ARM], path := tmp_path / "libempty.dylib")
    image, start = bytearray(path.read_bytes()), int(command(path, cmd="LC_CODE_SIGNATURE")["dataoff"])
    theirs, (count, size) = bytes(image[start:]), struct.unpack_from("<2I", image, 16)
    struct.pack_into("<2I", image, 16, count - 1, size - 16)
    image[16 + size : 32 + size] = bytes(16)
    path.write_bytes(image[:start])
    finish(path)

    def apart_from_pages(signature):
        fields = list(struct.unpack_from(">5I9I4B24x3Q", signature))
        del fields[17], fields[12], fields[6], fields[1]  # These follow from the size of a page, which the CPU decides.
        return fields, signature[108:].partition(b"\0")[0]

    assert apart_from_pages(path.read_bytes()[start:]) == apart_from_pages(theirs)


def test_a_call_that_the_oldest_macos_lacks_is_not_built(tmp_path):
    source = "#include <string.h>\nconst char *end(const char *text) { return strchrnul(text, 1); }"
    with pytest.raises(CompilerBug, match=r"only available on macOS 15\.4"):
        compile_library({"new.c": source}, PRESETS[ARM], tmp_path / "libnew.dylib")


def test_a_faulty_kernel_fails_the_compile(monkeypatch, tmp_path):
    error = failure(monkeypatch, tmp_path, lambda stage: True, target=INTEL)
    assert error.data["node"]["name"] == "bend" and "in a build of the same C" in error.detail


def test_no_gate_takes_it_for_verified():
    with (
        pytest.raises(GateFailed, match="It has not run on a Mac"),
        bundle(RELU, target=INTEL, verify={}, require={"verified": "any"}),
    ):
        pass


# With this as sys/sysctl.h, systems/macos.c builds on Linux.
DARWIN = """
#define clock_gettime_nsec_np(clock) \\
    ({ struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); t.tv_sec * 1000000000 + t.tv_nsec; })
#define sysctlbyname(...) -1
"""


def test_the_pool_sleeps_and_wakes_on_a_condition_variable(tmp_path):
    need("gcc")
    (tmp_path / "sys").mkdir()
    (tmp_path / "sys/sysctl.h").write_text(DARWIN)
    sources = [toolchain.RUNTIME / name for name in ("pool.c", "error.c", "systems/macos.c", "systems/posix.c")]
    driver = Path(toy.__file__).with_name("launches.c")
    run("gcc", "-O2", "-pthread", "-I.", "-iquote", toolchain.RUNTIME, driver, *sources, "-o", "launches", cwd=tmp_path)
    assert run(tmp_path / "launches") == ALL_IS_WELL


def test_model_py_loads_a_private_copy_as_it_would_on_a_mac(tmp_path, monkeypatch):
    def copies():
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if "libmac.so" in line]

    out = toy.build(tmp_path / "bundle", name="mac")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        model = load_model(out)
    (out / "libmac.so").write_bytes(b"")
    toy.assert_right(model, toy.feeds())
    assert copies() and all(re.search(r"/kiln-\w+/libmac.so \(deleted\)", line) for line in copies())
    model.close()
    assert not copies()
