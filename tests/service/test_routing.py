"""Celery carries each job to the right worker, at the right turn."""

import re
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from celery import Celery

from tests.app.harness import until
from tests.app.models import HOST
from tests.service.test_operating import install_plugin

OLD_CPU = """
from pathlib import Path
from compiler.target import host
host._CPUINFO = Path(__file__).with_name("cpuinfo")
"""


def without_avx2(folder):
    """Returns the settings of a worker whose CPU seems to have only x86-64-v2. It alone has the plug-in `acme`."""
    install_plugin(folder, "1.0")
    (folder / "cpuinfo").write_text(Path("/proc/cpuinfo").read_text().replace(" avx2", ""))
    (folder / "sitecustomize.py").write_text(OLD_CPU)
    return {"PYTHONPATH": folder}


def worker_of(api, path):
    """Returns the id of the process that took the job."""
    api.wait(path)
    (pid,) = re.findall(r"began on \S+:(\d+)\.", api.http.get(f"{path}/logs").text)
    return int(pid)


@pytest.mark.parametrize("setup", ["scaled"], indirect=True)
def test_each_job_goes_to_the_worker_that_can_do_it(setup, dense, tmp_path):
    api, old = setup.api(), setup.worker(**without_avx2(tmp_path / "site")).process.pid
    gated = api.submit(
        dense, spec={"target": "x86-64-v3", "measure": {"threads": 1}, "require": {"max_latency_ms": 1e-6}}
    )
    native = api.submit(spec={"target": "x86-64-v3", "require": {"verified": "native"}})
    tuned = api.submit(spec={"target": "x86-64-v3", "tune": {"seconds": 1}})
    assert worker_of(api, api.submit(b"no better worker", target="x86-64-v3")) == old
    lacking = "No worker has a CPU that runs x86-64-v3. Their CPUs lack avx2."
    assert [api.get(path)["waiting_for"] for path in (gated, native, tuned)] == [lacking] * 3
    assert [setup.redis.ask("LLEN", f"tensorkiln.{use}.x86-64-v3") for use in ("time", "run")] == [2, 1]

    new = setup.worker().process.pid
    assert [worker_of(api, path) for path in (gated, native, tuned)] == [new] * 3
    job = api.get(gated)
    assert (job["error"]["code"], job["error"]["gate"]) == ("gate_failed", "max_latency_ms")
    assert job["error"]["found"] == api.get(f"{gated}/artifacts/benchmark.json")["latency_ms"]

    assert {worker_of(api, api.submit(b"%d" % n, target="x86-64-v3")) for n in range(4)} == {new}
    assert worker_of(api, api.submit(spec={"target": "x86-64-v3", "backends": ["acme"]})) == old
    targets = {it["name"]: it["runs_on"] for it in api.get("/v1/targets")["targets"]}
    runs_on = {name: {int(worker.rpartition(":")[2]) for worker in workers} for name, workers in targets.items()}
    assert [runs_on[name] for name in ("x86-64-v2", "x86-64-v3", "riscv64")] == [{old, new}, {new}, set()]
    assert runs_on["x86-64-v2-windows"] == runs_on["x86-64-v2-macos"] == set()


def test_a_busy_tenant_does_not_starve_another(setup):
    server = setup.api()
    busy, quiet = (server.using(setup.tokens.create(tenant)[1]) for tenant in ("busy", "quiet"))
    paths = [(api, api.submit(b"%d" % number)) for number, api in enumerate([busy] * 5 + [quiet] * 2)]
    setup.worker(KILN_CONCURRENCY=1)
    started = [api.wait(path)["started_at"] for api, path in paths]
    assert sorted(range(7), key=started.__getitem__) == [0, 5, 1, 6, 2, 3, 4]


@pytest.mark.parametrize("setup", ["embedded"], indirect=True)
def test_a_job_that_is_timed_has_its_worker_to_itself(setup, gate):
    server = setup.serve(KILN_CONCURRENCY=3, **gate.settings)
    before = [server.submit(b"%d" % number) for number in range(2)]
    gate.next_held(), gate.next_held()
    timed, after = server.submit(spec={"target": HOST, "measure": True}), server.submit(b"after")
    until(lambda: "was filled again" in server.log)  # The worker has held the timed job's task for two sweeps.
    assert [server.get(path)["status"] for path in (timed, after)] == ["queued"] * 2
    gate.open()
    *earlier, timed, after = map(server.wait, [*before, timed, after])
    assert max(job["finished_at"] for job in earlier) < timed["started_at"] < timed["finished_at"] < after["started_at"]


@pytest.mark.parametrize("setup", ["scaled"], indirect=True)
def test_a_monitor_sees_each_task_with_its_job(setup):
    monitor, events, server = Celery(broker=setup.settings["KILN_BROKER_URL"], set_as_current=False), [], setup.serve()

    def watch():
        with suppress(OSError), monitor.connection() as connection:
            receiver = monitor.events.Receiver(connection, handlers={"*": events.append})
            for _ in receiver.itercapture(wakeup=False):
                if any(event["type"] == "task-succeeded" for event in events):
                    return

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    until(lambda: any(event["type"] == "worker-heartbeat" for event in events))
    id = server.wait(server.submit())["id"]
    until(lambda: not watcher.is_alive())
    seen = {event["type"]: event for event in events if event["type"].startswith("task-")}
    assert seen.keys() == {"task-sent", "task-received", "task-started", "task-succeeded"}
    assert id in seen["task-received"]["args"] and seen["task-sent"]["queue"] == "tensorkiln.prefer.x86-64-v2"
    assert "failed with invalid_model" in seen["task-succeeded"]["result"]
    setup.redis.stop()
    until(lambda: "Cannot connect" in server.log)
    assert server.stop() == 0
