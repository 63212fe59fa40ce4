"""`kiln serve` and `kiln worker`."""

import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.output import reporting_errors
from app.cli.systems import require_linux
from workers.errors import Unavailable

if TYPE_CHECKING:
    from workers.service import Service

Data = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where jobs are kept. [default: KILN_DATA, or ./kiln-data]")
]


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    root_path: Annotated[
        str, typer.Option(metavar="PATH", envvar="KILN_ROOT_PATH", help="The prefix under which a proxy serves it.")
    ] = "",
    data: Data = None,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Run the API alone.")] = False,
) -> None:
    """Run the HTTP API and a worker."""
    _require_linux()
    from app.server import serving
    from workers.worker import Worker

    with reporting_errors():
        service = _open_service(data)
        with serving(service, host, port, root_path) as url, service.sweeping():
            print(f"Tensorkiln is serving at {url}", flush=True)
            while no_worker:
                signal.pause()
            raise typer.Exit(Worker(service, expects_others=False).run())


def worker(
    data: Data = None,
    check: Annotated[bool, typer.Option("--check", help="Only ask whether a worker on this host takes jobs.")] = False,
) -> None:
    """Run a worker, which compiles the jobs that an API queues."""
    _require_linux()
    from workers.worker import Worker

    with reporting_errors():
        service = _open_service(data)
        if not check:
            with service.sweeping():
                raise typer.Exit(Worker(service, expects_others=True).run())
        if not service.fleet.is_alive_on(socket.gethostname()):
            raise Unavailable("No worker on this host has said lately that it takes jobs.")


def _require_linux() -> None:
    with reporting_errors():
        require_linux("The service", "Run it there or in a container, and use `kiln compile --server` from here.")


def _open_service(data: Path | None) -> "Service":
    from app.logs import log_as_json
    from workers.isolation import hide_this_process
    from workers.service import Service
    from workers.settings import load_settings

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: sys.exit(0))
    hide_this_process()
    log_as_json()
    return Service(load_settings(data))
