"""`kiln serve` and `kiln worker`."""

import logging
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.output import reporting_errors

if TYPE_CHECKING:
    from workers.service import Service

Data = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where jobs are kept. [default: KILN_DATA, or ./kiln-data]")
]


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    data: Data = None,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Run the API alone.")] = False,
) -> None:
    """Run the HTTP API and a worker."""
    from app.server import serving
    from workers.worker import Worker

    with reporting_errors():
        service = _open_service(data)
        with serving(service, host, port) as url:
            print(f"Tensorkiln is serving at {url}", flush=True)
            while no_worker:
                signal.pause()
            raise typer.Exit(Worker(service).run())


def worker(data: Data = None) -> None:
    """Run a worker, which compiles the jobs that an API queues."""
    from workers.worker import Worker

    with reporting_errors():
        raise typer.Exit(Worker(_open_service(data)).run())


def _open_service(data: Path | None) -> "Service":
    from workers.service import Service
    from workers.settings import load_settings

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: sys.exit(0))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in ("app", "workers", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    return Service(load_settings(data))
