"""`kiln jobs`."""

from pathlib import Path
from typing import Annotated

import typer

from app.cli.destination import delivering
from app.cli.output import AsJson, note, print_json, print_table, reporting_errors, saving
from tensorkiln_client import DEFAULT_URL, Client, Job, Status
from workers.errors import InvalidRequest

jobs = typer.Typer(name="jobs", subcommand_metavar="[download ID | cancel ID | delete ID]")

Server = Annotated[str, typer.Option(metavar="URL", help="The service to ask.")]
JobId = Annotated[str, typer.Argument(metavar="ID", help="As `kiln jobs` shows it.")]


@jobs.callback(invoke_without_command=True)
def list_jobs(
    context: typer.Context,
    server: Server = DEFAULT_URL,
    status: Annotated[Status | None, typer.Option(help="Only jobs in this state.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="Only jobs with this label.")] = None,
    limit: Annotated[int, typer.Option(help="How many to list, at most 200.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List a service's jobs, newest first, or download, cancel or delete one."""
    with reporting_errors(as_json):
        if verb := context.invoked_subcommand:
            if status or label:
                raise InvalidRequest(f"--status and --label only filter the list. `kiln jobs {verb}` takes one ID.")
            # --server and --json may also come before the verb.
            context.default_map = {verb: {"server": server, "as_json": as_json}}
            return
        with Client(server) as client:
            page = client.jobs(limit=limit, status=status, labels=label or ())
    if as_json:
        print_json(page.model_dump(mode="json"))
    else:
        print_table([("ID", "CREATED", "NAME", "STATUS", "LABELS"), *map(_row, page.jobs)])


@jobs.command()
def download(
    id: JobId,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for its bundle.")] = None,
    wheel: Annotated[Path | None, typer.Option(metavar="FOLDER", help="The folder for its wheel.")] = None,
    server: Server = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Fetch the bundle or the wheel of a job that has succeeded, and print where it is."""
    paths = {}
    with reporting_errors(as_json), Client(server) as client:
        if out is None and wheel is None:
            raise InvalidRequest("Give --out DIR for the job's bundle, --wheel FOLDER for its wheel, or both.")
        job = client.job(id)
        if out is not None:
            with delivering(out) as delivery:
                client.download(job, delivery.folder)
            if delivery.kept_bundle:
                note(delivery.kept_bundle)
            paths["out"] = str(out)
        if wheel is not None:
            with saving("The wheel", wheel):
                paths["wheel"] = str(client.download_wheel(job, wheel))
    if as_json:
        print_json({"out": None, "wheel": None} | paths)
    else:
        print(*paths.values(), sep="\n")


@jobs.command()
def cancel(id: JobId, server: Server = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Stop a job that is queued or running. It stays in the list."""
    with reporting_errors(as_json), Client(server) as client:
        job = client.cancel(id)
    if as_json:
        print_json(job.model_dump(mode="json"))
    else:
        print(f"Cancelled job {id}.")


@jobs.command()
def delete(id: JobId, server: Server = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Remove a job and its result, and stop it if it is running."""
    with reporting_errors(as_json), Client(server) as client:
        client.delete(id)
    if as_json:
        print_json({"id": id, "deleted": True})
    else:
        print(f"Deleted job {id}.")


def _row(job: Job) -> tuple[str, ...]:
    detail = job.error.code if job.error else job.stage if job.status is Status.RUNNING else job.waiting_for
    detail = ", ".join(filter(None, [detail, "cached" if job.cached else None]))
    return (
        job.id,
        f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S}",
        job.spec["name"],
        f"{job.status} ({detail})" if detail else job.status,
        " ".join(f"{key}={value}" for key, value in job.labels.items()),
    )
