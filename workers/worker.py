"""A worker: it takes queued jobs when it is woken, and sweeps up after workers that died."""

import logging
import os
import shutil
import signal
import socket
import threading
from datetime import timedelta
from types import FrameType

from workers.attempt import Attempt
from workers.records import Lease, Leases
from workers.service import Service
from workers.workspace import Workspace

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Worker:
    def __init__(self, service: Service) -> None:
        settings = service.settings
        self._service = service
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._leases = Leases(service.database, timedelta(seconds=settings.lease_seconds), settings.max_attempts)
        self._scratch = settings.data / "scratch"
        self._scratch.mkdir(exist_ok=True)
        self._running: set[str] = set()
        self._stopping = threading.Event()

    def run(self) -> int:
        """Works until SIGINT or SIGTERM, lets its jobs finish, and gives an exit code. Needs the main thread."""
        for number in _STOP_SIGNALS:
            signal.signal(number, self._stop)
        threading.Thread(target=self._keep_sweeping, name="sweeper", daemon=True).start()
        log.info("Worker %s takes up to %d jobs at once.", self._name, self._service.settings.concurrency)
        return self._service.queue.consume(self._work, self._service.settings.concurrency)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        # A second signal kills the process. The guards then end its compiles, and their leases run out.
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        self._stopping.set()
        if self._running:
            log.info("Stopping when the running jobs end. Signal again to stop now; they will be retried.")
        raise SystemExit(0)

    def _work(self) -> None:
        while not self._stopping.is_set() and (lease := self._leases.claim(self._name)):
            self._attempt(lease)

    def _attempt(self, lease: Lease) -> None:
        job = lease.job
        folder = _folder_name(job.id, job.attempts)
        log.info("Job %s: attempt %d began.", job.id, job.attempts)
        self._running.add(folder)
        try:
            log.info("Job %s %s.", job.id, Attempt(self._service, lease, Workspace(self._scratch / folder)).run())
        except Exception as error:
            # The fault is not the job's, so its lease is left to run out and it gets another attempt.
            log.exception("Job %s: attempt %d was abandoned.", job.id, job.attempts)
            lease.log([("ERROR", f"The worker abandoned this attempt on a {type(error).__name__}; see its log.")])
        finally:
            self._running.discard(folder)

    def _keep_sweeping(self) -> None:
        while not self._stopping.is_set():
            try:
                self._sweep()
            except Exception:
                log.exception("The sweep failed, and will be tried again.")
            self._stopping.wait(min(5, self._service.settings.lease_seconds / 2))

    def _sweep(self) -> None:
        self._leases.expire()
        if len(self._running) < self._service.settings.concurrency and self._leases.any_queued():
            self._service.queue.wake()
        # Folders are listed before leases are read, since a lease comes before its folder.
        folders = {folder.name for folder in self._scratch.iterdir()}
        for name in folders - {_folder_name(*lease) for lease in self._leases.held()} - self._running:
            shutil.rmtree(self._scratch / name, ignore_errors=True)


def _folder_name(job_id: str, attempt: int) -> str:
    return f"{job_id}.{attempt}"
