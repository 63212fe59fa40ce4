"""onnxruntime's side of a benchmark. It is only there for comparison, so no failure of its own fails the compile."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnxruntime

from compiler.verify.oracle.answers import Refused, Tensors, adapted_model, raising
from compiler.verify.running.hosting import Hosted, hosted
from compiler.verify.timing import sides
from compiler.verify.timing.workloads import Workload

PAUSE_SECONDS = 0.1  # Idle threads spin for a while, and would slow the other side's turn.


class Peer(ExitStack):
    """`reason` is the last thing that went wrong. `constants` are the inputs that the library does not take."""

    version: str = onnxruntime.__version__

    def __init__(self, model: Path, threads: int, constants: Tensors, workloads: Sequence[Workload]) -> None:
        super().__init__()
        self.reason: str | None = None
        self._pause = PAUSE_SECONDS if threads > 1 else 0
        self._feeds = {each.case.name: {**constants, **each.case.feeds} for each in workloads}
        self._warm: set[str] = set()
        self._side: Hosted | None = None
        for relabel in (False, True):
            with self._trying("load the model"):
                source = adapted_model(model, list(self._feeds.values()), (), relabel=relabel)
                self._side = self.enter_context(hosted(sides.__file__, "OnnxRuntime", source, model.parent, threads))
                break

    def turn(self, workload: Workload, seconds: float) -> list[float]:
        """Returns each run's time, or none if onnxruntime cannot run the case. It is given any state as inputs."""
        name, times = workload.case.name, []
        if self._side:
            time.sleep(self._pause)
            with self._trying(f"run the case {name!r}"):
                if name not in self._warm:
                    self._side.call("turn", [self._feeds[name]], 0)
                    self._warm.add(name)
                times = self._side.call("turn", [self._feeds[name]], seconds)
            time.sleep(self._pause)
        return times

    def peak_memory_bytes(self) -> int | None:
        with self._trying("tell its memory"):
            return self._side.call("peak_memory_bytes") if self._side else None
        return None

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            with raising(Refused):
                yield
        except (Refused, MemoryError) as error:
            self.reason = f"onnxruntime cannot {what}: {str(error) or 'It ran out of memory.'}"
