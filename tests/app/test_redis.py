"""The set-up of docker-compose.yml, run as plain processes: Redis, the API alone, and a separate worker."""

import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest
import redis
import yaml

from tests.app.harness import ROOT, Daemon, Server, lacking, problem, until
from tests.app.models import HOST, assert_computes

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


@pytest.fixture
def port():
    if shutil.which("redis-server") is None:
        lacking("redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def redis_server(folder, port):
    def answers():
        assert process.poll() is None
        with suppress(redis.ConnectionError):
            return client.ping()

    command = [*SERVICES["redis"]["command"], "--bind", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, cwd=folder) as process, redis.Redis("127.0.0.1", port) as client:
        try:
            until(answers)
            yield client
        finally:
            process.kill()


def settings(service, port):
    return {
        name: it.replace("redis:6379", f"127.0.0.1:{port}") for name, it in SERVICES[service]["environment"].items()
    }


def start_api(folder, port):
    _, *flags = SERVICES["api"]["command"]
    return Server(folder, *(flag.replace("0.0.0.0", "127.0.0.1") for flag in flags), **settings("api", port))


def start_worker(folder, port):
    return Daemon(folder, *SERVICES["worker"]["command"], **settings("worker", port))


def test_a_job_goes_through_redis_to_a_separate_worker(tmp_path, port, dense):
    with redis_server(tmp_path, port) as broker, start_api(tmp_path, port) as api:
        path = api.submit(dense, target=HOST)
        assert (broker.llen("tensorkiln"), api.get(path)["status"]) == (1, "queued")
        with start_worker(tmp_path, port) as worker:
            assert_computes(api.download(api.wait(path), tmp_path / "bundle"), dense)
            assert f":{worker.process.pid}." in api.http.get(f"{path}/logs").text
            assert worker.stop() == 0
    assert not (tmp_path / "kiln-data/queue.db").exists()


def test_jobs_outlast_a_redis_that_is_down_or_restarts(tmp_path, port):
    with start_api(tmp_path, port) as api, start_worker(tmp_path, port):
        for _ in range(2):
            assert "broker" in problem(api.http.get("/readyz"), 503, "unavailable")
            path = api.submit(b"")
            with redis_server(tmp_path, port):
                job = api.wait(path)
                assert (job["error"]["code"], job["attempts"]) == ("invalid_model", 1)
                assert api.get("/readyz") == {"status": "ok"}
