"""POST /v1/jobs: what it takes, and how it refuses the rest."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from compiler.target import PRESETS
from tests.app.harness import Server, problem

TARGET = "x86-64-v3"


def test_a_job_is_accepted_with_its_resolved_spec(api):
    response = api.post(target=TARGET, labels={"team": "søk & <b>"})
    job = response.json()
    assert (response.status_code, response.headers["location"]) == (202, f"/v1/jobs/{job['id']}")
    assert (job["status"], job["attempts"], job["cached"], job["error"]) == ("queued", 0, False, None)
    assert job["spec"]["target"] == PRESETS[TARGET].describe()
    assert job["labels"] == {"team": "søk & <b>"}
    assert api.get(response.headers["location"]) == job


def test_target_overrides_the_spec_and_may_be_json(api):
    spec = api.post(spec={"target": "aarch64", "name": "net"}, target={"preset": TARGET, "l1_bytes": 65536}).json()[
        "spec"
    ]
    assert (spec["name"], spec["target"]["arch"], spec["target"]["l1_bytes"]) == ("net", "x86_64", 65536)


def test_tuning_that_would_outlast_the_job_is_refused_at_once(api):
    response = api.post(spec={"target": TARGET, "tune": {"seconds": 80_000}})
    assert response.json()["code"] == "limit_exceeded"
    assert "half of a job's time limit" in response.json()["detail"]


def test_a_list_of_levels_may_be_json(api):
    listed, joined = (api.post(target=it).json() for it in (["x86-64-v2", TARGET], f"x86-64-v2,{TARGET}"))
    assert listed["spec"] == joined["spec"] and listed["spec"]["target"]["higher_levels"]


@pytest.mark.parametrize("filename", [None, "spec.json"], ids=["as text", "as a file"])
def test_a_spec_saved_on_windows_means_the_same(api, filename):
    spec = {"target": TARGET, "dims": {"größe": 3}}
    saved = json.dumps(spec, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    assert api.post(files=[("spec", (filename, saved))]).json()["spec"] == api.post(spec=spec).json()["spec"]


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({}, "neither `target` nor `spec`"),
        ({"target": "x86-64-v9"}, "Did you mean 'x86-64-v2'"),
        ({"spec": "spec.json"}, "-F spec=@FILE"),
        ({"spec": "@specs/release"}, "-F spec=@FILE"),
        ({"target": "probed.json"}, "-F target=@FILE"),
        ({"target": "[x86-64-v2,x86-64-v3]"}, "The target is not JSON"),
        ({"target": "host"}, "kiln probe"),
        ({"spec": {"target": TARGET, "dimz": {}}}, "Did you mean 'dims'?"),
        ({"spec": {"target": TARGET, "name": "a;b"}}, "name:"),
        ({"spec": {"target": TARGET, "constants": {"k": "\ud800"}}}, "Unicode"),
        ({"spec": {"target": TARGET, "dims": {"\ud800": 1}}}, "Unicode"),
        ({"spec": '{"target": "x86-64-v3", "constants": {"k": NaN}}'}, "finite"),
        ({"spec": "{'target': 'x86-64-v3'}"}, "not JSON"),
        ({"spec": {"target": TARGET, "constants": {"k": json.loads("[" * 254 + "1" + "]" * 254)}}}, "nested"),
        ({"spec": "[" * 100_000}, "not JSON"),
        ({"spec": {"target": TARGET, "on_device": [0] * 30_000}}, "over 20000"),
        ({"spec": {"target": TARGET, "backends": ["a"] * 33}}, "at most 32"),
        ({"spec": [TARGET]}, "JSON object"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(api, fields, hint):
    assert hint in problem(api.post(**fields), 422, "invalid_spec")


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"taget": TARGET}, "Did you mean 'target'?"),
        ({"dims": {"n": 1}}, "inside `spec`"),
        ({"samples": "inputs.npz"}, "-F samples=@FILE"),
        ({"files": [("model", ("again.onnx", b""))]}, "more than once"),
        ({"labels": "team=search"}, "JSON object of strings"),
        ({"labels": "labels.json"}, "-F labels=@FILE"),
        ({"labels": {"build": 7}}, "'build'"),
        ({"labels": {"a=b": "c"}}, "'a=b'"),
        ({"labels": {"note": "two\nlines"}}, "'note'"),
        ({"files": [("data", ("w.bin", b"1")), ("data", ("./w.bin", b"2"))]}, "twice"),
        ({"files": [("data", ("w", b"1")), ("data", ("w/0.bin", b"2"))]}, "folder of another"),
    ],
)
def test_a_bad_form_is_refused_with_its_cause(api, fields, hint):
    assert hint in problem(api.post(target=TARGET, **fields), 400, "invalid_request")


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "/w.bin", ".", "w" * 300])
def test_data_is_named_only_inside_the_upload(api, location):
    response = api.post(target=TARGET, files=[("data", (location, b"weights"))])
    assert repr(location) in problem(response, 400, "invalid_request")


def test_a_model_may_come_with_thousands_of_files(api):
    files = [("data", (f"tensors/{number}", b"weights")) for number in range(1500)]
    assert api.post(target=TARGET, files=files).status_code == 202


def test_the_model_is_required(api):
    assert "no `model`" in problem(api.http.post("/v1/jobs", files={"target": (None, TARGET)}), 400, "invalid_request")


def test_the_body_must_be_a_form(api):
    assert "multipart/form-data" in problem(api.http.post("/v1/jobs", content=b"x"), 415, "unsupported_media_type")


def test_a_broken_form_is_no_job(api):
    whole = api.http.build_request("POST", "/v1/jobs", data={"target": TARGET}, files={"model": b"x" * 1000})
    headers = {"content-type": whole.headers["content-type"]}
    for body, cause in (whole.read()[:-500], "cut short"), (b"no boundary here", "cannot be read"):
        assert cause in problem(api.http.post("/v1/jobs", content=body, headers=headers), 400, "invalid_request")


@pytest.mark.parametrize("announced", [True, False])
def test_an_upload_over_the_limit_is_refused(api, announced):
    whole = api.http.build_request("POST", "/v1/jobs", data={"target": TARGET}, files={"model": bytes(5 << 20)})
    body = whole.read() if announced else iter([whole.read()])
    response = api.http.post("/v1/jobs", content=body, headers={"content-type": whole.headers["content-type"]})
    assert "KILN_MAX_UPLOAD_BYTES" in problem(response, 413, "limit_exceeded")


def test_the_api_does_not_hold_an_upload_in_memory(tmp_path):
    size = 400 << 20
    with Server(tmp_path, "--no-worker") as server, (tmp_path / "large.onnx").open("w+b") as model:
        model.truncate(size)
        assert server.http.post("/v1/jobs", data={"target": TARGET}, files={"model": model}).status_code == 202
        process = Path(f"/proc/{server.process.pid}")
        peak_kib = int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1])
    assert peak_kib << 10 < size * 0.75
    assert size in [path.stat().st_size for path in (tmp_path / "kiln-data/files").rglob("*")]


def test_the_service_does_not_load_the_compiler():
    script = "import sys, app.server, workers.worker; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fastapi" in loaded and not {"onnx", "onnxruntime"} & set(loaded)
