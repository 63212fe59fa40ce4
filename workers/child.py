"""The guarded child: the only process of the service that parses a model, or runs code made from one.

`python -m workers.child WORKSPACE MODEL POLICY` confines itself, compiles, and appends these to the workspace's events:

    {"stage": "lower", "progress": 0.4, "at": 812.5}      by the monotonic clock
    {"level": "INFO", "message": "..."}
    {"problem": {...}}                                    last, and only if the compile failed
"""

import faulthandler
import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

from compiler.errors import CompilerBug
from workers.errors import as_kiln_error
from workers.sandbox import Policy, confine
from workers.workspace import Workspace

log = logging.getLogger("compiler")


class Reporter(logging.Handler):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._file = workspace.events.open("a", buffering=1, encoding="utf-8", errors="replace")
        # The workspace's path means nothing to a user, so it is removed from every event.
        self._folders = [_to_json(f"{folder}{os.sep}")[1:-1] for folder in (workspace.inputs, workspace.root)]

    def send(self, **event: Any) -> None:
        line = _to_json(event)
        for folder in self._folders:
            line = line.replace(folder, "")
        self._file.write(line + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.send(level=record.levelname, message=self.format(record))

    def progress(self, stage: str, fraction: float) -> None:
        self.send(stage=stage, progress=fraction, at=time.monotonic())


def _to_json(value: Any) -> str:
    """Returns JSON without ASCII escapes, so that the file's encoder replaces any text that is not valid Unicode."""
    return json.dumps(value, default=str, ensure_ascii=False)


def main(workspace: Workspace, model: Path, policy: Policy) -> None:
    faulthandler.enable()
    reporter = Reporter(workspace)
    log.addHandler(reporter)
    log.setLevel(logging.INFO)
    try:
        confine(workspace, policy)
        # The fork server has imported these already. If it could not, the job is told why.
        from compiler.pipeline import compile_model
        from compiler.spec import parse_spec, read_json

        spec = parse_spec(read_json(workspace.spec.read_bytes()))
        samples = workspace.samples if workspace.samples.exists() else None
        compile_model(model, spec, workspace.out, samples=samples, progress=reporter.progress)
    except Exception as raised:
        error = as_kiln_error(raised)
        if isinstance(error, CompilerBug):
            log.exception("This is a fault in Tensorkiln.")
        reporter.send(problem=error.problem())


if __name__ == "__main__":
    main(Workspace(Path(sys.argv[1])), Path(sys.argv[2]), Policy(**json.loads(sys.argv[3])))
