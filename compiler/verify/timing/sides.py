"""The library and onnxruntime as they are timed. Each lives in a process of its own, which runs this file."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from compiler.bundle.load import load_model
from compiler.errors import LibraryStatus

Feeds = Mapping[str, Any]


class _Side:
    """A sequence of `steps` begins afresh, and only the last step is timed. A model without state has one step."""

    def __init__(self) -> None:
        self._idle_bytes = _memory("VmRSS")

    def run(self, feeds: Feeds) -> object:
        raise NotImplementedError

    def reset(self) -> None:
        """Has the next run begin a new sequence."""

    def turn(self, steps: Sequence[Feeds], seconds: float) -> list[float]:
        """Runs again and again for `seconds`, or once if that takes longer, and returns each run's time."""
        times: list[float] = []
        deadline, run = time.perf_counter() + seconds, self.run
        *earlier, last = steps
        while not times or time.perf_counter() < deadline:
            self.reset()
            for feeds in earlier:
                run(feeds)
            start = time.perf_counter()
            run(last)
            times.append(time.perf_counter() - start)
        return times

    def peak_memory_bytes(self) -> int:
        return _memory("VmHWM") - self._idle_bytes


class Library(_Side):
    def __init__(self, bundle: Path, threads: int, level: str | None, has_state: bool) -> None:
        super().__init__()
        self._model, self._has_state = load_model(bundle, threads, level), has_state

    def run(self, feeds: Feeds) -> object:
        return self._model.run(None, feeds)

    def reset(self) -> None:
        if self._has_state:
            self._model.reset()

    def refusal(self, steps: Sequence[Feeds]) -> str | None:
        """Runs once, and returns the library's message if it does not take the inputs or has no memory for them."""
        try:
            self.turn(steps, 0)
        except (ValueError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and getattr(error, "status", None) != LibraryStatus.NO_RESOURCES:
                raise
            return str(error)
        return None

    def profile(self, feeds: Feeds, runs: int) -> dict[str, Any]:
        """Gives each kernel the median of its times. One run that was preempted would spoil a mean."""
        first, *_ = profiles = [self._model.profile(feeds, 1) for _ in range(runs)]
        by_kernel = zip(*(profile["kernels"] for profile in profiles), strict=True)
        kernels = [{**times[0], "seconds": median(it["seconds"] for it in times)} for times in by_kernel]
        return {**first, "runs": runs, "kernels": kernels}


class OnnxRuntime(_Side):
    """It has its default settings, and so all its optimisations."""

    def __init__(self, model: bytes | str, folder: Path, threads: int) -> None:
        import onnxruntime  # The library's process must not have it, and its code does not count as the model's memory.

        from compiler.verify.oracle.narrow_types import run_method

        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
        self._run, self._outputs = run_method(session), [port.name for port in session.get_outputs()]

    def run(self, feeds: Any) -> object:
        return self._run(self._outputs, feeds)


def _memory(field: str) -> int:
    lines = Path("/proc/self/status").read_bytes().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:".encode()))
