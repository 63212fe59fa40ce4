"""The target that describes this machine."""

import ctypes
import platform
from pathlib import Path

from compiler.errors import InvalidSpec
from compiler.target.kinds import AMX, FEATURES, SYSTEMS, Target
from compiler.target.presets import PRESETS, resolve_target

_CPUINFO, _CACHES = Path("/proc/cpuinfo"), Path("/sys/devices/system/cpu/cpu0/cache")
_ARCH_PRCTL, _GET_XCOMP_SUPP, _TILE_DATA = 158, 0x1021, 18  # These are x86-64's system call, its request and AMX's bit.
_PF_AVX2, _PF_AVX512F = 40, 41  # These are the numbers that Windows has for those features.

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
    if host_system() != "linux":
        return preset.attrs.features if (preset := _highest_preset()) else ()
    lines = _CPUINFO.read_text().splitlines()
    flags = next((line.split() for line in lines if line.startswith(("flags", "Features"))), [])
    listed = tuple(name for name in FEATURES.get(host_arch(), ()) if _LINUX_NAMES.get(name, name) in flags)
    return tuple(name for name in listed if name not in AMX or _linux_offers_amx())


def unreported_features() -> set[str]:
    """The features of which this machine's system says nothing. Only a library's own check of the CPU finds them."""
    if host_system() == "linux":
        return set()
    return set(FEATURES["x86_64"]).difference(PRESETS["x86-64-v4"].attrs.features)


def _highest_preset() -> Target | None:
    """Windows and macOS have no list of the CPU's features, but answer for one that marks each preset."""
    match host_system(), host_arch():
        case "windows", "x86_64":
            has = ctypes.CDLL("kernel32").IsProcessorFeaturePresent
            name = "x86-64-v4" if has(_PF_AVX512F) else "x86-64-v3" if has(_PF_AVX2) else "x86-64-v2"
        case "macos", "x86_64":
            name = "x86-64-v4" if _mac_has("avx512bw") else "x86-64-v3" if _mac_has("avx2_0") else "x86-64-v2"
        case "macos", "aarch64":
            name = "aarch64-i8mm" if _mac_has("arm.FEAT_I8MM") and _mac_has("arm.FEAT_BF16") else "aarch64"
        case _:
            return None
    return PRESETS[f"{name}-{host_system()}"]


def _mac_has(feature: str) -> bool:
    """A name that this release of macOS does not know leaves the value at 0."""
    value, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    name, no_new_value = f"hw.optional.{feature}".encode(), (None, ctypes.c_size_t())
    ctypes.CDLL("libSystem.B.dylib").sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), *no_new_value)
    return bool(value)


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
    if preset := _highest_preset():
        return preset
    if host_system() != "linux" or host_arch() not in SYSTEMS["linux"].archs:
        raise InvalidSpec(
            f"This machine is {platform.system()} on {platform.machine()}, for which there is no target. Name the one "
            "that the model will run on, as in `--target x86-64-v3`."
        )
    attrs = {"arch": host_arch(), "libc": host_libc(), "features": host_features(), **_caches()}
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
