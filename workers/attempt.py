"""One attempt at a job: lay out its files, watch the child compile them, and store what it made."""

import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sqlalchemy.exc import SQLAlchemyError

from compiler.errors import CompilerBug, LimitExceeded
from workers.archive import ARCHIVE, MANIFEST, VERIFICATION, names_in, pack, reports_in
from workers.guard import guarded
from workers.records import JobFile, Lease, Role
from workers.service import Service
from workers.workspace import Workspace

log = logging.getLogger(__name__)

_RELAY_SECONDS = 0.1
_LAST_WORDS_BYTES = 8 << 10


class Attempt:
    def __init__(self, service: Service, lease: Lease, workspace: Workspace) -> None:
        self._service = service
        self._lease = lease
        self._workspace = workspace
        self._lost = threading.Event()
        self._stage: str | None = None
        self._problem: dict[str, Any] | None = None

    def run(self) -> str:
        """Says how the attempt ended. If the worker's own disk, store or database fails, raises instead."""
        try:
            with self._renewing():
                self._compile(self._lay_out())
                finished = not self._lost.is_set() and self._finish()
        finally:
            shutil.rmtree(self._workspace.root, ignore_errors=True)  # The sweeper removes whatever is left.
        if not finished:
            return "was cancelled, deleted or taken over"
        return f"failed with {self._problem['code']}" if self._problem else "succeeded"

    @contextmanager
    def _renewing(self) -> Iterator[None]:
        """Keeps the lease through the compile and the transfers around it. A refusal is how a cancel arrives."""
        done = threading.Event()

        def renew() -> None:
            while not done.wait(min(1, self._lease.term.total_seconds() / 4)):
                try:
                    if not self._lease.renew():
                        self._lost.set()
                        break
                except SQLAlchemyError as error:
                    log.warning("Job %s: the lease was not renewed: %s", self._lease.job.id, error)

        threading.Thread(target=renew, name=f"lease-{self._lease.job.id}", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _lay_out(self) -> Path:
        job, workspace = self._lease.job, self._workspace
        workspace.out.mkdir(parents=True)
        workspace.events.touch()
        workspace.spec.write_text(json.dumps(job.spec))
        model = workspace.model(list(job.files_of(Role.DATA)))
        for file in job.files:
            path = {Role.MODEL: model, Role.DATA: workspace.inputs / file.name, Role.SAMPLES: workspace.samples}
            self._service.files.copy_to(file.sha256, path[file.role])
        return model

    def _compile(self, model: Path) -> None:
        settings, workspace = self._service.settings, self._workspace
        child = guarded(
            # -P: a folder named `workers` or `compiler` where the service was started must not be imported.
            [sys.executable, "-P", "-m", "workers.child", str(workspace.root), str(model)],
            seconds=settings.time_limit_seconds,
            memory_bytes=settings.memory_limit_bytes,
            output=workspace.output,
            env=os.environ | {"TMPDIR": str(workspace.root)},
        )
        with workspace.events.open("rb") as events:
            try:
                with child as process:
                    while (code := process.wait(_RELAY_SECONDS)) is None:
                        if self._lost.is_set():
                            return
                        self._relay(events)
            except TimeoutError:
                code = None
            self._relay(events)
        if code is None:
            limit = settings.time_limit_seconds
            detail = f"The compile was stopped after {limit:g} seconds, which is the service's KILN_TIME_LIMIT_SECONDS."
            self._problem = LimitExceeded(detail, time_limit_seconds=limit).problem()
        elif code != 0 and self._problem is None:
            self._problem = self._crash(code).problem()

    def _relay(self, events: IO[bytes]) -> None:
        """Moves the child's new events into the job's record."""
        lines, progress = [], None
        for text in events.readlines():
            if not text.endswith(b"\n"):  # The child is still writing this one.
                events.seek(-len(text), os.SEEK_CUR)
                break
            match json.loads(text):
                case {"stage": stage, "progress": progress}:
                    if stage != self._stage:
                        lines.append(("INFO", f"Stage: {stage}"))
                    self._stage = stage
                case {"level": level, "message": message}:
                    lines.append((level, message))
                case {"problem": problem}:
                    self._problem = problem
        if lines:
            self._lease.log(lines)
        if self._stage is not None and progress is not None:
            self._lease.advance(self._stage, progress)

    def _crash(self, code: int) -> CompilerBug:
        with self._workspace.output.open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
            if last_words := output.read().decode(errors="replace").strip():
                self._lease.log([("ERROR", last_words)])
        how = f"exited with status {code}" if code > 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
        memory = self._service.settings.memory_limit_bytes.human_readable()
        return CompilerBug(
            f"The compiler's process {how}; the job's log has what it printed. This is a fault in Tensorkiln, unless "
            f"it ran out of memory: KILN_MEMORY_LIMIT_BYTES allows it {memory}."
        )

    def _finish(self) -> bool:
        out = self._workspace.out
        names = names_in(out) if self._problem is None else reports_in(out)
        artifacts = [self._store(name) for name in names]
        if MANIFEST in names:
            with tempfile.TemporaryFile(dir=self._workspace.root) as archive:
                pack(out, archive)
                artifacts.append(self._service.store(Role.ARTIFACT, ARCHIVE, archive))
        verification = json.loads((out / VERIFICATION).read_bytes()) if VERIFICATION in names else None
        return self._lease.finish(artifacts, error=self._problem, verification=verification)

    def _store(self, name: str) -> JobFile:
        with (self._workspace.out / name).open("rb") as file:
            return self._service.store(Role.ARTIFACT, name, file)
