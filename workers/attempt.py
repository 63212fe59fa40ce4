"""One attempt at a job: lay out its files, watch the child compile them, and store what it made."""

import errno
import json
import logging
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, TypeVar

import tenacity

from compiler.bundle.wheel import CannotPackage
from compiler.errors import CompilerBug, DiskFull, LimitExceeded
from workers.archive import ARCHIVE, MANIFEST, VERIFICATION, names_in, pack, reports_in
from workers.errors import WorkerLost
from workers.events import Events
from workers.forkserver import ForkServer
from workers.guard import Command
from workers.policy import policy_for
from workers.records import OUTAGES, Blob, Lease, Outcome, Role
from workers.service import Service
from workers.store import is_out_of_space, measure
from workers.wheels import SplitWheel, split_wheel
from workers.workspace import Workspace

log = logging.getLogger(__name__)

T = TypeVar("T")

_RELAY_SECONDS = 0.1
_OUTPUT_TAIL_BYTES = 8 << 10
_TRANSFER_SECONDS = 3600
_RETRY_TIME_IN_LEASES = 10


class _Crashed(CompilerBug):
    """The child process died without reporting a result. Another attempt may succeed."""


class _LeaseLost(Exception):
    """The job was cancelled, deleted or given to another worker."""


class Attempt:
    def __init__(self, service: Service, forks: ForkServer, lease: Lease, workspace: Workspace) -> None:
        self._service = service
        self._forks = forks
        self._files = service.files(lease.job.tenant)
        self._lease = lease
        self._workspace = workspace
        self._lost = threading.Event()
        self._events = Events(workspace.events)

    def run(self) -> str:
        """Runs the attempt and returns how it ended, for the log.

        Raises if the worker's disk, store or database fails.
        """
        try:
            with self._renewing():
                outcome = self._work()
                self._with_retries(self._report)
                if not self._with_retries(self._lease.finish, outcome, self._files.ledger, self._events.seconds()):
                    raise _LeaseLost
        except _LeaseLost:
            return "was cancelled, deleted or taken over"
        except _Crashed as crash:
            self._with_retries(self._report)
            cause = f"The compiler's process {crash.data['ending']}."
            self._service.dispatch(self._with_retries(self._lease.release, cause, crash))
            return "crashed"
        except Exception as error:
            self._release(error)
            raise
        return f"failed with {outcome.error['code']}" if outcome.error else "succeeded"

    @contextmanager
    def _renewing(self) -> Iterator[None]:
        """Renews the lease during the block. A refused renewal is how the worker learns that the job was cancelled."""
        done = threading.Event()
        # A store that hangs must not keep the job for good.
        deadline = time.monotonic() + self._service.settings.time_limit_seconds + _TRANSFER_SECONDS

        def renew() -> None:
            while not done.wait(min(1, self._service.settings.lease_seconds / 4)) and time.monotonic() < deadline:
                try:
                    if not self._lease.renew():
                        self._lost.set()
                        break
                except OUTAGES as error:
                    log.warning("The lease was not renewed: %s", error, extra={"job": self._lease.job.id})

        threading.Thread(target=renew, name=f"lease-{self._lease.job.id}", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _work(self) -> Outcome:
        try:
            return self._store(self._compile(self._lay_out()))
        finally:
            shutil.rmtree(self._workspace.root, ignore_errors=True)  # Housekeeping removes whatever is left.

    def _lay_out(self) -> Path:
        """Copies the job's files into the workspace, and returns the model's path."""
        job, workspace = self._lease.job, self._workspace
        workspace.out.mkdir(parents=True)
        workspace.temporary.mkdir()
        workspace.events.touch()
        workspace.spec.write_text(json.dumps(job.spec))
        model = workspace.model(list(job.files_of(Role.DATA)))
        for file in job.files:
            if self._lost.is_set():
                raise _LeaseLost
            path = {Role.MODEL: model, Role.DATA: workspace.inputs / file.name, Role.SAMPLES: workspace.samples}
            self._with_retries(self._files.copy_to, file.sha256, path[file.role])
        return model

    def _compile(self, model: Path) -> dict[str, Any] | None:
        """Compiles in a guarded child and relays its progress. Returns the problem document if the compile fails."""
        settings, workspace = self._service.settings, self._workspace
        policy = json.dumps(asdict(policy_for(self._lease.job.tenant, settings)))
        arguments = str(workspace.root), str(model), policy
        command = Command("workers.child", arguments, settings.time_limit_seconds, settings.memory_limit_bytes)
        try:
            with self._forks.guarded(command, workspace.output) as process:
                while (code := process.wait(_RELAY_SECONDS)) is None:
                    if self._lost.is_set():
                        raise _LeaseLost
                    self._events.read()
                    with suppress(*OUTAGES):  # What is not reported now is sent with the next report.
                        self._report()
        except TimeoutError:
            seconds = settings.time_limit_seconds
            cause = f"after {seconds:g} seconds, which is the service's KILN_TIME_LIMIT_SECONDS"
            return LimitExceeded(f"The compile was stopped {cause}.", time_limit_seconds=seconds).problem()
        except MemoryError:
            memory = settings.memory_limit_bytes
            cause = f"at {memory.human_readable()} of memory, which is the service's KILN_MEMORY_LIMIT_BYTES"
            return LimitExceeded(f"The compile was stopped {cause}.", memory_limit_bytes=int(memory)).problem()
        finally:
            self._events.read()
        problem = self._events.problem
        if code != 0 and problem is None:
            raise self._crash(code)
        if problem and problem["code"] == DiskFull.code:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if problem and problem["code"] == CompilerBug.code:
            self._raise_if_disk_is_full(problem["detail"])
        return problem

    def _crash(self, code: int) -> _Crashed:
        """Returns the error for a child that ended with `code`, and adds the end of its output to the job's log."""
        with self._workspace.output.open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
            if output_tail := output.read().decode(errors="replace").strip():
                self._events.lines.append(("ERROR", output_tail))
        self._raise_if_disk_is_full(output_tail)
        ending = f"exited with status {code}" if code > 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
        return _Crashed(
            f"The compiler's process {ending} in the last of {self._lease.job.attempts} attempts; the job's log has "
            "what it printed. This is a fault in Tensorkiln, unless the worker's machine ran out of memory.",
            ending=ending,
        )

    def _raise_if_disk_is_full(self, message: str) -> None:
        """Raises `OSError` if the disk is full. The child reports that like any bug, but the job is not at fault."""
        self._service.check_disk()
        if is_out_of_space(message):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _store(self, problem: dict[str, Any] | None) -> Outcome:
        """Stores the bundle with its archive and its wheel, or only the reports if there is a `problem`."""
        self._events.begin("store")
        out = self._workspace.out
        names = names_in(out) if problem is None else reports_in(out)
        with ExitStack() as stack:
            files: dict[str, IO[bytes]] = {name: stack.enter_context((out / name).open("rb")) for name in names}
            blobs = {name: measure(file) for name, file in files.items()}
            stored, parts = {blobs[name]: files[name] for name in files}, {}
            if MANIFEST in names:
                if wheel := self._wheel(blobs):
                    blobs[wheel.name], parts[wheel.name] = wheel.whole, wheel.parts
                    stored |= wheel.new_files
                pack(out, archive := stack.enter_context(tempfile.TemporaryFile(dir=self._workspace.root)))
                blobs[ARCHIVE] = measure(archive)
                stored[blobs[ARCHIVE]] = archive
            if not self._with_retries(self._lease.renew):
                raise _LeaseLost
            self._with_retries(self._files.add, stored, is_upload=False)
        verification = json.loads((out / VERIFICATION).read_bytes()) if VERIFICATION in names else None
        return Outcome(problem, verification, blobs, parts)

    def _wheel(self, artifacts: Mapping[str, Blob]) -> SplitWheel | None:
        """A bundle that cannot be a wheel is still a good result, so the job's log only says why it has none."""
        try:
            return split_wheel(self._workspace.out, artifacts, self._workspace.root)
        except CannotPackage as error:
            self._events.lines.append(("INFO", f"The job has no wheel. {error}"))
            return None

    def _report(self) -> None:
        """Writes any new progress and log lines to the job's record."""
        events = self._events
        if events.lines or events.has_new_progress:
            self._lease.report(events.stage, events.progress, events.lines)
            events.lines, events.has_new_progress = [], False

    def _release(self, error: Exception) -> None:
        """Gives the job another attempt after a fault of the worker's.

        The job's owner is not shown the error's own text, which may name a store.
        """
        if is_out_of_space(error):
            cause = "The worker ran out of disk space."
        elif isinstance(error, FileNotFoundError):
            cause = "A file of the job is missing from the service's store or the worker's disk."
        else:
            cause = f"The worker failed with {type(error).__name__}; its own log has the details."
        lost = WorkerLost(f"{cause} That was the last of {self._lease.job.attempts} attempts. Submit the job again.")
        with suppress(*OUTAGES):  # Then the lease runs out instead.
            self._service.dispatch(self._lease.release(cause, lost))

    def _with_retries(self, action: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Calls `action`, and repeats it while the database is down, so that a finished compile is not lost."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OUTAGES),
            stop=tenacity.stop_after_delay(_RETRY_TIME_IN_LEASES * self._service.settings.lease_seconds),
            wait=tenacity.wait_exponential(multiplier=0.1, max=2),
            reraise=True,
        )
        return retrying(action, *arguments, **options)
