"""Real compiles over HTTP: what comes back when they succeed, and when they fail."""

import base64
import hashlib
import io
import json

import numpy as np
import pytest

from tests.app import models
from tests.app.harness import problem
from tests.app.models import HOST, assert_computes, rows_of
from workers.archive import names_in


@pytest.fixture(scope="module")
def job(server, dense):
    job = server.wait(server.submit(dense, spec={"target": HOST, "name": "net"}))
    assert job["status"] == "succeeded", job["error"]
    return job


@pytest.fixture(scope="module")
def path(job):
    return f"/v1/jobs/{job['id']}"


@pytest.fixture(scope="module")
def library(server, path):
    url = f"{path}/artifacts/libnet.so"
    return url, server.http.get(url).raise_for_status().content


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def failure(server, model, code, **fields):
    job = server.wait(server.submit(model, **fields))
    assert (job["status"], job["attempts"]) == ("failed", 1)
    assert (job["error"]["code"], job["error"]["type"]) == (code, f"urn:tensorkiln:error:{code}"), job["error"]
    assert "kiln-data" not in json.dumps(job["error"])
    return job


def test_the_downloaded_bundle_computes_the_model(server, job, dense, tmp_path):
    assert (job["progress"], job["attempts"], job["verification"]["status"]) == (1, 1, "passed")
    assert job["created_at"] < job["started_at"] < job["finished_at"]
    assert_computes(server.download(job, tmp_path), dense)
    assert (tmp_path / "selftest").stat().st_mode & 0o100


def test_each_artifact_is_the_file_in_the_archive(server, job, tmp_path):
    server.download(job, tmp_path)
    artifacts = [artifact for artifact in job["artifacts"] if not artifact["name"].endswith((".tar", ".whl"))]
    assert [artifact["name"] for artifact in artifacts] == names_in(tmp_path)
    for artifact in artifacts:
        content = server.http.get(artifact["url"]).content
        assert content == (tmp_path / artifact["name"]).read_bytes()
        assert (len(content), hashlib.sha256(content).hexdigest()) == (artifact["size"], artifact["sha256"])


def test_the_result_holds_the_reports_and_on_request_the_files(server, job, path, library):
    result = server.get(f"{path}/result")
    assert (result["manifest"]["name"], result["artifacts"]) == ("net", job["artifacts"])
    assert result["placement"] == server.get(f"{path}/placement")
    assert [node["name"] for node in result["placement"]["nodes"]] == ["matmul", "bias", "softmax"]
    inline = {it["name"]: it["content_base64"] for it in server.get(f"{path}/result", inline=True)["artifacts"]}
    assert base64.b64decode(inline["libnet.so"]) == library[1]


def test_the_log_follows_the_job(server, path):
    lines = server.http.get(f"{path}/logs").text.splitlines()
    assert "Attempt 1 began" in lines[0] and lines[-1].endswith("INFO Succeeded.")
    assert any("Stage: " in line for line in lines)


def test_a_job_that_has_ended_cannot_be_cancelled(server, path):
    assert "succeeded" in problem(server.http.post(f"{path}/cancel"), 409, "job_ended")


def test_a_misspelt_artifact_gets_the_nearest(server, path):
    assert "Did you mean 'bundle.tar'?" in problem(server.http.get(f"{path}/artifacts/bundle.tgz"), 404, "not_found")


def test_head_and_etag(server, library):
    url, content = library
    head = server.http.head(url)
    assert head.headers["etag"] == f'"{hashlib.sha256(content).hexdigest()}"'
    assert (head.status_code, head.headers["content-length"], head.content) == (200, str(len(content)), b"")
    assert server.http.get(url, headers={"if-none-match": f'"other", {head.headers["etag"]}'}).status_code == 304
    assert server.http.get(url, headers={"if-none-match": '"other"'}).content == content


@pytest.mark.parametrize(
    ("asked", "part"),
    [
        ("0-0", slice(1)),
        ("5-9", slice(5, 10)),
        ("100-", slice(100, None)),
        ("-7", slice(-7, None)),
        ("3-999999999", slice(3, None)),
    ],
)
def test_ranges(server, library, asked, part):
    url, content = library
    response = server.http.get(url, headers={"range": f"bytes={asked}"})
    start, stop, _ = part.indices(len(content))
    assert (response.status_code, response.content) == (206, content[part])
    assert response.headers["content-range"] == f"bytes {start}-{stop - 1}/{len(content)}"


def test_ranges_that_cannot_be_served(server, library):
    url, content = library
    beyond = server.http.get(url, headers={"range": f"bytes={len(content)}-"})
    assert str(len(content)) in problem(beyond, 416, "invalid_range")
    for headers in {"range": "bytes=0-1,4-5"}, {"range": "lines=1"}, {"range": "bytes=0-1", "if-range": '"older"'}:
        assert server.http.get(url, headers=headers).content == content


def test_a_plan_has_only_the_placement(server, dense):
    path = server.submit(dense, spec={"target": "aarch64", "plan_only": True})
    assert [artifact["name"] for artifact in server.wait(path)["artifacts"]] == ["placement.json"]
    result = server.get(f"{path}/result")
    assert (result["manifest"], result["placement"]["inputs"][0]["shape"]) == (None, [4, 16])


@pytest.mark.parametrize("location", ["weights/größe 1.bin", "model.onnx"])
def test_external_data_and_samples(server, tmp_path, location):
    model = models.dense(tmp_path / "net.onnx", location=location)
    files = [("data", (location, (tmp_path / location).read_bytes())), ("samples", ("in.npz", npz(**rows_of(4))))]
    job = server.wait(server.submit(model, target=HOST, files=files))
    assert_computes(server.download(job, tmp_path / "bundle"), model)
    assert job["verification"]["inputs"] == "samples"


def test_data_that_was_not_sent_is_named(server, tmp_path):
    model = models.dense(tmp_path / "model.onnx", location="weights.bin")
    assert "weights.bin" in failure(server, model, "missing_data")["error"]["detail"]


@pytest.mark.parametrize("form", ["{}", "../" * 20 + "{}"], ids=["absolute", "relative"])
def test_a_location_cannot_reach_outside_the_upload(server, tmp_path, form):
    model = models.dense(tmp_path / "model.onnx", location="weights.bin")
    job = server.wait(server.submit(models.relocated(model, form.format(tmp_path / "weights.bin"))))
    assert job["error"]["code"] in ("invalid_model", "missing_data")
    assert "weights.bin" in job["error"]["detail"]


@pytest.mark.parametrize("damage", [lambda model: b"", lambda model: model[:-900], lambda model: b"<html></html>"])
def test_a_file_that_is_no_model_fails_its_job(server, dense, damage):
    path = f"/v1/jobs/{failure(server, damage(dense.read_bytes()), 'invalid_model')['id']}"
    assert "invalid_model" in problem(server.http.get(f"{path}/result"), 409, "no_result")
    log = server.http.get(f"{path}/logs").text
    assert "Failed with invalid_model" in log and "Traceback" not in log


def test_an_input_of_unknown_rank_is_named(server, tmp_path):
    error = failure(server, models.rankless(tmp_path / "model.onnx"), "unbound_dims")["error"]
    assert "'x'" in error["detail"] and list(error["fix"]["shapes"]) == ["x"]


def test_every_unsupported_operator_is_named(server, tmp_path):
    detail = failure(server, models.unsupported(tmp_path / "model.onnx"), "unsupported_ops")["error"]["detail"]
    assert "Frobnicate" in detail and "Defrobnicate" in detail


def test_samples_that_do_not_fit_are_named(server, dense):
    job = failure(server, dense, "invalid_samples", files=[("samples", ("in.npz", npz(z=np.zeros(3))))])
    assert "'z'" in job["error"]["detail"]
    assert {artifact["name"] for artifact in job["artifacts"]} <= {"placement.json"}


def test_a_missed_gate_keeps_the_report_and_ships_no_library(server, dense):
    job = failure(server, dense, "gate_failed", spec={"target": HOST, "require": {"min_offload": 0.5}})
    assert server.get(f"/v1/jobs/{job['id']}/placement")["summary"]["offload"] == 0
    assert "gate_failed" in problem(server.http.get(f"/v1/jobs/{job['id']}/artifacts/libmodel.so"), 409, "no_result")
