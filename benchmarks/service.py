"""What the service itself costs, on both set-ups. Exits with 1 if a bar is missed.

python -m benchmarks.service [upload] [waiting] [burst] [listing] [overhead] [plan] [latency]
"""

import hashlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from sqlalchemy import insert, text

from compiler.spec import parse_spec
from tests.app import models
from tests.app.harness import Server, kiln, until
from tests.service.servers import S3, Postgres
from tests.service.setups import KINDS, Setup
from tests.support.graphs import Graph, normal
from workers.records import Database
from workers.records.tables import Job, JobFile, Label, now

Row = tuple[str, str, bool]
"""What was measured, the figure, and whether it meets its bar."""

NewSetup = Callable[[], Setup]


def seconds(action: Callable[..., object], *arguments: object, **options: object) -> float:
    began = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - began


def upload(new: NewSetup) -> Iterator[Row]:
    setup = new()
    api = setup.api()
    api.submit()

    def memory(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{api.process.pid}/status").read_text())[1]) << 10

    before = memory("VmRSS")
    for how in "form", "PUT":
        with tempfile.TemporaryFile(dir=setup.folder) as file:
            file.writelines(os.urandom(1 << 20) for _ in range(2048))
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            if how == "form":
                api.http.post("/v1/jobs", data={"target": "aarch64"}, files={"model": file}).raise_for_status()
            else:
                api.http.put(f"/v1/files/{digest}", content=file).raise_for_status()
        grown = (memory("VmHWM") - before) / 1e6
        yield f"peak memory over idle, after 2 GiB by {how}", f"{grown:.0f} MB", grown < 100


def waiting(new: NewSetup) -> Iterator[Row]:
    api = new().api()
    paths = [api.submit(b"%d" % number) for number in range(100)]
    address = "127.0.0.1", api.http.base_url.port

    def latencies() -> list[float]:
        time.sleep(1)
        return [(time.sleep(0.01), seconds(api.get, paths[0]))[1] * 1e3 for _ in range(50)]

    rounds, told = [], []
    for _ in range(6):
        alone = latencies()
        with ExitStack() as stack:
            clients = [stack.enter_context(socket.create_connection(address)) for _ in paths]
            for client, path in zip(clients, paths):
                client.sendall(f"GET {path}?wait=600 HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            until(lambda: seconds(api.get, paths[0]) < 0.5)  # Their arrival is not what is measured.
            rounds.append((alone, latencies()))
            api.http.post(f"{paths.pop()}/cancel")
            told.append(seconds(clients[-1].recv, 1))
        paths.append(api.submit())
    ratio = median(median(beside) / median(alone) for alone, beside in rounds)
    taken = [each for _, beside in rounds for each in beside]
    figure = f"{ratio:.2f} (median {median(taken):.0f} ms, slowest {max(taken):.0f} ms)"
    yield "GET of a job beside 100 waiting clients, against none", figure, ratio < 2
    yield "a waiting client hears of its job's end after", f"{median(told) * 1e3:.0f} ms", median(told) < 1


def burst(new: NewSetup) -> Iterator[Row]:
    api, count = new().api(), 200
    with ExitStack() as stack:
        # The API shares one core with eight busy processes.
        core = {min(os.sched_getaffinity(0))}
        for thread in Path(f"/proc/{api.process.pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), core)
        for _ in range(8):
            busy = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(busy.kill)
            os.sched_setaffinity(busy.pid, core)
        unlimited = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        http = stack.enter_context(httpx.Client(base_url=api.url, limits=unlimited, timeout=None, trust_env=False))

        def post(number: int) -> int:
            return http.post("/v1/jobs", data={"target": "aarch64"}, files={"model": b"%d" % number}).status_code

        began = time.perf_counter()
        statuses = Counter(stack.enter_context(ThreadPoolExecutor(count)).map(post, range(count)))
        figure = f"{count - statuses[202]} (all answered in {time.perf_counter() - began:.0f} s)"
    yield f"of {count} POSTs at once on a busy core, those refused", figure, statuses[202] == count


def listing(new: NewSetup) -> Iterator[Row]:
    small, large = (_with_jobs(new(), count) for count in (1000, 100_000))
    queries = {
        "no filter": {},
        "a cursor near the end": {"cursor": "20260101T000100000000-00"},
        "a rare status": {"status": "failed"},
        "a common label": {"label": "team=search"},
        "a rare label": {"label": "first=yes"},
        "a label's key": {"label": "team"},
        "a common and a rare label": {"label": ["team=search", "first=yes"]},
        "a common label and a rare status": {"label": "team=search", "status": "failed"},
    }
    for what, query in queries.items():
        assert [len(api.get("/v1/jobs", **query)["jobs"]) for api in (small, large)] == [50, 50]
        pairs = [[seconds(api.get, "/v1/jobs", **query) for api in (small, large)] for _ in range(40)]
        ratio = median(many / few for few, many in pairs)
        yield (
            f"100,000 jobs against 1,000, {what}",
            f"{ratio:.2f} ({median(it for _, it in pairs) * 1e3:.0f} ms)",
            ratio < 1.25,
        )


def _with_jobs(setup: Setup, count: int) -> Server:
    """The oldest 60 have failed, and have the rare label. Each has ten files."""
    api = setup.api()
    database = Database(setup.database_url)
    spec, start = parse_spec({"target": "aarch64"}).model_dump(mode="json"), now().replace(2026, 1, 1, 0, 0, 0, 0)
    for numbers in (range(first, first + 1000) for first in range(0, count, 1000)):
        jobs, labels, files = [], [], []
        for number in numbers:
            id = hashlib.sha256(b"%d" % number).hexdigest()[:16]
            made = {"tenant": "default", "created_at": start + timedelta(seconds=number)}
            jobs.append(
                {"id": id, "status": "failed" if number < 60 else "succeeded", "spec": spec, "request": id, **made}
            )
            own = {"team": "search", "run": str(number)} | ({"first": "yes"} if number < 60 else {})
            labels += [{"job_id": id, "key": key, "value": value, **made} for key, value in own.items()]
            roles = enumerate(["model", *["artifact"] * 9])
            files += [{"job_id": id, "role": role, "name": str(it), "sha256": id * 4, "size": 1} for it, role in roles]
        with database.transaction() as session:
            for table, rows in (Job, jobs), (Label, labels), (JobFile, files):
                session.execute(insert(table), rows)
    if setup.redis:
        with database.transaction() as session:
            session.execute(text("ANALYZE"))  # As PostgreSQL does by itself within a minute.
    return api


def overhead(new: NewSetup) -> Iterator[Row]:
    setup = new()
    api, _ = setup.api(), setup.worker()

    def served(model: Path) -> None:
        api.download(api.wait(api.submit(model, target=models.HOST)), model.with_suffix(".served"))

    def local(model: Path) -> None:
        kiln(
            "compile", model, "--target", json.dumps(models.HOST), "--out", model.with_suffix(".local")
        ).check_returncode()

    # Each way has a model of its own, so that it finds nothing of the other's in the C compiler's cache.
    fresh = (models.dense(setup.folder / f"{rows}.onnx", rows) for rows in itertools.count(int(time.time()) % 1000 + 1))
    pairs = [(seconds(local, next(fresh)), seconds(served, next(fresh))) for _ in range(12)][1:]
    added = median(remote - here for here, remote in pairs)
    yield (
        "upload to download, over `kiln compile`",
        f"{added:+.2f} s on {median(it for it, _ in pairs):.2f} s",
        added < 1,
    )
    cached = median(
        seconds(served, model) for model in sorted(setup.folder.glob("*.onnx")) if model.with_suffix(".served").exists()
    )
    yield "upload to download, from the cache", f"{cached:.2f} s", cached < 1


def plan(new: NewSetup) -> Iterator[Row]:
    setup = new()
    api, _ = setup.api(), setup.worker()

    def planned(model: Path) -> None:
        assert api.wait(api.submit(model, spec={"target": "x86-64-v3", "plan_only": True}))["status"] == "succeeded"

    taken = median([seconds(planned, models.dense(setup.folder / f"{rows}.onnx", rows)) for rows in range(1, 13)][1:])
    yield "a `plan_only` job, from its upload until its client hears", f"{taken:.2f} s", taken < 0.5


def latency(new: NewSetup) -> Iterator[Row]:
    """A job measures a stack of layers, and `kiln run` then times its bundle."""
    setup, graph = new(), Graph()
    api, _ = setup.api(), setup.worker()
    x = graph.input(normal(128, 512))
    for layer in range(8):
        product = graph.node("MatMul", x, normal(512, 512, seed=layer) / 16, keep=False)
        x = graph.node("Relu", product, keep=layer == 7)
    np.savez(inputs := setup.folder / "inputs.npz", **graph.feeds)

    def ratio(bundle: Path) -> float:
        job = api.wait(api.submit(graph.model().SerializeToString(), spec={"target": models.HOST, "measure": True}))
        measured = json.loads((api.download(job, bundle) / "benchmark.json").read_bytes())["latency_ms"]
        (case,) = json.loads(kiln("run", bundle, "--inputs", inputs, "--json").stdout)["cases"]
        return measured / (1e3 * case["median_seconds"])

    ratios = [ratio(setup.folder / f"bundle{number}") for number in range(5)]
    figure = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    yield "a job's measured latency, against `kiln run`", figure, abs(median(ratios) - 1) < 0.1


def main() -> None:
    known = {each.__name__: each for each in (upload, waiting, burst, listing, overhead, plan, latency)}
    missed = False
    with Postgres() as postgres, S3() as s3:
        for kind, name in itertools.product(KINDS, sys.argv[1:] or known):
            with ExitStack() as stack:

                def new(servers: tuple = (postgres, s3) if kind == "scaled" else ()) -> Setup:
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                    return stack.enter_context(Setup(folder, *servers, shows_logs=False))

                for what, figure, is_met in known[name](new):
                    print(f"{kind:9}{what:66}{figure}{'' if is_met else '  MISSED'}", flush=True)
                    missed |= not is_met
    sys.exit(missed)


if __name__ == "__main__":
    main()
