"""How this machine can run a bundle: on its own CPU, under an emulator that is on PATH, or not at all."""

import json
import platform
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.bundle.systems import system_of
from compiler.target import SYSTEMS, Target, host_arch, host_features, host_system, resolve_target
from compiler.verify.running import wine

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

    def environment(self, bundle: Path) -> AbstractContextManager[Mapping[str, str] | None]:
        """The variables that the command needs in order to run the bundle, or None if any will do."""
        return wine.environment(Path(self.words[0]), bundle) if self.emulator == wine.NAME else nullcontext()

    def path_of(self, bundle: Path) -> str:
        """Returns the bundle's folder, as the program that this command runs will see it."""
        return wine.DRIVE if self.emulator == wine.NAME else str(bundle.absolute())


def selftest_command(bundle: Path) -> Command:
    """Returns the command that runs the bundle's self-test. Raises `CannotRun`."""
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    target = resolve_target(manifest["target"])
    runner = runner_for(target, manifest)
    if target.attrs.libc == "glibc" and not glibc_root(target):
        package = _GLIBC[target.attrs.arch][1]
        raise CannotRun(f"The self-test needs glibc for {target.attrs.arch}, which Debian's package {package} has.")
    command = Command((*runner.words, f"{runner.path_of(bundle)}/{system_of(target).selftest}"), runner.emulator)
    if command.emulator and target.system == "linux":
        asked = subprocess.run([*command.words, "--check-cpu"], capture_output=True, text=True, errors="replace")
        if _LACKS in asked.stderr:
            raise unemulated(command.emulator, asked.stderr)
    return command


def runner_for(target: Target, manifest: Mapping[str, Any]) -> Command:
    """Returns the prefix of a command that runs a program for the target: empty, or an emulator. Raises `CannotRun`."""
    if not (obstacle := why_not_native(target)):
        return Command(())
    if target.system == "macos" or (host_system() != "linux" and not target.is_wasm):
        raise CannotRun(obstacle)
    if target.system == "windows":
        return _wine_for(target, obstacle)
    if manifest.get("links") or manifest["requires"].get("libraries"):
        raise CannotRun(f"{obstacle} A bundle that needs drivers or other libraries is not run under emulation.")
    name, package = ("node", "nodejs") if target.is_wasm else (f"qemu-{target.attrs.arch}", "qemu-user")
    if not (path := shutil.which(name) or shutil.which(f"{name}-static")):
        raise CannotRun(f"{obstacle} {name}, of the package {package}, is not on PATH.")
    if target.is_wasm:
        return Command((path,), name)
    root = glibc_root(target)
    return Command((path, "-cpu", _qemu_cpu(target), *(("-L", str(root)) if root else ())), name)


def _wine_for(target: Target, obstacle: str) -> Command:
    if lack := why_not_native(target.on_linux("glibc")):
        raise CannotRun(f"{obstacle} Wine would run it on this machine's own CPU. {lack}")
    if not (path := shutil.which(wine.NAME)):
        raise CannotRun(f"{obstacle} {wine.NAME}, of the packages wine and wine64, is not on PATH.")
    if not wine.can_reach_its_server():
        cause = "A sandbox keeps Wine from its own socket, as the service's must on a kernel before Linux 7.1."
        raise CannotRun(f"{obstacle} {cause}")
    return Command((path,), wine.NAME)


def why_not_native(target: Target) -> str | None:
    """Only Linux lists its CPU's features. On another system, the library itself refuses a CPU that lacks one."""
    system, arch = platform.system().replace("Darwin", "macOS"), host_arch()
    if target.system != host_system() and not target.is_wasm:
        return f"The library is for {SYSTEMS[target.system].title}, and this machine is {system}."
    if arch != target.attrs.arch:
        return f"The library is for {target.attrs.arch}, and this machine is {system} on {arch}."
    if not target.is_desktop and (missing := sorted(set(target.attrs.features).difference(host_features()))):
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
