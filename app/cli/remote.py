"""A compile on a service: upload, watch, download."""

import logging
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from app.cli.output import OnProgress, note
from app.client import Client, RemoteError
from app.schemas import Job
from compiler.errors import KilnError
from compiler.spec import Spec
from workers.archive import ARCHIVE, REPORTS, unpack
from workers.status import Status
from workers.workspace import stays_inside

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Cancelled(KilnError):
    code = "cancelled"
    title = "The job was cancelled"


def compile_remotely(url: str, model: Path, spec: Spec, out: Path, samples: Path | None, progress: OnProgress) -> str:
    """Fills `out` and raises as a compile in this process would, and returns the job's id."""
    with Client(url) as client:
        progress("upload", 0)
        job = client.submit(model, spec, data=_external_data(model), samples=samples)
        note(f"Submitted job {job.id}.")
        job = _watch(client, job, progress)
        if log.isEnabledFor(logging.INFO):
            note(client.logs(job.id).rstrip())
        if job.artifacts:
            progress("download", job.progress)
            _download(client, job, out)
    if job.error:
        raise RemoteError(job.error)
    if job.status is Status.CANCELLED:
        raise Cancelled(f"Job {job.id} was cancelled on the service.")
    return job.id


def _external_data(model: Path) -> dict[str, Path]:
    """A file that is absent, or not the model's to name, is not sent. The job's error then says which."""
    from compiler.frontend import external_locations

    named = {Path(location) for location in external_locations(model.absolute()) if stays_inside(location)}
    return {str(location): model.parent / location for location in sorted(named) if (model.parent / location).is_file()}


def _watch(client: Client, job: Job, progress: OnProgress) -> Job:
    try:
        while not job.status.ended:
            progress(job.stage or job.status, job.progress)
            job = client.job(job.id, wait=_POLL_SECONDS)
    except KeyboardInterrupt:
        with suppress(RemoteError):  # It has ended meanwhile.
            client.cancel(job.id)
            note(f"Cancelled job {job.id}.")
        raise
    return job


def _download(client: Client, job: Job, out: Path) -> None:
    artifacts = {artifact.name: artifact for artifact in job.artifacts}
    if ARCHIVE in artifacts:
        with TemporaryFile(dir=out) as archive:
            client.download(artifacts[ARCHIVE], archive)
            archive.seek(0)
            unpack(archive, out)
        return
    for name in artifacts.keys() & REPORTS:
        with (out / name).open("wb") as file:
            client.download(artifacts[name], file)
