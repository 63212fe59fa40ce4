"""Reads what the child reports while it compiles. `child.py` has the format."""

import json
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

_MAX_MESSAGE_LENGTH = 1 << 16


class Events:
    def __init__(self, path: Path) -> None:
        self.stage = "start"
        self.progress = 0.0
        self.problem: dict[str, Any] | None = None
        # These two hold what has not been written to the job's record yet.
        self.lines: list[tuple[str, str]] = []
        self.has_new_progress = False

        self._path = path
        self._read_bytes = 0
        self._starts = [(self.stage, time.monotonic())]

    def read(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            whole = [text for text in file.readlines() if text.endswith(b"\n")]  # The last line may be unfinished.
        self._read_bytes += sum(map(len, whole))
        for text in whole:
            match json.loads(text):
                case {"stage": stage, "progress": progress, "at": at}:
                    if stage != self.stage:
                        self.lines.append(("INFO", f"Stage: {stage}"))
                        self._starts.append((stage, at))
                    self.stage, self.progress, self.has_new_progress = stage, progress, True
                case {"level": level, "message": message}:
                    self.lines.append((level, message[:_MAX_MESSAGE_LENGTH]))
                case {"problem": problem}:
                    self.problem = problem

    def begin(self, stage: str) -> None:
        """Starts to time a stage that the worker runs itself, outside the child."""
        self._starts.append((stage, time.monotonic()))

    def seconds(self) -> dict[str, float]:
        """How long each stage has taken."""
        total = {stage: 0.0 for stage, _ in self._starts}
        for (stage, start), (_, end) in pairwise([*self._starts, ("", time.monotonic())]):
            total[stage] += end - start
        return total
