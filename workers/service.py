"""What an API process and a worker share: the database, the files and the queue."""

import errno
import logging
import os
import random
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO

from sqlalchemy.exc import SQLAlchemyError

from compiler.errors import LimitExceeded
from compiler.spec import Spec
from workers.chores import repeat
from workers.dispatch import SWEEP_SECONDS, Dispatcher
from workers.errors import InvalidSettings, StorageFull, UnknownFile
from workers.files import Files
from workers.queue import Queue
from workers.records import Blob, Database, Deliveries, Fleet, Input, Job, Jobs, Ledger, Order, Role, Tokens
from workers.records.ledger import tenants_with_unwanted_files
from workers.settings import Settings
from workers.status import Status
from workers.store import FAULTS, Store, measure
from workers.webhooks import check_address
from workers.workspace import check_locations

log = logging.getLogger(__name__)

_LEAST_FREE_BYTES = 16 << 20

Content = IO[bytes] | str
"""A file, or the digest of one that was uploaded before."""


@dataclass(frozen=True)
class Submission:
    spec: Spec
    model: Content
    data: Sequence[tuple[str, Content]] = ()
    samples: Content | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    webhook: str | None = None
    prefix: str = ""
    """The path under which the submitter reached the service."""

    @property
    def parts(self) -> list[tuple[Role, str, Content]]:
        samples = [] if self.samples is None else [(Role.SAMPLES, "samples.npz", self.samples)]
        return [(Role.MODEL, "model.onnx", self.model), *((Role.DATA, *each) for each in self.data), *samples]


def open_database(settings: Settings) -> Database:
    with _opening("KILN_DATA"):
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _opening("KILN_DATABASE_URL"):
        return Database(settings.database_url)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = open_database(settings)
        with _opening("KILN_FILES_URL"):
            self.store = Store(settings.files_url)
        self.queue = Queue(settings.broker_url)
        self.dispatcher = Dispatcher(self.database, self.queue)
        self.tokens = Tokens(self.database)
        self.fleet = Fleet(self.database)
        self.deliveries = Deliveries(self.database)

    def jobs(self, tenant: str) -> Jobs:
        return Jobs(self._ledger(tenant), self.settings.max_queued_jobs, self.settings.max_stored_bytes)

    def files(self, tenant: str) -> Files:
        return Files(self.store, self._ledger(tenant), self.settings.max_stored_bytes)

    def admit(self, tenant: str, upload_bytes: int, idempotency_key: str | None) -> None:
        """Raises if a quota would refuse a request, before its body is read. A repeated request uses no quota."""
        if not (jobs := self.jobs(tenant)).has_key(idempotency_key):
            jobs.check_queue()
            if upload_bytes:
                self.make_room(tenant, upload_bytes)

    def make_room(self, tenant: str, upload_bytes: int) -> None:
        """Raises unless the quota allows the upload. If the quota or the disk is short, deleted jobs' files go."""
        self.files(tenant).make_room(upload_bytes)
        self._free_disk(2 * upload_bytes)  # An upload is received into one file, and copied to another.

    def collect(self, *, is_short: bool) -> None:
        """Removes every tenant's unused files that are due, and if room `is_short`, those of all deleted jobs."""
        tenants = tenants_with_unwanted_files(self.database, is_short=is_short)
        for tenant in random.sample(tenants, len(tenants)):  # A tenant whose removals fail must not always come first.
            self.files(tenant).collect(is_short=is_short)

    def submit(self, tenant: str, submission: Submission, idempotency_key: str | None = None) -> Job:
        """Stores the files, creates the job and sends its task, in that order, so a worker sees only whole jobs."""
        check_locations([location for location, _ in submission.data])
        if (tune := submission.spec.tune) and tune.seconds > (most := self.settings.time_limit_seconds / 2):
            raise LimitExceeded(
                f"tune.seconds is {tune.seconds:g}, and may be {most:g} here: half of a job's time limit."
            )
        if submission.webhook is not None:
            check_address(submission.webhook, self.settings.webhook_hosts)
        files, parts = self.files(tenant), submission.parts
        blobs = _stored(files, [content for *_, content in parts])
        with suppress(StorageFull):  # Creating the job refuses it then, unless it is a repeat.
            files.make_room(0)
        # A compile copies the files once, and holds its bundle, which is about as large, four times.
        self._free_disk(5 * sum(blob.size for blob in blobs.values()))
        inputs = [Input(role, name, blobs[content]) for role, name, content in parts]
        order = Order(
            submission.spec, inputs, submission.labels, submission.webhook, idempotency_key, submission.prefix
        )
        self.dispatch(job := self.jobs(tenant).create(order))
        return job

    def dispatch(self, job: Job | None) -> None:
        """Sends a task for the job if it is queued."""
        if job and job.status is Status.QUEUED:
            self.dispatcher.send(job)

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Keeps the broker's queues right during the block. An API does so too, since there may be no worker yet."""
        done = threading.Event()
        repeat("sweep", SWEEP_SECONDS, self.dispatcher.sweep, until=done)
        try:
            yield
        finally:
            done.set()

    def check_disk(self) -> None:
        if shutil.disk_usage(self.settings.data).free < _LEAST_FREE_BYTES:
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: KILN_DATA needs {_LEAST_FREE_BYTES >> 20} MiB")

    def failing(self) -> list[str]:
        """Returns the names of the service's parts that cannot be used now."""
        checks = {
            "database": self.database.check,
            "files": self.store.check,
            "broker": self.queue.check,
            "disk": self.check_disk,
        }
        return [name for name, check in checks.items() if not _passes(name, check)]

    def _free_disk(self, needed_bytes: int) -> None:
        if self.store.is_nearly_full(needed_bytes):
            self.collect(is_short=True)

    def _ledger(self, tenant: str) -> Ledger:
        return Ledger(self.database, tenant, self.settings.keep_files_seconds)


def _stored(files: Files, contents: Sequence[Content]) -> dict[Content, Blob]:
    """Stores the contents that are files, looks up the ones that are digests, and returns the blob of each."""
    digests = {content for content in contents if isinstance(content, str)}
    found = files.find(digests) if digests else {}
    if missing := sorted(digests - found.keys()):
        more = f", nor {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UnknownFile(f"There is no file {missing[0]}{more}. Send each to PUT /v1/files/SHA256.", missing=missing)
    sent = {content: measure(content) for content in contents if not isinstance(content, str)}
    if sent:
        files.add({blob: file for file, blob in sent.items()}, is_upload=True)
    return dict([*found.items(), *sent.items()])


def _passes(name: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception as error:
        log.warning("Not ready: %s: %s", name, error)
        return False
    return True


@contextmanager
def _opening(setting: str) -> Iterator[None]:
    try:
        yield
    except (*FAULTS, ValueError, ImportError, SQLAlchemyError) as error:
        raise InvalidSettings(f"{setting} cannot be opened: {error}") from None
