"""What becomes of a job when a process, a server or a disk fails."""

import hashlib
import os
import shlex
import signal
import socket
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from benchmarks.faults import FaultRun
from tests.app.harness import KILN, is_alive, lacking, problem, until
from tests.app.models import HOST, assert_computes
from workers.queue import Queue

QUEUE = "tensorkiln.prefer.x86-64-v2"


def ends_once(api, path, status, attempts):
    job, log = api.wait(path), api.http.get(f"{path}/logs").text
    assert (job["status"], job["attempts"]) == (status, attempts), log
    assert log.count("Succeeded.") + log.count("Failed with") + log.count("Cancelled.") == 1, log
    return job


@contextmanager
def sqlite_locked(setup):
    """Scaled out, there is nothing to lock."""
    with ExitStack() as stack:
        for path in setup.folder.glob("kiln-data/*.db"):
            stack.enter_context(closing(sqlite3.connect(path, timeout=60))).execute("BEGIN IMMEDIATE")
        yield


def test_a_short_run_of_random_faults_loses_nothing(setup):
    run = FaultRun(setup, jobs=4, seed=1, seconds_per_round=4)
    assert run.run() == []
    assert {"kill a worker", "kill the API"} <= run.faults.keys()


def test_a_job_survives_the_death_of_the_service(setup, gate, dense, tmp_path):
    server = setup.serve(KILN_LEASE_SECONDS=3, **gate.settings)
    path, child = server.submit(dense, target=HOST), gate.next_held()
    server.stop(signal.SIGKILL)
    until(lambda: not is_alive(child))
    server = setup.serve()
    assert_computes(server.download(ends_once(server, path, "succeeded", 2), tmp_path / "bundle"), dense)
    assert "The lease of attempt 1 ran out" in server.http.get(f"{path}/logs").text
    until(lambda: not any((setup.folder / "kiln-data/scratch").glob("*")))


def test_the_death_of_the_api_costs_only_the_uploads_in_transit(setup, gate):
    api, _ = setup.api(), setup.worker(**gate.settings)
    path, _ = api.submit(), gate.next_held()
    content = os.urandom(32 << 20)
    file = f"/v1/files/{hashlib.sha256(content).hexdigest()}"
    form = api.http.build_request("POST", "/v1/jobs", data={"target": "x86-64-v2"}, files={"model": content})
    with ExitStack() as stack:
        for line, kind, body in (
            ("POST /v1/jobs", form.headers["content-type"], form.read()),
            (f"PUT {file}", "a/b", content),
        ):
            upload = stack.enter_context(socket.create_connection(("127.0.0.1", form.url.port)))
            head = f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
            upload.sendall(head.encode() + body[:-1000])  # More than a socket holds, so the API has begun on it.
        api.stop(signal.SIGKILL)
    gate.open()
    api = setup.api()
    ends_once(api, path, "failed", 1)
    assert (len(api.get("/v1/jobs")["jobs"]), api.http.head(file).status_code) == (1, 404)
    assert max(each.stat().st_size for each in setup.folder.rglob("*")) < 16 << 20
    assert api.http.put(file, content=content).status_code == 201


def test_a_frozen_worker_wakes_to_find_its_job_gone(setup, gate, dense):
    api, frozen = setup.api(), setup.worker(KILN_LEASE_SECONDS=3, **gate.settings)
    path, child = api.submit(dense, spec={"target": HOST, "plan_only": True}), gate.next_held()
    with sqlite_locked(setup):  # SQLite would keep a frozen writer's lock for good.
        frozen.process.send_signal(signal.SIGSTOP)
        until(lambda: Path(f"/proc/{frozen.process.pid}/stat").read_text().split()[2] == "T")
    gate.open()
    setup.worker()
    job = ends_once(api, path, "succeeded", 2)
    until(lambda: not is_alive(child))
    frozen.process.send_signal(signal.SIGCONT)
    until(lambda: any(words in frozen.log for words in ("taken over", "abandoned")))
    assert ends_once(api, path, "succeeded", 2) == job


@pytest.mark.parametrize("setup", ["scaled"], indirect=True)
def test_jobs_outlast_whatever_happens_to_redis(setup):
    api = setup.api()
    flushed = api.submit(b"flushed")
    assert setup.redis.ask("LLEN", QUEUE) == 1
    setup.redis.ask("FLUSHALL")
    until(lambda: setup.redis.ask("LLEN", QUEUE) == 1)  # An autoscaler sees the job again, although no worker runs.
    worker = setup.worker()
    ends_once(api, flushed, "failed", 1)

    setup.redis.ask("CONFIG", "SET", "min-replicas-to-write", 1)  # Now it answers each write with an error.
    refused = api.submit(b"read-only")
    until(lambda: "NOREPLICAS" in worker.log)

    setup.redis.stop()
    assert "broker" in problem(api.http.get("/readyz"), 503, "unavailable")
    waiting = api.submit(b"down")

    setup.redis.start()
    for path in refused, waiting, api.submit(b"back"):
        ends_once(api, path, "failed", 1)
    until(lambda: setup.redis.ask("LLEN", QUEUE) == 0)
    assert (api.get("/readyz"), worker.stop()) == ({"status": "ok"}, 0)


def test_duplicate_messages_compile_once(setup, gate):
    server = setup.serve(KILN_CONCURRENCY=2, **gate.settings)
    path, _ = server.submit(), gate.next_held()
    broker = setup.folder / "kiln-data/queue.db"
    queue = Queue(setup.settings.get("KILN_BROKER_URL", f"sqla+sqlite:///{broker}"))
    queue.publish(QUEUE, [path.rpartition("/")[2]] * 20)
    other, _ = server.submit(b"behind the duplicates"), gate.next_held()
    if setup.redis:
        until(lambda: setup.redis.ask("LLEN", QUEUE) == 0)
    else:
        with closing(sqlite3.connect(broker, timeout=60)) as messages:
            until(lambda: messages.execute("SELECT count(*) FROM kombu_message").fetchall() == [(0,)])
    gate.open()
    for each in path, other:
        ends_once(server, each, "failed", 1)


@pytest.mark.parametrize("setup", ["scaled"], indirect=True)
def test_a_compile_waits_out_a_database_that_is_down(setup, postgres, gate, dense, tmp_path):
    server = setup.serve(KILN_LEASE_SECONDS=4, **gate.settings)
    path, child = server.submit(dense, target=HOST), gate.next_held()
    postgres.stop()
    try:
        gate.open()
        for response in server.post(target="x86-64-v2"), server.http.get(path):
            assert "Try again" in problem(response, 503, "unavailable") and response.headers["retry-after"]
        assert "database" in problem(server.http.get("/readyz"), 503, "unavailable")
        assert server.get("/healthz") == {"status": "ok"}
        until(lambda: not is_alive(child) and server.log.count("The lease was not renewed") > 4)
    finally:
        postgres.start()
    assert_computes(server.download(ends_once(server, path, "succeeded", 1), tmp_path / "bundle"), dense)


@pytest.mark.parametrize("setup", ["embedded"], indirect=True)
def test_a_compile_waits_out_a_database_that_is_locked(setup, gate):
    server = setup.serve(KILN_LEASE_SECONDS=2, **gate.settings)
    path, _ = server.submit(), gate.next_held()
    with sqlite_locked(setup):
        gate.open()
        time.sleep(3)
        assert server.get(path)["status"] == "running"
    job = server.wait(path)  # Its lease has run out, so it is a race whether the first attempt counts.
    assert ends_once(server, path, "failed", job["attempts"])["error"]["code"] == "invalid_model"


@pytest.fixture
def small_disk(tmp_path):
    """The settings that give `kiln` a real 64 MiB file system, and a path on it for the test to write to."""
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=64m none "$0" && echo && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--map-root-user", "--mount", "sh", "-c", script, disk], **pipes) as holder:
        if not holder.stdout.readline():
            lacking("user namespaces")
        enter = f"nsenter --target {holder.pid} --user --mount --preserve-credentials"
        (program := tmp_path / "kiln").write_text(f'#!/bin/sh\nexec {enter} {shlex.quote(str(KILN))} "$@"\n')
        program.chmod(0o755)
        yield {"program": program, "KILN_DATA": disk}, Path(f"/proc/{holder.pid}/root{disk}/ballast")


def fill(ballast):
    with suppress(OSError), ballast.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


@pytest.mark.parametrize("setup", ["embedded"], indirect=True)
def test_on_a_full_disk_jobs_can_be_deleted_and_that_makes_room(setup, small_disk):
    settings, ballast = small_disk
    api = setup.api(**settings)
    small, large, other = (api.submit(os.urandom(size)) for size in (10, 18 << 20, 4 << 20))
    fill(ballast)
    assert api.http.post(f"{small}/cancel").status_code == 200
    fill(ballast)
    assert api.http.delete(other).status_code == 204
    api.submit(os.urandom(1 << 20))  # The upload takes the room of the deleted job, with no worker running.

    api.stop()
    fill(ballast)
    server = setup.serve(KILN_LEASE_SECONDS=4, **settings)
    assert "disk" in server.http.get("/readyz").json()["failing"]
    assert server.http.delete(large).status_code == 204
    until(lambda: server.http.get("/readyz").status_code == 200)


def test_a_full_disk_refuses_new_work_and_delays_the_old(setup, small_disk, gate, dense, tmp_path):
    settings, ballast = small_disk
    server = setup.serve(KILN_LEASE_SECONDS=5, **settings, **gate.settings)
    path, _ = server.submit(dense, target=HOST), gate.next_held()
    fill(ballast)
    assert "disk is full" in problem(server.post(bytes(8 << 20), target="x86-64-v2"), 503, "unavailable")
    assert "disk" in server.http.get("/readyz").json()["failing"]
    gate.open()
    until(lambda: "The attempt was abandoned" in server.log and "needs 16 MiB" in server.log)
    ballast.unlink()
    assert_computes(server.download(ends_once(server, path, "succeeded", 2), tmp_path / "bundle"), dense)
    assert len(server.get("/v1/jobs")["jobs"]) == 1


def test_a_crash_is_retried_up_to_the_last_attempt(setup, gate):
    server = setup.serve(**gate.settings)
    doomed = server.submit(b"doomed")
    for _ in range(3):
        os.kill(gate.next_held(), signal.SIGSEGV)
    error = ends_once(server, doomed, "failed", 3)["error"]
    assert error["code"] == "internal" and "signal 11" in error["detail"] and "3 attempts" in error["detail"]

    unlucky = server.submit(b"unlucky")
    os.kill(gate.next_held(), signal.SIGKILL)
    gate.open()
    assert ends_once(server, unlucky, "failed", 2)["error"]["code"] == "invalid_model"


def test_cancel_and_delete_end_the_compile(setup, gate):
    server = setup.serve(KILN_CONCURRENCY=1, **gate.settings)
    for method, route in ("POST", "/cancel"), ("DELETE", ""):
        path, child = server.submit(), gate.next_held()
        group = os.getpgid(child)
        server.http.request(method, path + route).raise_for_status()
        until(lambda: not is_alive(child) and not is_alive(group))  # noqa: B023
    assert [job["status"] for job in server.get("/v1/jobs")["jobs"]] == ["cancelled"]


@pytest.mark.parametrize(
    ("setup", "name", "value"),
    [("embedded", "KILN_TIME_LIMIT_SECONDS", 0.1), ("scaled", "KILN_MEMORY_LIMIT_BYTES", "30MiB")],
    indirect=["setup"],
)
def test_a_compile_past_a_limit_fails_at_once(setup, dense, name, value):
    server = setup.serve(**{name: value})
    error = ends_once(server, server.submit(dense), "failed", 1)["error"]
    assert error["code"] == "limit_exceeded" and name in error["detail"]


def test_sigterm_lets_running_jobs_finish_and_starts_no_more(setup, gate):
    api, worker = setup.api(), setup.worker(KILN_CONCURRENCY=1, **gate.settings)
    running, queued = api.submit(b"first"), api.submit(b"second")
    gate.next_held()
    worker.process.terminate()
    until(lambda: "Stopping when the running jobs end" in worker.log)
    gate.open()
    assert worker.process.wait() == 0
    assert [api.get(job)["status"] for job in (running, queued)] == ["failed", "queued"]
    assert api.get(queued)["waiting_for"] == "No worker is ready."
