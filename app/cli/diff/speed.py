"""Compares two benchmarks. These records are also what `--json` prints."""

import math
from collections import defaultdict
from dataclasses import dataclass

from app.cli.measured import case_name
from compiler.errors import counted
from compiler.spec import Benchmark

# Two processes differ by more than the rounds of one do, since their memory lies elsewhere.
_LEAST_NOISE = 0.1


@dataclass(frozen=True)
class KernelChange:
    """A kernel's time in one run. It is None on a side that has no kernel of that name."""

    name: str
    old_seconds: float | None
    new_seconds: float | None


@dataclass(frozen=True)
class Speed:
    """`change` and `noise` are shares of the old latency. `obstacle` says why the two cannot be compared.

    `drift` is how onnxruntime's latency changed, if it did the same work on both sides."""

    change: float
    noise: float
    drift: float | None
    obstacle: str | None
    is_slower: bool
    kernels: list[KernelChange]


def speed_of(old: Benchmark, new: Benchmark) -> Speed:
    """A slowdown counts if it is beyond the noise, and if the machine itself has not slowed enough to explain it."""
    ratio, noise = new.latency_ms / old.latency_ms, max(math.hypot(old.noise, new.noise), _LEAST_NOISE)
    obstacle = _obstacle(old, new)
    drift = None if obstacle else _drift(old, new)
    is_slower = not obstacle and ratio / (1 + max(drift or 0, 0)) > 1 + noise
    return Speed(ratio - 1, noise, drift, obstacle, is_slower, [] if obstacle else _kernels(old, new))


def _obstacle(old: Benchmark, new: Benchmark) -> str | None:
    before, after = old.hardware.model_dump(), new.hardware.model_dump()
    if fields := [name for name in before | after if before.get(name) != after.get(name)]:
        return f"the hardware differs in {' and '.join(fields)}"
    if old.threads != new.threads:
        return f"one had {counted(old.threads, 'thread')} and the other {new.threads}"
    if old.cases[0].dims != new.cases[0].dims:
        return f'one is of the case "{case_name(old.cases[0])}" and the other of "{case_name(new.cases[0])}"'
    return None


def _drift(old: Benchmark, new: Benchmark) -> float | None:
    before, after = old.onnxruntime, new.onnxruntime
    is_same_work = (old.work_sha256, before.version) == (new.work_sha256, after.version)
    return after.latency_ms / before.latency_ms - 1 if is_same_work and before.latency_ms and after.latency_ms else None


def _kernels(old: Benchmark, new: Benchmark) -> list[KernelChange]:
    """Returns the kernels of both sides, with the largest change first."""
    before, after = _seconds(old), _seconds(new)
    changes = [KernelChange(name, before.get(name), after.get(name)) for name in {**before, **after}]
    return sorted(changes, key=lambda it: -abs((it.new_seconds or 0) - (it.old_seconds or 0)))


def _seconds(benchmark: Benchmark) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for kernel in benchmark.kernels:
        seconds[kernel.name] += kernel.seconds
    return seconds
