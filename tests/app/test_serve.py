"""The service's processes: how they start and stop, and what becomes of a job when one of them dies."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.harness import Daemon, Server, is_alive, kiln, problem, until
from tests.app.models import HOST, assert_computes


def test_it_serves_loopback_from_any_folder(tmp_path, dense):
    folder = tmp_path / "my project #1 100%?"
    for name in ("app", "compiler", "workers"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("raise SystemExit('the user package was imported')")
    with Server(folder, KILN_CACHE_DIR=folder / "cache") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.wait(server.submit(dense))["status"] == "succeeded"
        assert server.stop(signal.SIGINT) == 0
        assert "Traceback" not in server.log
    assert not any((folder / "kiln-data/scratch").iterdir())


@pytest.mark.parametrize("method", ["POST", "DELETE"])
def test_cancel_and_delete_end_the_compile(tmp_path, gate, dense, method):
    with Server(tmp_path, KILN_CONCURRENCY=1, **gate.settings) as server:
        job = server.submit(dense)
        child = gate.next_held()
        assert server.get(job)["status"] == "running"
        server.http.request(method, f"{job}/cancel" if method == "POST" else job).raise_for_status()
        until(lambda: not is_alive(child))
        gate.open()
        assert server.wait(server.submit(b""))["error"]["code"] == "invalid_model"
        assert len(server.get("/v1/jobs", status="cancelled")["jobs"]) == (method == "POST")


def test_a_job_survives_the_death_of_the_service(tmp_path, gate, dense):
    with Server(tmp_path, KILN_LEASE_SECONDS=5, **gate.settings) as server:
        path = server.submit(dense, target=HOST)
        child = gate.next_held()
        server.stop(signal.SIGKILL)
    until(lambda: not is_alive(child))
    with Server(tmp_path) as server:
        job = server.wait(path)
        assert_computes(server.download(job, tmp_path / "bundle"), dense)
        assert job["attempts"] == 2
        assert "The lease of attempt 1 ran out" in server.http.get(f"{path}/logs").text
        until(lambda: not any((tmp_path / "kiln-data/scratch").iterdir()))


def test_sigterm_lets_running_jobs_finish_and_starts_no_more(tmp_path, gate, dense):
    with (
        Server(tmp_path, "--no-worker") as api,
        Daemon(tmp_path, "worker", KILN_CONCURRENCY=1, **gate.settings) as worker,
    ):
        running, queued = api.submit(dense), api.submit(dense)
        gate.next_held()
        worker.process.terminate()
        until(lambda: "Stopping when the running jobs end" in worker.log)
        gate.open()
        assert worker.process.wait() == 0
        assert [api.get(job)["status"] for job in (running, queued)] == ["succeeded", "queued"]


def test_a_waiting_client_is_answered_when_the_api_stops(tmp_path):
    with Server(tmp_path, "--no-worker") as api, ThreadPoolExecutor() as pool:
        job = api.submit()
        waiting = pool.submit(api.wait, job)
        api.get(job, wait=1)
        assert api.stop() == 0
        assert waiting.result()["status"] == "queued"


def test_a_compile_that_crashes_fails_only_its_job(tmp_path, gate):
    with Server(tmp_path, **gate.settings) as server:
        job = server.submit()
        os.kill(gate.next_held(), signal.SIGSEGV)
        error = server.wait(job)["error"]
        assert error["code"] == "internal" and "signal 11" in error["detail"]
        gate.open()
        assert server.wait(server.submit())["error"]["code"] == "invalid_model"


def test_a_compile_past_its_time_is_ended(tmp_path, gate):
    with Server(tmp_path, KILN_TIME_LIMIT_SECONDS=1, **gate.settings) as server:
        error = server.wait(server.submit())["error"]
        assert error["code"] == "limit_exceeded" and "KILN_TIME_LIMIT_SECONDS" in error["detail"]


def test_a_broken_store_is_an_outage_not_a_fault(tmp_path):
    with Server(tmp_path, "--no-worker") as api:
        shutil.rmtree(tmp_path / "kiln-data/files")
        (tmp_path / "kiln-data/files").touch()
        assert "files" in problem(api.http.get("/readyz"), 503, "unavailable")
        assert "Try again" in problem(api.post(target="aarch64"), 503, "unavailable")
        assert api.get("/v1/jobs")["jobs"] == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KILN_CONCURRENCY", "many"),
        ("KILN_BROKER_URL", "127.0.0.1"),
        ("KILN_DATABASE_URL", "jobs.db"),
        ("KILN_FILES_URL", "files"),
        ("KILN_DATA", "/dev/null/data"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, name, value):
    done = kiln("worker", cwd=tmp_path, **{name: value})
    assert (done.returncode, name in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_a_port_in_use_is_named(tmp_path, api):
    done = kiln("serve", "--port", api.url.rpartition(":")[2], cwd=tmp_path)
    assert done.returncode == 2 and "already in use" in done.stderr
