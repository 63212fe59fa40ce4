"""The most that more threads can gain, from how many tasks each kernel has.

A kernel's tasks count as equal, so its time falls to that of the thread which takes the most of them. Memory and the
cost of a launch are left out, which makes this a bound and not a forecast.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from compiler.spec import KernelReport

THREADS = (8, 16, 64)


@dataclass(frozen=True)
class SpeedUp:
    """`kernel` is the one that loses the most time to idle threads."""

    threads: int
    bound: float
    kernel: str


def speed_ups(kernels: Sequence[KernelReport]) -> list[SpeedUp]:
    """There are none for a plan, or if a kernel's tasks are not known, as on a device."""
    alone = {kernel.name: (kernel.estimate_seconds or 0) * kernel.launches for kernel in kernels}
    tasks = {kernel.name: kernel.tasks for kernel in kernels if kernel.tasks}
    if len(tasks) < len(kernels) or not any(alone.values()):
        return []

    def with_threads(threads: int) -> SpeedUp:
        shared = {name: alone[name] * ceil(count / threads) / count for name, count in tasks.items()}
        worst = max(shared, key=lambda name: shared[name] - alone[name] / threads)
        return SpeedUp(threads, sum(alone.values()) / sum(shared.values()), worst)

    return list(map(with_threads, THREADS))
