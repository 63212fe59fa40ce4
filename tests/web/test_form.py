"""The form: reading a model, replacing it, and compiling an earlier job again."""

import hashlib
import io
import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.app import models
from tests.app.harness import until
from tests.web.looking import card, saved
from tests.web.using import (
    PLAN,
    alerts,
    choose,
    follow,
    forms_sent,
    id_of,
    ids,
    press,
    submit,
    visit,
)

RANGE = {"min": 2, "max": 8, "typical": 4}


def relu(path, size="batch", op="Relu"):
    return saved(path, f"(float[{size}, 16] x) => (y) {{ y = {op}(x) }}")


def samples():
    np.savez(content := io.BytesIO(), **models.rows_of(4))
    return content.getvalue()


def files(page):
    return card(page, "Model").locator(".file .cut")


@pytest.mark.parametrize("leave", ["reload", "close"])
def test_the_job_that_reads_a_model_is_never_listed_and_goes_with_its_tab(page, stuck, dense, leave):
    tab = page.context.new_page()
    visit(tab, stuck)
    choose(tab, dense)
    tab.wait_for_event("request", lambda request: "wait=" in request.url)
    assert len(ids(stuck)) == 1
    visit(page, stuck, "/jobs")
    expect(page.get_by_role("main")).to_contain_text("There are none yet.")
    assert len(ids(stuck)) == 1
    getattr(tab, leave)()
    until(lambda: ids(stuck) == [])


def test_the_reading_job_of_a_tab_that_crashed_is_deleted_by_the_next_visit(page, tenant):
    own = tenant.submit(labels={"model": "mine.onnx"})
    tenant.wait(tenant.submit(labels={"kiln-page": "scratch"}))
    visit(page, tenant)
    until(lambda: ids(tenant) == [id_of(own)])


def test_a_model_is_asked_for_each_bound_that_it_needs(page, tenant, tmp_path):
    text = "(int64 n, int64 m) => (a, b) { a = Range(zero, n, one)  b = Range(zero, m, one) }"
    visit(page, tenant)
    choose(page, saved(tmp_path / "ranges.onnx", text, zero=np.int64(0), one=np.int64(1)))
    page.get_by_label("a: bound").fill("10")
    expect(page.get_by_label("b: bound")).to_be_visible()
    expect(page.get_by_label("a: bound")).to_be_focused()
    press(page, "Compile")
    expect(alerts(page)).to_contain_text("The size of b depends on data")
    page.get_by_label("b: bound").fill("20")
    job = tenant.wait(submit(page, PLAN))
    assert (job["status"], job["spec"]["bounds"]) == ("succeeded", {"a": 10, "b": 20})


def test_a_corrected_model_keeps_the_sizes_and_samples_or_says_which_it_cannot(page, tenant, tmp_path):
    (tmp_path / "rows.npz").write_bytes(samples())
    visit(page, tenant)
    choose(page, relu(tmp_path / "model.onnx"), tmp_path / "rows.npz")
    for role, value in zip(["size", "largest", "typical"], RANGE.values()):
        page.get_by_label(f"batch: {role}").fill(str(value))
    choose(page, corrected := relu(tmp_path / "corrected.onnx", op="Abs"))
    job = tenant.get(submit(page, PLAN))
    assert job["spec"]["dims"] == {"batch": RANGE}
    assert job["uploads"] == {"model": tenant.put(corrected.read_bytes()), "data": {}, "samples": tenant.put(samples())}

    follow(page, "Compile")
    choose(page, relu(tmp_path / "renamed.onnx", "N"))
    expect(card(page, "Inputs")).to_contain_text("do not apply to this model: batch = 2..8.")
    expect(page.get_by_label("N: size")).to_have_value("")


def test_a_failed_job_is_edited_in_another_tab_and_keeps_all_that_it_had(page, tenant, tmp_path):
    model = models.dense(tmp_path / "model.onnx", "batch", location="weights/all.bin")
    spec = {
        "target": {"preset": "x86-64-v3", "l2_bytes": 1 << 21},
        "name": "ranker",
        "dims": {"batch": RANGE},
        "shapes": {"x": ["batch", 16]},
        "bounds": {"y": 64},
        "devices": {"card": {"kind": "opencl", "index": 1}},
        "default_device": "cpu",
        "policy": "cost",
        "verify": {"rtol": 0.01},
        "require": {"min_offload": 0.5},
        "plan_only": True,
    }
    parts = [("data", ("weights/all.bin", (tmp_path / "weights/all.bin").read_bytes())), ("samples", ("s", samples()))]
    failed = tenant.wait(path := tenant.submit(model, spec=spec, files=parts, labels={"team": "search"}))
    assert failed["error"]["code"] == "gate_failed"

    visit(page, tenant, path)
    follow(page, "Edit and compile again")
    page.reload()
    expect(files(page)).to_have_text(["model.onnx", "weights/all.bin", "samples.npz"])
    further = json.loads(page.get_by_label("Further spec fields").input_value())
    assert further == {name: spec[name] for name in ("name", "default_device", "verify", "require", "plan_only")}
    page.get_by_label("batch: largest").fill("16")
    job = tenant.wait(submit(page, json.dumps(further | {"require": {}})))
    assert job["status"] == "succeeded"
    changes = {"dims": {"batch": RANGE | {"max": 16}}, "require": dict.fromkeys(failed["spec"]["require"])}
    assert job["spec"] == failed["spec"] | changes
    assert (job["uploads"], job["labels"], forms_sent(page)) == (failed["uploads"], failed["labels"], 0)


def test_an_edited_job_takes_a_new_model_with_its_stored_samples_and_not_its_weights(page, tenant, tmp_path):
    parts = [("data", ("old.bin", b"weights")), ("samples", ("s", samples()))]
    spec = {"target": "graviton4", "dims": {"batch": RANGE, "typo": 3}}
    failed = tenant.get(path := tenant.submit(spec=spec, files=parts))
    visit(page, tenant, f"{path}/edit")
    choose(page, relu(tmp_path / "corrected.onnx"))
    expect(card(page, "Model")).to_contain_text("The external data of the earlier model is not")
    expect(card(page, "Inputs")).to_contain_text("do not apply to this model: typo = 3.")
    job = tenant.wait(path := submit(page, PLAN))
    assert (job["status"], job["spec"]["dims"]) == ("succeeded", {"batch": RANGE})
    assert (job["uploads"]["data"], job["uploads"]["samples"]) == ({}, failed["uploads"]["samples"])
    assert job["labels"] == {"model": "corrected.onnx", "target": "graviton4"}
    until(lambda: ids(tenant) == [job["id"], failed["id"]])


def test_a_file_that_the_service_has_let_go_is_sent_again(page, stuck, dense):
    digest = hashlib.sha256(dense.read_bytes()).hexdigest()
    expired = [{"code": "unknown_file", "missing": [digest]}]

    def refuse_once(route):
        if (
            expired
            and route.request.headers["content-type"] == "application/json"
            and digest in route.request.post_data
        ):
            return route.fulfill(status=400, json=expired.pop(), content_type="application/problem+json")
        return route.fallback()

    visit(page, stuck, f"{stuck.submit(files=[('samples', ('s', samples()))])}/edit")
    page.route("**/v1/jobs", refuse_once)
    choose(page, dense)
    until(lambda: page.wait_for_timeout(10) or forms_sent(page) == 2)
    until(lambda: page.wait_for_timeout(10) or stuck.get("/v1/jobs")["jobs"][0]["uploads"]["model"] == digest)
    expect(alerts(page)).to_have_count(0)


def test_editing_rounds_no_constant(page, stuck):
    spec = {"target": "x86-64-v2", "constants": {"seed": [2**62 + 1]}}
    visit(page, stuck, f"{stuck.submit(spec=spec)}/edit")
    further = page.get_by_label("Further spec fields").input_value()
    assert stuck.get(submit(page, further))["spec"]["constants"] == spec["constants"]
