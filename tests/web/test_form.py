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


def test_a_dropped_model_is_compiled_before_it_has_been_read_and_is_sent_once(page, stuck, tmp_path):
    visit(page, stuck)
    expect(page.get_by_role("button", name="Compile", exact=True)).to_be_disabled()
    choose(page, relu(tmp_path / "model.onnx"))
    spec = stuck.get(submit(page))["spec"]
    assert (spec["dims"], spec["shapes"], spec["bounds"], forms_sent(page)) == ({}, {}, {}, 1)


def test_each_open_size_takes_hints_and_the_report_shows_what_stays_open(page, tenant, tmp_path):
    text = """(float[?, length, width] x, int64 n, int64 m) => (y, a, b) {
        y = MatMul(x, w)  a = Range(zero, n, one)  b = Range(zero, m, one)
    }"""
    weights = {"w": np.ones((4, 2), np.float32), "zero": np.int64(0), "one": np.int64(1)}
    visit(page, tenant)
    choose(page, saved(tmp_path / "model.onnx", text, **weights))
    expect(card(page, "Inputs")).to_contain_text("float32[x[0], length, 4]")
    expect(page.get_by_label("length: largest")).to_have_attribute("placeholder", "open")
    for field, value in {"x[0]: smallest": 2, "x[0]: largest": 2, "length: typical": 7, "a: bound": 10}.items():
        page.get_by_label(field).fill(str(value))
    job = tenant.wait(submit(page, PLAN))
    assert (job["status"], job["spec"]["bounds"]) == ("succeeded", {"a": 10})
    assert job["spec"]["dims"] == {"x[0]": 2, "length": {"min": 0, "max": None, "typical": 7}}
    expect(card(page, "Signature")).to_contain_text("Open sizeslength 0 or more, typically 7b decided by data")
    expect(card(page, "Signature")).to_contain_text('{"dims":{"length":{"max":56,"typical":7}},"bounds":{"b":1000}}')

    follow(page, "Edit and compile again")
    expect(page.get_by_label("b: bound")).to_be_visible()
    assert tenant.get(submit(page, PLAN))["spec"] == job["spec"]


def test_an_input_of_unknown_rank_is_asked_for_its_shape(page, tenant, tmp_path):
    visit(page, tenant)
    choose(page, models.rankless(tmp_path / "model.onnx"))
    expect(card(page, "Inputs")).to_contain_text("of unknown rank")
    page.get_by_label("x: shape").fill("1.., 16")
    job = tenant.wait(submit(page, PLAN))
    assert (job["status"], job["spec"]["shapes"]) == (
        "succeeded",
        {"x": [{"min": 1, "max": None, "typical": None}, 16]},
    )

    follow(page, "Edit and compile again")
    expect(card(page, "Inputs")).to_contain_text("float32[x[0], 16]")
    assert tenant.get(submit(page, PLAN))["spec"] == job["spec"]


def test_a_corrected_model_keeps_the_sizes_and_samples_or_says_which_it_cannot(page, tenant, tmp_path):
    (tmp_path / "rows.npz").write_bytes(samples())
    visit(page, tenant)
    choose(page, relu(tmp_path / "model.onnx"), tmp_path / "rows.npz")
    for role, value in zip(["smallest", "largest", "typical"], RANGE.values()):
        page.get_by_label(f"batch: {role}").fill(str(value))
    choose(page, corrected := relu(tmp_path / "corrected.onnx", op="Abs"))
    job = tenant.get(submit(page, PLAN))
    assert job["spec"]["dims"] == {"batch": RANGE}
    assert job["uploads"] == {"model": tenant.put(corrected.read_bytes()), "data": {}, "samples": tenant.put(samples())}

    follow(page, "Compile")
    choose(page, relu(tmp_path / "renamed.onnx", "N"))
    expect(card(page, "Inputs")).to_contain_text("do not apply to this model: batch = 2..8 typically 4.")
    expect(page.get_by_label("N: largest")).to_have_value("")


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
