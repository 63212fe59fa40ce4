"""What a pipeline does with the service: submit, wait, and download."""

import hashlib
import json
import math
import os
import re
import tarfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from io import BufferedRandom
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from tensorkiln_client.bundle import StrPath, check_bundle, digest_of, staging_in, unpack
from tensorkiln_client.connection import TIMEOUT, Answer, Connection, TransientFailure
from tensorkiln_client.errors import ClientError
from tensorkiln_client.models import Artifact, Job, JobPage, Status

DEFAULT_URL = "http://127.0.0.1:8000"

_ARCHIVE = "bundle.tar"
_WHEEL = re.compile(r"\w[\w+.!-]*\.whl")
_HOLD_SECONDS = 25  # Proxies commonly drop a connection that is silent for 30.
_WATCH_SECONDS = 0.5
_UPLOAD_TIMEOUT = httpx.Timeout(600, connect=TIMEOUT.connect)  # The service is silent while it stores a large file.


class _Report(BaseModel):
    format: int


class Client:
    """The service at `url`. The `token` is by default that in KILN_TOKEN.

    A request that meets a restart, an outage or a full queue is repeated for up to `patience` seconds. Every failure
    is a `ClientError`, but for the `OSError` of a local file.
    """

    def __init__(self, url: str = DEFAULT_URL, *, token: str | None = None, patience: float = 120) -> None:
        self.patience = patience
        self._service = Connection(url, (os.environ.get("KILN_TOKEN", "") if token is None else token).strip())

    def close(self) -> None:
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(
        self,
        model: StrPath,
        spec: Mapping[str, Any],
        *,
        data: Mapping[str, StrPath] | None = None,
        samples: StrPath | None = None,
        labels: Mapping[str, str] | None = None,
        webhook: str | None = None,
    ) -> Job:
        """Uploads the files that the service lacks, and queues one job. `data` is external data by `location`."""
        files: dict[str, StrPath] = {}

        def uploaded(path: StrPath) -> str:
            files[digest := digest_of(path)] = path
            self._upload(digest, path)
            return digest

        fields = {
            "model": uploaded(model),
            "data": {location: uploaded(path) for location, path in (data or {}).items()},
            "samples": None if samples is None else uploaded(samples),
            "spec": dict(spec),
            "labels": dict(labels or {}),
            "webhook": webhook,
        }
        request = {
            "json": {name: value for name, value in fields.items() if value is not None},
            "headers": {"Idempotency-Key": str(uuid.uuid4())},
        }
        try:
            return self._ask(Job, "POST", "/v1/jobs", **request)
        except ClientError as error:
            if error.code != "unknown_file":
                raise
        for digest, path in files.items():  # The service keeps an unused file only for a while.
            self._upload(digest, path)
        return self._ask(Job, "POST", "/v1/jobs", **request)

    def wait(self, id: str, *, timeout: float = math.inf, watch: Callable[[Job], object] | None = None) -> Job:
        """The job once it has ended, in whichever way, or as it stands after `timeout` seconds.

        Until then, `watch` is shown the job about twice a second.
        """
        deadline = time.monotonic() + timeout
        while True:
            hold = min(_WATCH_SECONDS if watch else _HOLD_SECONDS, max(deadline - time.monotonic(), 0))
            job = self._ask(Job, "GET", _path(id), params={"wait": hold})
            if job.status.ended or time.monotonic() >= deadline:
                return job
            if watch:
                watch(job)

    def download(self, job: Job, folder: StrPath) -> Path:
        """Makes `folder`, which must be absent or empty, the job's bundle: whole and checked, or not at all.

        For a job that failed, this raises the job's error. A plan gives only its reports.
        """
        _check_succeeded(job)
        final = Path(folder).resolve()
        if final.exists() and any(final.iterdir()):
            raise FileExistsError(f"{str(folder)!r} is not empty. Download the bundle beside it, and then swap them.")
        final.parent.mkdir(parents=True, exist_ok=True)
        with staging_in(final.parent) as staged:
            if job.spec.get("plan_only"):
                reports = {it.name for it in job.artifacts if re.fullmatch(r"\w[\w+.-]*\.json", it.name)}
                for name in {"placement.json", *reports}:
                    (staged / name).write_bytes(self.read(job, name))
            else:
                self._unpack(job, staged)
            with suppress(FileNotFoundError):
                final.rmdir()  # On Windows, a folder cannot replace even an empty one.
            staged.rename(final)
        return Path(folder)

    def download_wheel(self, job: Job, folder: StrPath) -> Path:
        """Puts the job's wheel into `folder`, whole and checked, under the name that pip needs. Returns its path."""
        _check_succeeded(job)
        if not (name := next((it.name for it in job.artifacts if _WHEEL.fullmatch(it.name)), None)):
            raise ClientError.of(
                "no_result",
                f"Job {job.id} has no wheel. A plan has none, and for a bundle the job's log says why. If the job is "
                "older than the service's wheels, download its bundle, and run `kiln package`.",
            )
        Path(folder).mkdir(parents=True, exist_ok=True)
        with staging_in(Path(folder)) as staged:
            with (staged / name).open("w+b") as file:
                self._fetch(job, name, file)
            return (staged / name).replace(Path(folder, name))

    def read(self, job: Job, name: str) -> bytes:
        """One of the job's `artifacts`, checked against its digest. A failed job has its reports, if any."""
        with TemporaryFile() as file:
            self._fetch(job, name, file)
            return file.read()

    def benchmark(self, job: Job) -> dict[str, Any] | None:
        """The job's benchmark.json, or None if it measured nothing. A job that missed its latency gate has one."""
        return self._report(job, "benchmark.json")

    def accuracy(self, job: Job) -> dict[str, Any] | None:
        """The job's accuracy.json, or None unless it quantised or had a similarity gate, which it may have missed."""
        return self._report(job, "accuracy.json")

    def job(self, id: str) -> Job:
        return self._ask(Job, "GET", _path(id))

    def jobs(
        self, *, status: str | None = None, labels: Sequence[str] = (), limit: int = 50, cursor: str | None = None
    ) -> JobPage:
        """Lists jobs, newest first. Each of `labels` is `KEY=VALUE` or `KEY`; `cursor` is a page's `next_cursor`."""
        filters = {"status": status, "label": list(labels), "limit": limit, "cursor": cursor}
        return self._ask(JobPage, "GET", "/v1/jobs", params={k: v for k, v in filters.items() if v is not None})

    def cancel(self, id: str) -> Job:
        return self._ask(Job, "POST", _path(id, "cancel"))

    def delete(self, id: str) -> None:
        """Removes the job and its result, and stops it if it is running."""
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            with self._service.request("DELETE", _path(id)) as response:
                response.read()

        try:
            self._service.with_retries(attempt, self.patience)
        except ClientError as error:
            # An earlier attempt may have deleted the job, and only its answer been lost.
            if error.code != "not_found" or attempts == 1:
                raise

    def placement(self, id: str) -> bytes:
        """The job's placement.json as it is, since a newer service may write a newer format."""
        response = self._send("GET", _path(id, "placement"))
        self._service.read(_Report, response)
        return response.content

    def logs(self, id: str) -> str:
        return self._send("GET", _path(id, "logs")).text

    def _report(self, job: Job, name: str) -> dict[str, Any] | None:
        return json.loads(self.read(job, name)) if any(it.name == name for it in job.artifacts) else None

    def _upload(self, digest: str, path: StrPath) -> None:
        """Sends the file, unless the service has it already."""

        def attempt() -> None:
            with self._service.request("HEAD", f"/v1/files/{digest}") as response:
                response.read()  # An unread response would keep its connection from being reused.
            if not response.is_success:
                with (
                    Path(path).open("rb") as file,
                    self._service.request("PUT", f"/v1/files/{digest}", content=file, timeout=_UPLOAD_TIMEOUT) as sent,
                ):
                    sent.read()

        self._service.with_retries(attempt, self.patience)

    def _unpack(self, job: Job, folder: Path) -> None:
        with TemporaryFile(dir=folder) as archive:
            self._fetch(job, _ARCHIVE, archive)
            try:
                unpack(archive, folder)
            except tarfile.TarError as error:
                raise ClientError.of("damaged_bundle", f"{_ARCHIVE} cannot be unpacked: {error}.") from None
        check_bundle(folder)

    def _fetch(self, job: Job, name: str, file: BufferedRandom) -> None:
        """Downloads the artifact `name` into the empty `file`, and rewinds it. A broken download is resumed."""
        artifact = _artifact(job, name)

        def attempt() -> None:
            headers = {"Range": f"bytes={file.tell()}-"} if 0 < file.tell() < artifact.size else {}
            with self._service.request("GET", _path(job.id, "artifacts", *name.split("/")), headers=headers) as sent:
                if sent.status_code != 206:
                    file.truncate(file.seek(0))
                file.writelines(sent.iter_bytes())
            if file.tell() < artifact.size:  # A proxy may end a broken answer as if it were whole.
                raise TransientFailure(
                    ClientError.of("unavailable", f"{name} came from {self._service.where} cut short.")
                )

        self._service.with_retries(attempt, self.patience)
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != artifact.sha256:
            detail = f"{name} came from {self._service.where} damaged: it does not match its SHA-256."
            raise ClientError.of("unavailable", detail)
        file.seek(0)

    def _ask(self, answer: type[Answer], method: str, path: str, **options: Any) -> Answer:
        return self._service.read(answer, self._send(method, path, **options))

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        def attempt() -> httpx.Response:
            with self._service.request(method, path, **options) as response:
                response.read()
                return response

        return self._service.with_retries(attempt, self.patience)


def _path(id: str, *parts: str) -> str:
    return "/".join(["/v1/jobs", *(quote(part, safe="") for part in (id, *parts))])


def _artifact(job: Job, name: str) -> Artifact:
    for artifact in job.artifacts:
        if artifact.name == name:
            return artifact
    raise ClientError.of("no_result", f"Job {job.id} has no artifact {name!r}; its status is {job.status}.")


def _check_succeeded(job: Job) -> None:
    if job.error:
        raise ClientError(job.error)
    if job.status is Status.CANCELLED:
        raise ClientError.of("cancelled", f"Job {job.id} was cancelled on the service.")
    if not job.status.ended:
        raise ClientError.of("no_result", f"Job {job.id} is still {job.status}. Download what `wait` returns.")
