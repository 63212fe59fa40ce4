"""`kiln host`."""

import re
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from app.cli.folders import Folder, check_verdict, read_checked
from app.cli.output import note, reporting_errors
from app.cli.secrets import shed_secrets
from app.host.limits import Limits
from app.listening import is_loopback, listen, resolve, url_of
from compiler.quotas import usable_cpus
from workers.errors import InvalidRequest

if TYPE_CHECKING:
    from app.host.endpoint import Endpoint

_DEFAULT_THREADS = 4  # More threads shorten a run by less than they would serve in runs of their own.
_GRACE_SECONDS = 20  # Kubernetes kills a process 30 seconds after it has asked it to stop.
_KEEP_ALIVE_SECONDS = 75  # Load balancers commonly keep an idle connection for 60, and fail on one that has closed.


def _bytes(text: str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if not 1 <= size < sys.maxsize:
        raise typer.BadParameter("It must be a size above 0, such as 4096 or 64MiB.")
    return size


def _size(help: str) -> Any:
    return typer.Option(parser=_bytes, metavar="SIZE", help=help)


def _count(help: str) -> Any:
    return typer.Option(min=1, max=1024, metavar="N", help=help)


def _seconds(help: str) -> Any:
    return typer.Option(min=1, max=1 << 24, metavar="SECONDS", help=help)


def host(
    context: typer.Context,
    folder: Folder,
    host: Annotated[str, typer.Option(help="The address to listen on. Whoever reaches it is served.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    name: Annotated[str | None, typer.Option(help="The model's name in paths. [default: the spec's]")] = None,
    threads: Annotated[int | None, _count("The threads of one run. [default: the CPUs, up to 4]")] = None,
    concurrency: Annotated[int | None, _count("Runs at once. [default: enough to fill the CPUs]")] = None,
    max_request_bytes: Annotated[int, _size("A request's body, also once it is inflated.")] = 64 << 20,
    max_output_bytes: Annotated[int, _size("The outputs of a run with open sizes.")] = 256 << 20,
    max_memory_bytes: Annotated[
        int | None, _size("The working memory of a run with open sizes. [default: a share of the machine's]")
    ] = None,
    max_run_seconds: Annotated[int, _seconds("One run, from when it has its turn.")] = 300,
    max_pending_bytes: Annotated[int, _size("All the requests and answers that are held at once.")] = 1 << 30,
    max_sequences: Annotated[int, _count("Open sequences, for a bundle with state.")] = 32,
    timeout: Annotated[int, _seconds("For a body, an answer, or a sequence's next step.")] = 300,
) -> None:
    """Serve a bundle by the Open Inference Protocol."""
    shed_secrets(context)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn first finishes its requests, and then calls these.
        signal.signal(number, lambda number, frame: sys.exit(0))
    cpus = usable_cpus()
    threads = threads or min(max(cpus // (concurrency or 1), 1), _DEFAULT_THREADS)
    limits = Limits(
        threads=threads,
        concurrency=concurrency or -(-cpus // threads),
        request_bytes=max_request_bytes,
        output_bytes=max_output_bytes,
        memory_bytes=max_memory_bytes,
        pending_bytes=max_pending_bytes,
        sequences=max_sequences,
        run_seconds=max_run_seconds,
        timeout_seconds=timeout,
    )
    with reporting_errors(), listen(resolve(host, port)) as listener:
        _serve(listener, _load(folder, name, limits), limits)


def _load(folder: Path, name: str | None, limits: Limits) -> "Endpoint":
    from app.host.endpoint import Endpoint, Manifest

    if name is not None and not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InvalidRequest(f"--name is {name!r}. It may have letters, digits and '_', and after those also '.-'.")
    manifest = read_checked(folder, Manifest)
    check_verdict(folder)
    refusal = f"The bundle {str(folder)!r} is for {manifest.requires['os']} on {manifest.requires['arch']}"
    if manifest.requires["arch"] == "wasm32":
        raise InvalidRequest(f"{refusal}, and runs only in JavaScript. Compile the model for this machine.")
    try:
        return Endpoint(name or manifest.name, folder, manifest, limits)
    except (OSError, RuntimeError) as error:
        raise InvalidRequest(f"{refusal}, and does not run here. {error}") from None


def _serve(listener: socket.socket, endpoint: "Endpoint", limits: Limits) -> None:
    import uvicorn

    from app.host.routes import create_app

    if not (is_on_loopback := is_loopback(listener.getsockname()[0])):
        note("warning: The server has neither tokens nor TLS. Whoever reaches this address can run the model.")
    config = uvicorn.Config(
        create_app(endpoint, limits, is_on_loopback=is_on_loopback),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    print(f"Tensorkiln is hosting {endpoint.name!r} at {url_of(listener)}", flush=True)
    uvicorn.Server(config).run([listener])
