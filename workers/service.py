"""The three things that an API process and a worker share: the database, the files and the queue."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

from obstore.exceptions import BaseError as StoreError
from sqlalchemy.exc import SQLAlchemyError

from compiler.spec import Spec
from workers.errors import InvalidSettings
from workers.files import Files
from workers.queue import Queue
from workers.records import Database, Job, JobFile, Jobs, Role
from workers.settings import Settings
from workers.workspace import check_locations

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    spec: Spec
    model: IO[bytes]
    data: list[tuple[str, IO[bytes]]] = field(default_factory=list)
    samples: IO[bytes] | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        with _opening("KILN_DATA"):
            settings.data.mkdir(parents=True, exist_ok=True)
        with _opening("KILN_DATABASE_URL"):
            self.database = Database(settings.database_url)
        with _opening("KILN_FILES_URL"):
            self.files = Files(settings.files_url)
        self.queue = Queue(settings.broker_url)

    def jobs(self, tenant: str) -> Jobs:
        return Jobs(self.database, tenant)

    def submit(self, tenant: str, submission: Submission) -> Job:
        """Files first, then the row, then the message: whatever a worker hears of is complete."""
        check_locations([location for location, _ in submission.data])
        inputs = [self.store(Role.MODEL, "model.onnx", submission.model)]
        inputs += [self.store(Role.DATA, location, file) for location, file in submission.data]
        if submission.samples is not None:
            inputs.append(self.store(Role.SAMPLES, "samples.npz", submission.samples))
        job = self.jobs(tenant).create(submission.spec.model_dump(mode="json"), inputs, submission.labels)
        self.queue.wake()
        return job

    def store(self, role: Role, name: str, file: IO[bytes]) -> JobFile:
        blob = self.files.add(file)
        return JobFile(role=role, name=name, sha256=blob.sha256, size=blob.size)

    def failing(self) -> list[str]:
        """Which of the three cannot be used now."""
        checks = {"database": self.database.check, "files": self.files.check, "broker": self.queue.check}
        return [name for name, check in checks.items() if not _passes(name, check)]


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
    except (OSError, ValueError, ImportError, SQLAlchemyError, StoreError) as error:
        raise InvalidSettings(f"{setting} cannot be opened: {error}") from None
