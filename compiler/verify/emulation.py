"""How this machine can run a bundle: on its own CPU, under an emulator that is on PATH, or not at all."""

import json
import platform
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.target import Target, host_features, resolve_target

# This has each architecture's glibc loader, and the Debian package that provides it on other architectures.
_GLIBC = {
    "x86_64": ("lib64/ld-linux-x86-64.so.2", "libc6-amd64-cross"),
    "aarch64": ("lib/ld-linux-aarch64.so.1", "libc6-arm64-cross"),
    "riscv64": ("lib/ld-linux-riscv64-lp64d.so.1", "libc6-riscv64-cross"),
}
_LACKS = "This CPU lacks "  # The refusal in runtime/cpu.c starts with these words.


class CannotRun(Exception):
    """The message says what this machine lacks."""


@dataclass(frozen=True)
class Command:
    """A command line. `emulator` is None if it runs natively. Times under an emulator say nothing of the target's."""

    words: tuple[str, ...]
    emulator: str | None = None


def selftest_command(bundle: Path) -> Command:
    """Returns the command that runs the bundle's self-test. Raises `CannotRun`."""
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    target = resolve_target(manifest["target"])
    runner = runner_for(target, manifest)
    if target.attrs.libc == "glibc" and not glibc_root(target):
        package = _GLIBC[target.attrs.arch][1]
        raise CannotRun(f"The self-test needs glibc for {target.attrs.arch}, which Debian's package {package} has.")
    command = Command((*runner.words, str(bundle.absolute() / "selftest")), runner.emulator)
    if command.emulator and not target.is_wasm:
        asked = subprocess.run([*command.words, "--check-cpu"], capture_output=True, text=True, errors="replace")
        if _LACKS in asked.stderr:
            raise unemulated(command.emulator, asked.stderr)
    return command


def runner_for(target: Target, manifest: Mapping[str, Any]) -> Command:
    """Returns the prefix of a command that runs a program for the target: empty, or an emulator. Raises `CannotRun`."""
    if not (obstacle := why_not_native(target)):
        return Command(())
    if manifest.get("links") or manifest["requires"].get("libraries"):
        raise CannotRun(f"{obstacle} A bundle that needs drivers or other libraries is not run under emulation.")
    name, package = ("node", "nodejs") if target.is_wasm else (f"qemu-{target.attrs.arch}", "qemu-user")
    if not (path := shutil.which(name) or shutil.which(f"{name}-static")):
        raise CannotRun(f"{obstacle} {name}, of the package {package}, is not on PATH.")
    if target.is_wasm:
        return Command((path,), name)
    root = glibc_root(target)
    return Command((path, "-cpu", _qemu_cpu(target), *(("-L", str(root)) if root else ())), name)


def why_not_native(target: Target) -> str | None:
    system, arch = platform.system(), platform.machine()
    if (system, arch) != ("Linux", target.attrs.arch):
        return f"The library is for {target.attrs.arch}, and this machine is {system} on {arch}."
    if missing := sorted(set(target.attrs.features).difference(host_features())):
        return f"This machine's CPU lacks {', '.join(missing)}."
    return None


def glibc_root(target: Target) -> Path | None:
    """Returns the folder under which the target's glibc is installed on this machine, if it is."""
    if target.attrs.libc != "glibc":
        return None
    roots = Path("/"), Path(f"/usr/{target.attrs.arch}-linux-gnu")
    return next((root for root in roots if (root / _GLIBC[target.attrs.arch][0]).exists()), None)


def unemulated(emulator: str, refusal: str) -> CannotRun:
    """Returns the error for an emulator that lacks CPU features, which it reads from the library's `refusal`."""
    features = refusal.partition(_LACKS)[2].partition(", which")[0]
    return CannotRun(f"Neither this machine's CPU nor its {emulator} has all that the library needs: {features}.")


def _qemu_cpu(target: Target) -> str:
    """Returns a CPU model no richer than the target where every qemu has one, so that stray instructions are caught."""
    if target.attrs.arch == "riscv64":
        return "rv64"
    return "cortex-a53" if target.keys[0] == "neon" else "max"
