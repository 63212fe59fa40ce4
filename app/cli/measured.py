"""Describes a benchmark in words, so that `compile`, `explain` and `diff` show it alike."""

from collections.abc import Iterator

from rich.filesize import decimal

from compiler.errors import counted
from compiler.spec import Benchmark, duration
from compiler.spec.benchmark import CaseTime


def milliseconds(value: float) -> str:
    return duration(value / 1e3)


def case_name(case: CaseTime) -> str:
    return ", ".join([case.name, *(f"{name} = {size}" for name, size in case.dims.items())])


def benchmark_rows(benchmark: Benchmark) -> Iterator[tuple[str, str]]:
    """Yields a heading and a description for each figure."""
    first, *others = benchmark.cases
    spread = f"p99 {milliseconds(benchmark.p99_ms)}, noise {benchmark.noise:.0%}"
    yield "latency", f"{milliseconds(benchmark.latency_ms)} (median of {first.runs}; {spread}) for {case_name(first)}"
    for case in others:
        yield "", f"{milliseconds(case.latency_ms)} for {case_name(case)}"
    yield "onnxruntime", _peer(benchmark)
    yield "peak memory", decimal(benchmark.peak_memory_bytes)
    level = f", at the level {benchmark.level}" if benchmark.level else ""
    yield "measured on", f"{benchmark.hardware}, with {counted(benchmark.threads, 'thread')}{level}"
    for note in benchmark.notes:
        yield "", note


def _peer(benchmark: Benchmark) -> str:
    peer = benchmark.onnxruntime
    if peer.latency_ms is None:
        return f"not timed. {peer.reason}"
    return f"{milliseconds(peer.latency_ms)} on the CPU, {peer.latency_ms / benchmark.latency_ms:.2f} times as long"
