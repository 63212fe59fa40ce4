"""The service's page, in Chromium."""

import json
import re

import numpy as np
from playwright.sync_api import expect

from tensorkiln_client.bundle import unpack
from tests.app import models
from tests.app.harness import problem, until, wheel_of
from tests.app.placements import run
from tests.service.nginx import nginx
from tests.web.looking import HOSTILE, box, card, details, hostile, saved
from tests.web.using import (
    PLAN,
    alerts,
    choose,
    download,
    drop,
    expect_status,
    forms_sent,
    submit,
    visit,
)


def test_a_dropped_model_is_compiled_explained_and_downloaded(page, server, tmp_path):
    model = hostile(tmp_path / "<i>net.onnx")
    page.goto(server.url)
    drop(page, model)
    expect(card(page, "Inputs")).to_contain_text("[batch, 16]")
    page.get_by_label("batch: largest").fill("8")
    page.get_by_label("batch: typical").fill("4")
    page.get_by_label("Target").select_option("x86-64-v2")
    path = submit(page)
    expect_status(page, "succeeded")

    job, placement = server.get(path), server.get(f"{path}/placement")
    assert job["spec"]["dims"] == {"batch": {"min": 0, "max": 8, "typical": 4}}
    assert forms_sent(page) == 1
    assert job["labels"] == {"model": model.name, "target": "x86-64-v2"}
    until(lambda: not server.get("/v1/jobs", label="kiln-page")["jobs"])
    assert "avx2" not in job["spec"]["target"]["features"]
    expect(page.get_by_role("heading", level=1)).to_have_text(model.name)
    expect(card(page, "Verification")).to_contain_text("native, against onnxruntime")
    box(page, HOSTILE).click()
    expect(details(page)).to_contain_text(placement["nodes"][0]["reason"])
    expect(details(page).locator("pre")).to_contain_text(f"{placement['nodes'][0]['kernels'][0]}(")
    assert page.locator("img, i, main script").count() == 0
    with download(page, "bundle.tar").open("rb") as archive:
        unpack(archive, tmp_path / "bundle")
    models.assert_computes(tmp_path / "bundle", model)
    wheel = wheel_of(job)
    assert download(page, wheel["name"], "Python wheel").stat().st_size == wheel["size"]

    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("row").filter(has_text=model.name)).to_have_text(re.compile(f"{job['id']}.*verified"))

    run("explain", job["id"], "--server", server.url, "--html", tmp_path / "job.html")
    page.goto((tmp_path / "job.html").as_uri())
    expect(card(page, "Verification")).to_contain_text("passed")
    box(page, HOSTILE).click()
    expect(details(page).locator("pre")).to_contain_text(f"{placement['nodes'][0]['kernels'][0]}(")


def test_external_data_is_asked_for_and_put_at_its_location(page, server, tmp_path):
    model = models.dense(tmp_path / "model.onnx", location="weights/all.bin")
    np.savez(tmp_path / "samples.npz", **models.rows_of(4))
    page.goto(server.url)
    choose(page, model)
    expect(alerts(page)).to_contain_text("weights/all.bin")
    choose(page, tmp_path / "weights/all.bin", tmp_path / "samples.npz")
    expect(card(page, "Inputs")).to_contain_text("float32[4, 16]")
    job = server.wait(submit(page, PLAN))
    assert job["status"] == "succeeded"
    assert (list(job["uploads"]["data"]), bool(job["uploads"]["samples"])) == (["weights/all.bin"], True)


def test_a_failure_shows_its_problem_log_and_placement(page, server, tmp_path):
    text = "(float[?, n, 4] x) => (y) { y = Relu(x) }"
    page.goto(server.url)
    choose(page, saved(tmp_path / "model.onnx", text, ["relu"]))
    for further, complaint in {"{dims": "not JSON", '{"dimz": {}}': "Did you mean 'dims'?"}.items():
        page.get_by_label("Further spec fields").fill(further)
        page.get_by_role("button", name="Compile").click()
        expect(alerts(page)).to_contain_text(complaint)

    job = server.wait(submit(page, '{"require": {"min_offload": 0.5}}'))
    expect_status(page, "failed")
    for text in ("gate_failed", job["error"]["detail"], "Imported 1 nodes"):
        expect(alerts(page)).to_contain_text(text)
    expect(box(page, "relu")).to_be_visible()
    assert json.loads(download(page, "placement.json").read_text())["nodes"][0]["inputs"] == ["x"]

    page.goto(f"{server.url}/#/jobs/0123456789abcdef")
    expect(alerts(page)).to_contain_text("not_found")


def test_a_job_is_watched_and_cancelled(page, held):
    tenant, path = held
    visit(page, tenant, path)
    expect_status(page, "running")
    expect(card(page, "Stages")).to_contain_text("verify")
    page.get_by_role("button", name="Cancel").press("Enter")
    expect_status(page, "cancelled")
    assert tenant.get(path)["status"] == "cancelled"


def test_all_works_behind_nginx_under_a_prefix(page, tenant, dense):
    """The `page` fixture shows that no request leaves the prefix."""
    directives = f"proxy_pass {tenant.url}/; proxy_set_header X-Forwarded-Prefix /kiln;"
    with nginx(f"location /kiln/ {{ {directives} }}") as url:
        visit(page, tenant, url=f"{url}/kiln")
        choose(page, dense)
        submit(page, PLAN)
        expect(box(page, "matmul")).to_be_visible()
        page.reload()
        assert json.loads(download(page, "placement.json").read_text())["nodes"][0]["name"] == "matmul"
        assert page.get_by_role("link", name="API").evaluate("link => link.href") == f"{url}/kiln/docs"
    assert not [request.url for request in page.requests_made if tenant.token in request.url]


def test_only_the_pages_own_files_are_served_and_under_a_strict_policy(server):
    policy = server.http.get("/").raise_for_status().headers["content-security-policy"]
    assert {"default-src 'none'", "script-src 'self'"} <= set(policy.split("; ")) and "unsafe" not in policy
    for name in ("__init__.py", "%2e%2e/api/page.py", "service", "absent.js"):
        problem(server.http.get(f"/web/{name}"), 404, "not_found")
    assert not [path for path in server.get("/openapi.json")["paths"] if path == "/" or path.startswith("/web")]
