"""What this machine is, and the most that its cores can do: the roofline."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from compiler.target import probe_host
from tests.support.kernels import compile_library

_SUMS, _STEPS, _STREAM_BYTES = 12, 1 << 22, 1 << 28

# The compiler's own flags forbid fusing a multiplication with an addition, which would halve the peak.
_SOURCE = """
#pragma clang fp contract(fast)
typedef float vector __attribute__((vector_size(BYTES), aligned(4)));

__attribute__((visibility("default"))) float multiply(long steps, float factor) {
    vector sums[SUMS];
    for (int n = 0; n < SUMS; n++) sums[n] = (vector){0} + factor * n;
    for (long step = 0; step < steps; step++)
        _Pragma("unroll") for (int n = 0; n < SUMS; n++) sums[n] = sums[n] * factor + factor;
    for (int n = 1; n < SUMS; n++) sums[0] += sums[n];
    return __builtin_reduce_max(sums[0]);
}

__attribute__((visibility("default"))) float stream(const vector *data, long bytes) {
    vector sums[4] = {0};
    for (long at = 0; at < bytes / BYTES; at += 4)
        for (int n = 0; n < 4; n++) sums[n] += data[at + n];
    return __builtin_reduce_max(sums[0] + sums[1] + sums[2] + sums[3]);
}
"""


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    """Of float32 multiply-adds in registers."""
    bytes_per_second: float
    """Read from main memory."""


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    told = (f"{key} {facts[key]}" for key in ("cpu family", "model", "CPU part") if key in facts)
    return f"{facts.get('model name', 'A CPU')} ({', '.join([*told, probe_host().keys[0]])})"


def measure_roofline(threads: int) -> Roofline:
    """The best of several tries, with all the threads at work."""
    target = probe_host()
    with TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        source = _SOURCE.replace("BYTES", str(target.vector_bytes)).replace("SUMS", str(_SUMS))
        compile_library({"roofline.c": source}, target, Path(folder, "roofline.so"))
        library, data = ctypes.CDLL(f"{folder}/roofline.so"), np.ones((threads, _STREAM_BYTES // 4), np.float32)

        def rate(work: int, task: Callable[[np.ndarray], object]) -> float:
            seconds = []
            for _ in range(9):
                start = time.perf_counter()
                list(pool.map(task, data))
                seconds.append(time.perf_counter() - start)
            return threads * work / min(seconds)

        flops = _STEPS * _SUMS * target.vector_bytes // 2
        return Roofline(
            rate(flops, lambda _: library.multiply(ctypes.c_long(_STEPS), ctypes.c_float(0.5))),
            rate(_STREAM_BYTES, lambda row: library.stream(row.ctypes, ctypes.c_long(_STREAM_BYTES))),
        )
