"""Describes this machine, for a benchmark or for a worker's announcement."""

import platform
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from compiler.spec import AttachedDevice, Hardware
from compiler.target import host_features, host_libc, usable_cpus
from compiler.verify.running import attached
from compiler.verify.running.forked import Crashed, in_fork


def this_machine(devices: Iterable[AttachedDevice]) -> Hardware:
    return Hardware(
        cpu=_cpu_name(),
        cpus=usable_cpus(),
        arch=platform.machine(),
        features=sorted(host_features()),
        libc=host_libc(),
        devices=list(devices),
    )


def attached_devices() -> list[AttachedDevice]:
    """A driver that crashes when it is asked has no device that a bundle could use."""
    devices = []
    for ask in (attached.cuda_cards, attached.opencl_devices):
        with suppress(Crashed, MemoryError, AttributeError):  # The last means that the driver lacks a function.
            devices += in_fork(ask)
    return devices


def _cpu_name() -> str:
    """Linux names an x86 processor. For Arm it gives only the numbers of the maker and the part."""
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in reversed(lines))}
    numbers = [f"{key} {fields[key]}" for key in ("CPU implementer", "CPU part", "uarch") if key in fields]
    return fields.get("model name") or ", ".join([platform.machine(), *numbers])
