"""A job's wheel, which is stored in parts and served whole."""

import base64
import hashlib
import json
import re
from pathlib import Path

import onnx
import pytest

from tests.app.harness import Server, until, wheel_of
from tests.app.models import HOST
from tests.app.placements import answer, run
from tests.support.graphs import normal, parse

SPEC = {"target": HOST, "name": "net", "verify": False}
WEIGHTS = normal(512, 512)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    onnx.save(parse("(float[1, 512] x) => (float[1, 512] y) { y = MatMul(x, w) }", w=WEIGHTS), path)
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), KILN_KEEP_FILES_SECONDS=2, KILN_LEASE_SECONDS=4) as server:
        yield server


def stored_bytes(server):
    return float(re.search(r'kiln_stored_bytes\{tenant="default"\} (\S+)', server.http.get("/metrics").text)[1])


def test_the_wheel_is_that_of_kiln_package_and_its_weights_are_stored_no_second_time(server, model, tmp_path):
    order = {"spec": SPEC, "headers": {"Idempotency-Key": "once"}}
    job = server.wait(first := server.submit(model, **order))
    wheel, others = wheel_of(job), {it["sha256"]: it["size"] for it in job["artifacts"] if it != wheel_of(job)}
    assert 0 < stored_bytes(server) - model.stat().st_size - sum(others.values()) < wheel["size"] - WEIGHTS.nbytes

    flags = "--out", tmp_path / "bundle", "--wheel", tmp_path / "served", "--server", server.url
    served = Path(answer("jobs", "download", job["id"], *flags)["wheel"])
    local = Path(answer("package", tmp_path / "bundle", "--wheel", tmp_path / "local")["wheel"])
    content = local.read_bytes()
    assert served.name == local.name == wheel["name"] and served.read_bytes() == content
    assert (len(content), hashlib.sha256(content).hexdigest()) == (wheel["size"], wheel["sha256"])
    assert wheel["url"].endswith(f"/{local.name}")
    assert server.http.head(wheel["url"]).headers["content-disposition"] == f'attachment; filename="{local.name}"'
    assert base64.b64decode(wheel_of(server.get(f"{first}/result", inline=True))["content_base64"]) == content

    start = content.index(weights := (tmp_path / "bundle/weights.bin").read_bytes())
    edges = [0, start - 1, start, start + len(weights) - 1, start + len(weights), len(content) - 1]
    for low, high in ((low, high) for low in edges for high in edges if low <= high):
        assert (
            server.http.get(wheel["url"], headers={"Range": f"bytes={low}-{high}"}).content == content[low : high + 1]
        )

    assert server.submit(model, **order) == first
    cached = server.wait(second := server.submit(model, spec=SPEC))
    server.http.delete(first).raise_for_status()
    assert cached["cached"] and server.http.get(wheel_of(cached)["url"]).content == content
    server.http.delete(second).raise_for_status()
    until(lambda: stored_bytes(server) == 0)


def test_a_job_whose_name_python_cannot_import_succeeds_without_one(server, dense, tmp_path):
    job = server.wait(path := server.submit(dense, spec=SPEC | {"name": "json"}))
    assert job["status"] == "succeeded"
    assert "The job has no wheel. The name 'json' is" in server.http.get(f"{path}/logs").text
    refused = run("jobs", "download", job["id"], "--wheel", tmp_path, "--server", server.url, "--json", status=1)
    assert "has no wheel" in json.loads(refused)["detail"]
