"""Today's commands and page open the reports and bundles that the release wrote."""

import hashlib
import io
import json
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.app import models
from tests.app.harness import ROOT
from tests.app.placements import answer, report_in, run
from tests.app.test_bundle_code import RUNS_SELFTEST, refused_files, replace_selftest
from tests.host.hosting import Host, outputs_of, tensor
from tests.release import released
from tests.web.conftest import browser, page  # noqa: F401
from tests.web.looking import box, card, details, edges


@pytest.mark.parametrize(
    ("case", "nodes"), [("compiled", {"cpu": 3}), ("failed", {"cpu": 3}), ("planned", {"gpu": 2, "cpu": 1})]
)
def test_explain_adds_up_the_reports(tmp_path, case, nodes):
    report, found = report_in(released.write_reports(case, tmp_path)), answer("explain", tmp_path)
    assert {backend["device"]: backend["nodes"] for backend in found["backends"]} == nodes
    assert sum(backend["share"] for backend in found["backends"]) == pytest.approx(1)
    assert (found["summary"], found["copies"]) == (report["summary"], report["copies"])
    assert answer("explain", tmp_path, "--node", "*")["nodes"] == report["nodes"]
    assert "3 nodes placed" in run("explain", tmp_path)


def test_diff_compares_the_reports_with_each_other_and_with_todays(model, tmp_path, monkeypatch):
    on_cpu, on_gpu = (released.write_reports(case, tmp_path / case) for case in ("compiled", "planned"))
    assert "2 nodes fell back" in run("diff", on_gpu, on_cpu, "--fail-on-regression", status=3)

    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    (tmp_path / "spec.json").write_text(json.dumps(released.job("planned")["spec"]))
    run("compile", model, "--spec", tmp_path / "spec.json", "--out", tmp_path / "today")
    assert "0 nodes moved, 0 added, 0 removed" in run("diff", on_gpu, tmp_path / "today", "--fail-on-regression")


def assert_shows_the_compile(page):  # noqa: F811
    expect(card(page, "Verification")).to_contain_text("passed")
    box(page, "softmax").click()
    expect(details(page).locator("pre")).to_contain_text("_softmax(")
    assert {("matmul", "bias"), ("bias", "softmax")} <= edges(page)


def test_saved_html_shows_the_reports(page, tmp_path):  # noqa: F811
    run("explain", released.write_reports("compiled", tmp_path), "--html", tmp_path / "view.html")
    page.goto((tmp_path / "view.html").as_uri())
    assert_shows_the_compile(page)
    expect(page.locator("main > dl")).to_contain_text(hashlib.sha256(released.model()).hexdigest())
    expect(page.locator("main > dl dd").last).to_have_text("x86-64-v2")


def test_the_page_shows_a_job(page, upgraded):  # noqa: F811
    page.add_init_script(f"sessionStorage.setItem('kiln-token', '{released.TOKENS['default']}')")
    page.goto(f"{upgraded.url}/#/jobs/{released.job('compiled')['id']}")
    assert_shows_the_compile(page)
    expect(page.get_by_role("heading", level=1)).to_have_text("tiny.onnx")


@pytest.fixture
def built_bundle(tmp_path):
    """Built files are not kept, so the release's compiler has to make this bundle anew."""
    archive = subprocess.run(["git", "archive", released.COMMIT, "compiler"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("This checkout lacks the history that has the release.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extraction_filter = lambda member, path: member
        tar.extractall(source := tmp_path / "release")
    (folder := tmp_path / "bundle").mkdir()
    script = (
        "import pathlib, sys; from compiler.pipeline import compile_model; from compiler.spec import parse_spec\n"
        f"compile_model(pathlib.Path(sys.argv[1]), parse_spec({{'target': {models.HOST}}}), pathlib.Path(sys.argv[2]))"
    )
    subprocess.run(
        [sys.executable, "-c", script, models.dense(tmp_path / "dense.onnx"), folder], cwd=source, check=True
    )
    return folder


def test_a_bundle_verifies_and_runs_but_only_with_its_own_selftest(built_bundle, tmp_path):
    result = answer("verify", built_bundle)
    assert "selftest" not in result["files"] and result["selftest"]["status"] == "passed"
    assert answer("explain", built_bundle, "--time")["measured"]["runs"]
    np.savez(tmp_path / "in.npz", **models.rows_of(4))
    assert answer("run", built_bundle, "--inputs", tmp_path / "in.npz", "--runs", 1)["cases"]
    with zipfile.ZipFile(answer("package", built_bundle, "--wheel", tmp_path)["wheel"]) as wheel:
        wheel.extractall(tmp_path / "installed")
    models.assert_computes(tmp_path / "installed/model", tmp_path / "dense.onnx")
    with Host(tmp_path, built_bundle) as host:
        assert sum(outputs_of(host.post([tensor("x", "FP32", models.rows_of(4)["x"])]))["y"]) == pytest.approx(4)

    replace_selftest(built_bundle)
    assert [refused_files(command, built_bundle) for command in RUNS_SELFTEST] == [["selftest"]] * 2
    assert not (built_bundle / "ran").exists()
