"""The target that describes this machine."""

import ctypes
import platform
from pathlib import Path

from compiler.errors import InvalidSpec
from compiler.target.kinds import AMX, FEATURES, SYSTEMS, Target
from compiler.target.presets import resolve_target

_ARCHS = ("x86_64", "aarch64", "riscv64")
_CPUINFO, _CACHES = Path("/proc/cpuinfo"), Path("/sys/devices/system/cpu/cpu0/cache")
_ARCH_PRCTL, _GET_XCOMP_SUPP, _TILE_DATA = 158, 0x1021, 18  # These are x86-64's system call, its request and AMX's bit.

# These features have another name in Linux than in the C compilers.
_LINUX_NAMES = {
    "amx-bf16": "amx_bf16",
    "amx-int8": "amx_int8",
    "amx-tile": "amx_tile",
    "avx512bf16": "avx512_bf16",
    "avx512vnni": "avx512_vnni",
    "avxvnni": "avx_vnni",
    "bmi": "bmi1",
    "dotprod": "asimddp",
    "lzcnt": "abm",
    "neon": "asimd",
    "sahf": "lahf_lm",
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
}


def host_features() -> tuple[str, ...]:
    """The features of this machine that a target can name. There are none on a machine that no target describes."""
    if platform.system() != "Linux":
        return ()
    lines = _CPUINFO.read_text().splitlines()
    flags = next((line.split() for line in lines if line.startswith(("flags", "Features"))), [])
    listed = tuple(name for name in FEATURES.get(platform.machine(), ()) if _LINUX_NAMES.get(name, name) in flags)
    return tuple(name for name in listed if name not in AMX or _linux_offers_amx())


def _linux_offers_amx() -> bool:
    """A sandbox may list the CPU's AMX and yet let no process use it. Asking this changes nothing in the process."""
    offered = ctypes.c_uint64()
    ctypes.CDLL(None).syscall(ctypes.c_long(_ARCH_PRCTL), ctypes.c_long(_GET_XCOMP_SUPP), ctypes.byref(offered))
    return bool(offered.value >> _TILE_DATA & 1)


def host_system() -> str:
    """This machine's operating system, by the name that a target gives it."""
    return platform.system().lower().replace("darwin", "macos")


def host_arch() -> str:
    """This machine's architecture, by the name that a target gives it. Windows and macOS have names of their own."""
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name := platform.machine().lower(), name)


def host_libc() -> str:
    """This machine's C library. On Linux, Python detects only glibc, so any other is taken to be musl."""
    if (system := host_system()) in ("windows", "macos"):
        return SYSTEMS[system].libcs[0]
    return "glibc" if platform.libc_ver()[0] == "glibc" else "musl"


def probe_host() -> Target:
    if platform.system() != "Linux" or platform.machine() not in _ARCHS:
        raise InvalidSpec(
            f"This machine is {platform.system()} on {platform.machine()}; libraries are built for Linux on "
            f"{', '.join(_ARCHS)}. Name the target that the model will run on, as in `--target x86-64-v3`."
        )
    attrs = {"arch": platform.machine(), "libc": host_libc(), "features": host_features(), **_caches()}
    return resolve_target({"kind": "cpu", **attrs})


def _caches() -> dict[str, int]:
    """Cache sizes, where the kernel publishes them; the schema's defaults stand for the rest."""
    found = {}
    for size in sorted(_CACHES.glob("index*/size")):
        level, kind = (size.with_name(name).read_text().strip() for name in ("level", "type"))
        kibibytes = int(size.read_text().strip().removesuffix("K"))
        if level in ("1", "2") and kind != "Instruction" and kibibytes:
            found[f"l{level}_bytes"] = kibibytes << 10
    return found
