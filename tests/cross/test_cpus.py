"""What `kiln probe` finds, and what a bundle says on a CPU that is not enough for it."""

import os
import platform
import re
import sys

import pytest

from compiler.bundle import toolchain
from compiler.codegen.helpers import helper_header
from compiler.codegen.kernel import print_kernel
from compiler.errors import InvalidSpec
from compiler.schedule.intrinsics import available
from compiler.schedule.intrinsics.tiles import DEPTH
from compiler.target import PRESETS, host, probe_host, resolve_target
from compiler.verify.running.emulation import glibc_root
from tests.bundle import toy
from tests.bundle.programs import on_x86, run
from tests.cross.bundles import on_cpu
from tests.support.needs import emulator_for

PI_4 = "processor\t: 0\nBogoMIPS\t: 108.00\nFeatures\t: fp asimd evtstrm crc32 cpuid\n"
GRAVITON = "processor\t: 0\nFeatures\t: fp asimd evtstrm aes atomics fphp asimdhp asimdrdm lrcpc asimddp ssbs\n"
GRAVITON_4 = f"{GRAVITON.rstrip()} sve sve2 svei8mm svebf16 i8mm bf16\n"
RISCV = "processor\t: 0\nhart\t\t: 1\nisa\t\t: rv64imafdc_zicntr_zicsr\nmmu\t\t: sv39\n"
NEHALEM = "processor\t: 0\nflags\t\t: fpu sse sse2 pni ssse3 cx16 sse4_1 sse4_2 popcnt lahf_lm\n"


@pytest.mark.parametrize(
    ("arch", "libc", "cpuinfo", "caches", "preset"),
    [
        ("aarch64", "glibc", PI_4, [], "aarch64"),
        ("aarch64", "", GRAVITON, [(1, "Data", 64), (1, "Instruction", 32), (2, "Unified", 1024)], "graviton2-musl"),
        ("aarch64", "glibc", GRAVITON_4, [(1, "Data", 64), (2, "Unified", 2048)], "graviton4"),
        ("riscv64", "glibc", RISCV, [(2, "Unified", 0)], "riscv64"),
        ("x86_64", "glibc", NEHALEM, [(2, "Unified", 256), (3, "Unified", 8192)], "x86-64-v2"),
    ],
)
def test_the_probe_reads_each_architecture(monkeypatch, tmp_path, arch, libc, cpuinfo, caches, preset):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    for number, (level, kind, size) in enumerate(caches):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in {"level": level, "type": kind, "size": f"{size}K"}.items():
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(host, "_CACHES", tmp_path)
    monkeypatch.setattr(platform, "machine", lambda: arch)
    monkeypatch.setattr(platform, "libc_ver", lambda: (libc, ""))
    assert probe_host() == PRESETS[preset]


@pytest.mark.parametrize(("is_offered", "preset"), [(True, "x86-64-v4-amx"), (False, "x86-64-v4-bf16")])
def test_the_probe_names_amx_only_where_linux_offers_it(monkeypatch, tmp_path, is_offered, preset):
    vectors = "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave avx512f avx512bw avx512cd avx512dq avx512vl"
    (tmp_path / "cpuinfo").write_text(
        f"{NEHALEM.rstrip()} {vectors} avx512_vnni avx512_bf16 amx_bf16 amx_tile amx_int8"
    )
    monkeypatch.setattr(host, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(host, "_linux_offers_amx", lambda: is_offered)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert probe_host().attrs.features == PRESETS[preset].attrs.features


def test_the_probe_refuses_a_machine_that_no_target_describes(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "armv7l")
    with pytest.raises(InvalidSpec, match="Linux on armv7l"):
        probe_host()


def test_every_preset_can_be_spelt_out_or_in_capitals():
    for name, target in PRESETS.items():
        assert resolve_target(target.describe()) == resolve_target(f" {name.upper()} ") == target


def test_a_libc_must_fit_its_architecture():
    with pytest.raises(InvalidSpec, match="wasm32 does not go with musl"):
        resolve_target({"preset": "wasm32", "libc": "musl"})


@on_x86
def test_an_x86_cpu_that_lacks_a_feature_is_told_which(tmp_path):
    out = toy.build(tmp_path / "bundle", target="x86-64-v3")
    toy.verify(out, target="x86-64-v3")
    lacking = "This CPU lacks avx, avx2, bmi, bmi2, f16c, fma, lzcnt, movbe, xsave, which the library needs."
    assert lacking in on_cpu("Nehalem", out / "selftest", status=1)
    assert "sse4.2" in on_cpu("qemu64", out / "selftest", "--check-cpu", status=1)
    assert "This CPU lacks fma, which" in on_cpu("max,-fma", out / "selftest", status=1)
    assert "can run" in on_cpu("max", out / "selftest", "--check-cpu")
    script = "import model; model.Model()"
    env = {**os.environ, "OPENBLAS_CORETYPE": "Nehalem"}  # numpy's BLAS may otherwise pick code that the CPU lacks.
    assert f"RuntimeError: {lacking}" in on_cpu("Nehalem", sys.executable, "-Bc", script, cwd=out, env=env, status=1)


def test_an_arm_cpu_that_lacks_a_feature_is_told_which(tmp_path):
    emulator_for("aarch64")
    out = toy.build(tmp_path / "bundle", target="raspberry-pi-5")
    toy.verify(out, target="raspberry-pi-5")
    qemu = "qemu-aarch64", "-L", glibc_root(PRESETS["aarch64"]), "-cpu"
    assert "This CPU lacks dotprod, which" in run(*qemu, "cortex-a72", out / "selftest", status=1)
    assert "passed" in run(*qemu, "max", out / "selftest")


def test_arms_tiles_keep_their_sums_in_registers(tmp_path):
    """In the tallest tile of each width, the loop does not touch the stack."""
    target = PRESETS["aarch64-i8mm"]
    own = {name: each for name, each in available(target).items() if each.key != "cpu"}
    tallest = {re.sub(r"\d+x", "", name): (name, each) for name, each in own.items()}.values()
    printed = [print_kernel(each.implementation, f"k{n}", {DEPTH: 0}) for n, (_, each) in enumerate(tallest)]
    (tmp_path / "tiles.c").write_text(helper_header([x.uses for x in printed]) + "".join(x.text for x in printed))
    flags = *toolchain._machine_flags(target, tuned=True), *toolchain._compile_flags(target)
    toolchain._zig(tmp_path / "tiles.s", *flags, "-iquote", toolchain.RUNTIME, "-S", tmp_path / "tiles.c")
    functions = re.findall(r"^k\d+:(.*?)\.Lfunc_end", (tmp_path / "tiles.s").read_text(), re.S | re.M)
    for (name, each), text in zip(tallest, functions, strict=True):
        (loop,) = (
            found[2] for found in re.finditer(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\tb\.\w+\t\1\b", text, re.S | re.M)
        )
        products = re.findall(r"\t(?:fmla|sdot|addp|bfdot|smmla|bfmmla)\t", loop)
        lanes_for_each = each.group if each.result.dtype in each.operands else 1
        assert len(products) == each.result.size * lanes_for_each // 4 * (1 + each.unpacks), name
        assert "[sp" not in loop, name
