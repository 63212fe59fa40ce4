"""The schedule of an index expression with no reduction. Neighbouring threads take neighbouring results."""

from dataclasses import dataclass

from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import ceil_divide, product, typical
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.gpu.builder import GpuBuilder, block_size
from compiler.spec import Precision
from compiler.target import GpuTarget

_AT_ONCE = 4  # Where results are plenty, a thread takes this many, and starts all their loads before its first store.


@dataclass(frozen=True)
class ThreadSweep(Config[GpuBuilder]):
    threads: int
    results_per_thread: int

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        assert stage.compute
        compute, threads, each = s.pack_for_vectors(stage.compute, False), self.threads, self.results_per_thread
        results = product(compute.shape)
        with s.tasks("block", [ceil_divide(results, threads * each)]) as (block,), s.threads(threads) as thread:
            first = block * threads * each + thread
            if each > 1:
                values = s.allocate("values", compute.value.dtype, [each])
                with s.loop("j", each) as j:
                    position = s.clamped("result", first + j * threads, results)
                    s.store(values[j], compute.over((), s.point(compute.axes, position)).value)
            with s.loop("j", each) as j, s.if_below("result", first + j * threads, results) as position:
                one = compute.over((), s.point(compute.axes, position))
                s.store(one.target, values[j] if each > 1 else one.value)

    def describe(self, stage: LoopFunction) -> str:
        share = "result" if self.results_per_thread == 1 else f"{self.results_per_thread} results"
        return f"A thread for each {share}, in blocks of {self.threads}."


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[ThreadSweep]:
    if stage.compute and stage.compute.reduction is None:
        results = product(stage.compute.shape)
        best = _AT_ONCE if typical(results) >= 2 * _AT_ONCE * target.busy_threads else 1
        yield from ((each != best, ThreadSweep(block_size(target, results), each)) for each in (1, _AT_ONCE))
