"""The client, and the command on top of it, against real services."""

import json
import os
import re

import onnx
import pytest

from tensorkiln_client import Client, ClientError, Status
from tests.app import models
from tests.app.harness import ROOT, Daemon, Server, environment, kiln
from tests.app.models import HOST, assert_computes
from tests.client.relay import Relay
from tests.support.installing import new_environment, pip, run

ALONE = """
import json, sys
from tensorkiln_client import Client
with Client(sys.argv[1]) as client:
    job = client.submit("model.onnx", json.loads(sys.argv[2]), data={"data/w.bin": "data/w.bin"})
    client.download(client.wait(job.id), "bundle")
"""


def test_the_client_installs_and_works_alone(tmp_path):
    programs = new_environment(tmp_path / "venv")
    pip(programs, "install", "--no-compile", ROOT / "client")
    installed = {it["name"].lower() for it in json.loads(pip(programs, "list", "--format", "json"))}
    assert len(installed) < 20 and not installed & {"tensorkiln", "numpy", "onnx", "fastapi", "celery"}
    assert any((tmp_path / "venv").glob("lib/*/site-packages/tensorkiln_client/py.typed"))

    model, spec = models.dense(tmp_path / "model.onnx", location="data/w.bin"), json.dumps({"target": HOST})
    with Server(tmp_path / "service") as server:
        run(programs / "python", "-I", "-c", ALONE, server.url, spec, cwd=tmp_path, env=environment())
        assert_computes(tmp_path / "bundle", model)

        again = "--target", "host", "--server", server.url, "--label", "run=a=b", "--out", tmp_path / "again"
        assert re.search(r"job +\w+ \(cached\)", kiln("compile", model, *again).stdout)
        assert [job["cached"] for job in server.get("/v1/jobs", label="run=a=b")["jobs"]] == [True]


def test_a_compile_survives_an_api_that_is_killed_at_each_step(tmp_path):
    model = models.dense(tmp_path / "model.onnx")
    padded = onnx.load(model)
    padded.doc_string = os.urandom(100_000).hex()
    onnx.save(padded, model)

    def is_downloading(sent, received):
        return b"application/x-tar" in received and len(received.partition(b"application/x-tar")[2]) > 20_000

    triggers = [
        lambda sent, received: len(sent) > 100_000,
        lambda sent, received: b"202 Accepted" in received,  # The job exists, and the client does not hear of it.
        lambda sent, received: b"?wait=" in sent,
        is_downloading,
    ]
    folder = tmp_path / "service"
    with Relay(lambda: Server(folder, "--no-worker"), triggers) as relay, Daemon(folder, "worker"):
        done = kiln("compile", model, "--target", "host", "--server", relay.url, "--out", tmp_path / "out")
        assert (done.returncode, relay.triggers) == (0, []), done.stderr
        assert len(relay.api.get("/v1/jobs")["jobs"]) == 1
    traffic = b"".join(relay.requests)
    assert (traffic.count(b"PUT /v1/files/"), traffic.count(b"Range: bytes=")) == (2, 1)
    assert_computes(tmp_path / "out", model)


def test_jobs_are_cancelled_and_deleted(tmp_path, dense):
    with Server(tmp_path, "--no-worker") as server, Client(server.url, token="") as client:
        first, second, third = (client.submit(dense, {"target": "x86-64-v2"}).id for _ in range(3))
        there = "--server", server.url

        cancelled = json.loads(kiln("jobs", "cancel", first, *there, "--json").stdout)
        assert (cancelled["id"], cancelled["status"]) == (first, "cancelled")
        assert kiln("jobs", *there, "delete", second).stdout == f"Deleted job {second}.\n"
        again = kiln("jobs", *there, "--json", "delete", second)
        assert (again.returncode, json.loads(again.stdout)["code"]) == (1, "not_found")
        filtered = kiln("jobs", *there, "--status", "failed", "delete", third)
        assert (filtered.returncode, "--status" in filtered.stderr) == (2, True)

        assert re.findall(r"(?m)^([0-9a-f]+) .* (\w+ed)\b", kiln("jobs", *there).stdout) == [
            (third, "queued"),
            (first, "cancelled"),
        ]
        client.delete(first)
        assert [job.id for job in client.jobs().jobs] == [third]


def test_tokens_quotas_and_the_queue(tmp_path, dense):
    token = kiln("token", "create", "--tenant", "team", cwd=tmp_path).stdout.strip()
    limits = {"KILN_MAX_QUEUED_JOBS": 2, "KILN_MAX_STORED_BYTES": "100KB"}
    (tmp_path / "large.npz").write_bytes(bytes(99_900))  # It would fit, but for the model.
    spec = {"target": "x86-64-v2"}
    with Server(tmp_path, "--no-worker", **limits) as server, Client(server.url, token=token, patience=0) as client:
        first, second = (client.submit(dense, spec, labels={"n": str(n)}) for n in (1, 2))
        assert server.log.count("PUT /v1/files/") == 1
        with pytest.raises(ClientError) as refusal:
            client.submit(dense, spec)
        assert refusal.value.code == "too_many_jobs"

        page = client.jobs(limit=1)
        assert [job.id for job in page.jobs + client.jobs(cursor=page.next_cursor).jobs] == [second.id, first.id]
        assert client.cancel(first.id).status is Status.CANCELLED
        waiting = client.wait(second.id, timeout=0.1)
        assert waiting.status is Status.QUEUED
        for job, code in ((client.wait(first.id), "cancelled"), (waiting, "no_result")):
            with pytest.raises(ClientError) as refusal:
                client.download(job, tmp_path / "bundle")
            assert refusal.value.code == code
        assert waiting.waiting_for in kiln("jobs", "--server", server.url, KILN_TOKEN=f"{token}\r\n").stdout

        flags = dense, "--samples", "large.npz", "--target", "aarch64", "--server", server.url, "--out", "out", "--json"
        for given, exit_code, code in ((token[:-1], 2, "unauthorized"), (token, 4, "storage_full")):
            done = kiln("compile", *flags, cwd=tmp_path, KILN_TOKEN=given)
            assert (done.returncode, json.loads(done.stdout)["code"]) == (exit_code, code)
            assert token[:-1] not in done.stdout + done.stderr
