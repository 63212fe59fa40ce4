"""The spec's `require`. Each gate is checked as soon as its figure is known."""

from collections.abc import Mapping
from typing import Any

from compiler.errors import GateFailed
from compiler.spec import Benchmark, Placement, Require


def check_placement(require: Require, placement: Placement) -> None:
    offload, copies = placement.summary.offload, placement.inner_copies
    where = f" at the level {placement.level}" if placement.level else ""
    if require.min_offload is not None and offload < require.min_offload:
        fact = f"{offload:.1%} of the FLOPs are outside native{where}"
        raise _missed("min_offload", require.min_offload, offload, fact)
    if require.max_copies is not None and copies > require.max_copies:
        raise _missed("max_copies", require.max_copies, copies, f"the copies between devices number {copies}")


def check_memory(require: Require, memory_bytes: int) -> None:
    if require.max_memory_bytes is not None and memory_bytes > require.max_memory_bytes:
        raise _missed("max_memory_bytes", require.max_memory_bytes, memory_bytes, f"a run takes {memory_bytes} bytes")


def check_verification(require: Require, report: Mapping[str, Any]) -> None:
    if require.verified and report["status"] != "passed":
        why = report["reason"].rstrip(".")
        raise _missed("verified", require.verified, report["status"], f"verification was not run. {why}")
    if require.verified == "native" and report["how"] != "native":
        fact = f"the library was verified under {report['emulator']}. Require `any`, or compile on such a machine"
        raise _missed("verified", require.verified, report["how"], fact)


def check_latency(require: Require, benchmark: Benchmark) -> None:
    if require.max_latency_ms is not None and benchmark.latency_ms > require.max_latency_ms:
        threads = "one thread" if benchmark.threads == 1 else f"{benchmark.threads} threads"
        fact = f"the median run takes {benchmark.latency_ms:g} ms with {threads} on {benchmark.hardware}"
        raise _missed("max_latency_ms", require.max_latency_ms, benchmark.latency_ms, fact)


def _missed(gate: str, required: object, found: object, fact: str) -> GateFailed:
    return GateFailed(f"require.{gate} is {required}, but {fact}.", gate=gate, required=required, found=found)
