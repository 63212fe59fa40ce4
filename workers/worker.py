"""A worker: it takes queued jobs when it is woken, and looks for them by itself in case a message was lost."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from types import FrameType

from workers import housekeeping
from workers.attempt import Attempt
from workers.catalogue import own_offer
from workers.errors import Unavailable
from workers.records import OUTAGES, Lease, Leases
from workers.service import Service
from workers.store import FAULTS
from workers.webhooks import deliver_due
from workers.workspace import Workspace

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WAIT_SECONDS = 900
_TRANSIENT_ERRORS = (*OUTAGES, *FAULTS, Unavailable)


class Worker:
    def __init__(self, service: Service, *, expects_others: bool) -> None:
        """If the worker `expects_others`, a job that no worker can compile waits a while for a worker that can."""
        settings = service.settings
        default_wait = _WAIT_SECONDS if expects_others else 0
        wait = default_wait if settings.wait_seconds is None else settings.wait_seconds
        self._service = service
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._term = timedelta(seconds=settings.lease_seconds)
        self._leases = Leases(service.database, self._term, settings.max_attempts, timedelta(seconds=wait))
        self._offer = own_offer(settings.pass_env)
        self._scratch = settings.data / "scratch"
        self._scratch.mkdir(exist_ok=True)
        self._slots = threading.Semaphore(settings.concurrency)
        self._running: set[str] = set()
        self._must_check_store = False
        self._expire_leases_from = 0.0
        self._stopping = threading.Event()
        self._stopped = threading.Event()

    def run(self) -> int:
        """Works until SIGINT or SIGTERM, lets its jobs finish, and gives an exit code. Needs the main thread."""
        service, concurrency = self._service, self._service.settings.concurrency
        try:
            for number in _STOP_SIGNALS:
                signal.signal(number, self._stop)
            log.info("Worker %s takes up to %d jobs at once.", self._name, concurrency)
            if self._offer.sandbox_shortfall:
                log.warning("%s", self._offer.sandbox_shortfall)
            period = min(2, service.settings.lease_seconds / 4)
            self._repeat("sweep", period, self._sweep)
            self._repeat("housekeeping", 2 * period, self._keep_house)
            self._repeat("webhooks", 0.5, lambda: deliver_due(service.deliveries, service.settings.webhook_hosts))
            return service.queue.consume(self._on_message, concurrency)
        finally:
            self._stopping.set()
            for _ in range(concurrency):
                self._slots.acquire()
            self._stopped.set()
            with suppress(*OUTAGES):
                service.fleet.announce(self._name, self._offer, timedelta())

    def _stop(self, number: int, frame: FrameType | None) -> None:
        # A second signal kills the process. The guards then end its compiles, and their leases run out.
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        self._stopping.set()
        if self._running:
            log.info("Stopping when the running jobs end. Signal again to stop now; they will be retried.")
        raise SystemExit(0)

    def _on_message(self) -> None:
        """Takes jobs once a slot is free. A busy worker blocks here, which leaves further messages to other workers."""
        self._slots.acquire()
        self._work()

    def _work(self) -> None:
        """Takes jobs while there are any, and then gives back the slot that its caller took."""
        try:
            while not self._stopping.is_set():
                self._check_ready()
                if (lease := self._leases.claim(self._name, self._offer)) is None:
                    break
                self._attempt(lease)
        except _TRANSIENT_ERRORS as error:
            log.warning("The worker takes no jobs for now: %s", error)
        finally:
            self._slots.release()

    def _check_ready(self) -> None:
        """Raises if the disk or the store would fail a job, so that the job loses no attempt. Also renews the offer."""
        self._service.check_disk()
        if self._must_check_store:
            self._service.store.check()
            self._must_check_store = False
        self._offer = own_offer(self._service.settings.pass_env)

    def _attempt(self, lease: Lease) -> None:
        job = lease.job
        folder = housekeeping.scratch_name(job.id, job.attempts)
        about = {"job": job.id, "tenant": job.tenant, "attempt": job.attempts}
        log.info("The attempt began.", extra=about)
        self._running.add(folder)
        try:
            ending = Attempt(self._service, lease, Workspace(self._scratch / folder)).run()
            log.info("The attempt %s.", ending, extra=about)
        except Exception:
            self._must_check_store = True
            log.exception("The attempt was abandoned.", extra=about)
        finally:
            self._running.discard(folder)

    def _sweep(self) -> None:
        """Requeues jobs whose leases ran out, announces this worker, and looks for jobs in case a message was lost."""
        try:
            for id in self._leases.expire() if time.monotonic() >= self._expire_leases_from else ():
                log.warning("A lease ran out.", extra={"job": id})
        except OUTAGES:
            # No worker could renew its lease either. They all get a term in which to do so.
            self._expire_leases_from = time.monotonic() + self._term.total_seconds()
            raise
        if not self._stopping.is_set():
            self._check_ready()
            self._service.fleet.announce(self._name, self._offer, self._term)
            if self._slots.acquire(blocking=False):
                threading.Thread(target=self._work, name="slot").start()

    def _keep_house(self) -> None:
        housekeeping.clear_scratch(self._scratch, self._leases, self._running)
        housekeeping.apply_retention(self._service)
        self._service.fleet.forget_the_departed()
        self._service.queue.prune()

    def _repeat(self, name: str, seconds: float, task: Callable[[], None]) -> None:
        """Runs `task` in a thread of its own, with a pause of `seconds` between runs, until the worker has stopped."""

        def loop() -> None:
            while not self._stopped.is_set():
                try:
                    task()
                except _TRANSIENT_ERRORS as error:
                    log.warning("The %s must wait: %s", name, error)
                except Exception:
                    log.exception("The %s failed, and will be tried again.", name)
                self._stopped.wait(seconds)

        threading.Thread(target=loop, name=name, daemon=True).start()
