"""A worker: Celery's pool of threads, each of which claims the job that its task names and makes one attempt at it."""

import logging
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import FrameType

from compiler.bundle import cache
from workers import housekeeping
from workers.attempt import Attempt
from workers.catalogue import own_offer
from workers.chores import TRANSIENT_ERRORS, repeat
from workers.forkserver import ForkServer
from workers.isolation import child_environment
from workers.records import OUTAGES, Lane, Lease, Leases
from workers.service import Service
from workers.webhooks import deliver_due
from workers.workspace import Workspace

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WAIT_SECONDS = 900
_FIRST_TIDYING_SECONDS, _TIDYING_SECONDS = 60, 600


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
        self._forks = ForkServer(["workers.warm"], child_environment(settings.pass_env))
        self._offer = own_offer(settings.pass_env)
        self._scratch = settings.data / "scratch"
        self._scratch.mkdir(exist_ok=True)
        self._running: dict[str, Lane] = {}  # This has the lane of each attempt, by the attempt's folder.
        self._busy_at: dict[Lane, float] = {}  # This has the time at which each lane last had a job waiting.
        self._is_ready = self._must_check_store = False
        self._expire_leases_from = 0.0
        self._stopping = threading.Event()
        self._stopped = threading.Event()

    def run(self) -> int:
        """Works until SIGINT or SIGTERM, lets its jobs finish, and gives an exit code. Needs the main thread."""
        service, settings = self._service, self._service.settings
        try:
            for number in _STOP_SIGNALS:
                signal.signal(number, self._stop)
            log.info(
                "Worker %s takes up to %d jobs at once, on %s.", self._name, settings.concurrency, self._offer.hardware
            )
            if self._offer.sandbox_shortfall:
                log.warning("%s", self._offer.sandbox_shortfall)
            period = min(2, settings.lease_seconds / 4)
            every = partial(repeat, until=self._stopped)
            every("announcement", period, self._announce)
            every("housekeeping", 2 * period, self._keep_house)
            every("tidying", _TIDYING_SECONDS, self._tidy, delay=_FIRST_TIDYING_SECONDS)
            every("webhooks", 0.5, lambda: deliver_due(service.deliveries, settings.webhook_hosts))
            return service.queue.consume(self, self._name, settings.concurrency)
        finally:
            self._stopping.set()
            self._stopped.set()
            self._forks.close()
            with suppress(*OUTAGES):
                service.fleet.announce(self._name, self._offer, timedelta())

    def accepts_another(self, received: int) -> bool:
        """A task whose job is not claimed yet may change whose turn it is, or may need the whole worker."""
        return self._is_ready and received == len(self._running) and not self._is_timing

    def queues(self) -> list[str]:
        """Returns the queues that this worker may take from, in fair order, and then those that had jobs lately."""
        now, memory = time.monotonic(), self._service.queue.memory_seconds
        self._busy_at = {lane: then for lane, then in self._busy_at.items() if now - then < memory}
        try:
            waiting, idle = self._leases.lanes_for(self._offer, self._busy_at)
        except OUTAGES:
            return []  # No job could be claimed. The announcement logs the cause.
        self._busy_at |= dict.fromkeys(waiting, now)
        return [lane.queue for lane in (*waiting, *idle)]

    def take(self, id: str) -> str:
        """Claims the job and attempts it. If the job stays queued, the dispatcher's sweep gives it a new task."""
        try:
            while self._running and self._leases.waits_to_be_timed(id) and not self._stopping.wait(0.2):
                pass
            self._check_ready()
            lease = None if self._stopping.is_set() else self._leases.claim(id, self._name, self._offer)
        except TRANSIENT_ERRORS as error:
            log.warning("The worker takes no jobs for now: %s", error, extra={"job": id})
            lease = None
        return self._attempt(lease) if lease else "was not claimed"

    @property
    def _is_timing(self) -> bool:
        return any(lane.needs.is_timed for lane in list(self._running.values()))

    def _stop(self, number: int, frame: FrameType | None) -> None:
        # A second signal kills the process. The guards then end its compiles, and their leases run out.
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        self._stopping.set()
        if self._running:
            log.info("Stopping when the running jobs end. Signal again to stop now; they will be retried.")
        raise SystemExit(0)

    def _check_ready(self) -> None:
        """Raises if the disk or the store would fail a job, so that the job loses no attempt. Also renews the offer."""
        try:
            self._service.check_disk()
            if self._must_check_store:
                self._service.store.check()
                self._must_check_store = False
            offer = self._offer if self._is_timing else own_offer(self._service.settings.pass_env)
        except TRANSIENT_ERRORS:
            self._is_ready = False
            raise
        if offer.build != self._offer.build:
            self._forks.restart()
        self._offer, self._is_ready = offer, True

    def _attempt(self, lease: Lease) -> str:
        job = lease.job
        folder = housekeeping.scratch_name(job.id, job.attempts)
        about = {"job": job.id, "tenant": job.tenant, "attempt": job.attempts}
        log.info("The attempt began.", extra=about)
        self._running[folder] = Lane.of(job)
        try:
            ending = Attempt(self._service, self._forks, lease, Workspace(self._scratch / folder)).run()
            log.info("The attempt %s.", ending, extra=about)
            return ending
        except Exception:
            self._must_check_store, self._is_ready = True, False
            log.exception("The attempt was abandoned.", extra=about)
            return "was abandoned"
        finally:
            del self._running[folder]

    def _announce(self) -> None:
        """Requeues jobs whose leases ran out, and tells the service what this worker offers."""
        try:
            for job in self._leases.expire() if time.monotonic() >= self._expire_leases_from else ():
                log.warning("A lease ran out.", extra={"job": job.id})
                self._service.dispatch(job)
            if not self._stopping.is_set():
                self._check_ready()
                self._service.fleet.announce(self._name, self._offer, self._term)
        except OUTAGES:
            # No worker could renew its lease either. They all get a term in which to do so.
            self._expire_leases_from = time.monotonic() + self._term.total_seconds()
            raise

    def _keep_house(self) -> None:
        if self._is_timing:
            housekeeping.agree_on_retention(self._service)  # Other workers must not remove what this one would keep.
            return
        housekeeping.clear_scratch(self._scratch, self._leases, set(self._running))
        housekeeping.apply_retention(self._service)
        self._service.fleet.forget_the_departed()
        self._service.queue.prune()

    def _tidy(self) -> None:
        """Does the housekeeping that takes too long to be done every few seconds."""
        if not self._is_timing:
            cache.trim()
            housekeeping.abort_abandoned_uploads(self._service)
