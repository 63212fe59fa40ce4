"""Compiles on a service: uploads the model, watches the job and downloads its result."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from app.cli.output import OnProgress, note
from compiler.spec import Spec
from tensorkiln_client import Client, ClientError, Job
from workers.archive import is_report
from workers.errors import InvalidRequest
from workers.workspace import stays_inside

log = logging.getLogger(__name__)

_CANCEL_SECONDS = 3


def compile_remotely(
    url: str, model: Path, spec: Spec, out: Path, samples: Path | None, labels: Mapping[str, str], progress: OnProgress
) -> Job:
    """Fills the empty folder `out` with the job's result. If the job fails, saves its reports and raises its error."""
    with Client(url) as client:
        progress("upload", 0)
        fields = spec.model_dump(mode="json")
        try:
            job = client.submit(model, fields, data=_external_data(model), samples=samples, labels=labels)
        except OSError as error:
            raise InvalidRequest(f"{error.filename!r} cannot be read: {error.strerror}.") from None
        job = _watch(client, job, progress)
        if log.isEnabledFor(logging.INFO):
            note(client.logs(job.id).rstrip())
        if job.error:
            for name in filter(is_report, (artifact.name for artifact in job.artifacts)):
                (out / name).write_bytes(client.read(job, name))
        elif job.artifacts:
            progress("download", job.progress)
        client.download(job, out)  # This raises the job's error.
    return job


def _external_data(model: Path) -> dict[str, Path]:
    """Returns the model's external data files by their locations.

    A file that is absent, or that lies outside the model's folder, is left out. The job's error then names it.
    """
    from compiler.frontend import external_locations

    named = {PurePosixPath(location) for location in external_locations(model.absolute()) if stays_inside(location)}
    return {str(location): model.parent / location for location in sorted(named) if (model.parent / location).is_file()}


def _watch(client: Client, job: Job, progress: OnProgress) -> Job:
    """Shows the job's progress until it ends. Ctrl-C cancels the job."""

    def show(job: Job) -> None:
        progress(f"{job.status}: {job.waiting_for}" if job.waiting_for else job.stage or job.status, job.progress)

    try:
        note(f"Submitted job {job.id}.")
        return client.wait(job.id, watch=show)
    except KeyboardInterrupt:
        client.patience = _CANCEL_SECONDS
        with suppress(ClientError):  # The job has ended meanwhile, or the service is unreachable.
            client.cancel(job.id)
            note(f"Cancelled job {job.id}.")
        raise
