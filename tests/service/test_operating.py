"""What an operator sees: metrics, logs, what jobs wait for, and backups."""

import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.app.harness import ROOT, Server, until
from tests.app.models import HOST
from tests.app.test_plugins import BACKEND
from tests.service.servers import program


def metrics(api):
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}


def install_plugin(folder, version):
    for old in folder.glob("*.dist-info"):
        old.rename(old.with_suffix(".gone"))
    (info := folder / f"acme-{version}.dist-info").mkdir(parents=True)
    (folder / "acme.py").write_text(BACKEND.format(name="acme", library="return Library()"))
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: acme\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[tensorkiln.backends]\nacme = acme:it\n")


def test_metrics_and_logs_follow_a_job_across_processes(setup, dense):
    api, spec = setup.api(), {"target": HOST, "plan_only": True}
    good, _, bad = api.submit(dense, spec=spec), api.submit(dense, spec=spec), api.submit()
    api.http.post(f"{api.submit()}/cancel")
    seen = metrics(api)
    assert (seen["kiln_queue_depth", "default"], seen[("kiln_workers",)]) == (3, 0)
    assert (
        0
        < seen["kiln_oldest_queued_job_age_seconds", "default"]
        < metrics(api)["kiln_oldest_queued_job_age_seconds", "default"]
    )

    worker = setup.worker()
    id, _ = api.wait(good)["id"], api.wait(bad)
    api.http.delete(bad)
    seen = metrics(api)
    assert (seen["kiln_queue_depth", "default"], seen["kiln_oldest_queued_job_age_seconds", "default"]) == (0, 0)
    assert {key[1:]: count for key, count in seen.items() if key[0] == "kiln_jobs_ended_total"} == {
        ("false", "", "succeeded", "default"): 1,
        ("true", "", "succeeded", "default"): 1,
        ("false", "invalid_model", "failed", "default"): 1,
        ("false", "", "cancelled", "default"): 1,
    }
    for stage, count in {"queue": 2, "start": 2, "import": 2, "place": 1, "store": 2}.items():
        assert seen["kiln_stage_seconds_count", stage, "default"] == count
        assert seen["kiln_stage_seconds_sum", stage, "default"] > 0

    assert (worker.stop(), api.stop()) == (0, 0)
    assert [(it["message"], it["status"]) for it in api.records if it.get("job") == id] == [
        ("POST /v1/jobs", 202),
        (f"GET {good}", 200),
    ]
    about = [(it["message"], it["level"], it["tenant"]) for it in worker.records if it.get("job") == id and it["time"]]
    assert about == [("The attempt began.", "INFO", "default"), ("The attempt succeeded.", "INFO", "default")]


def test_a_job_goes_to_the_worker_with_its_plugin_and_an_upgrade_empties_the_cache(setup, dense, tmp_path):
    api, _ = setup.api(), setup.worker()
    spec = {"target": HOST, "backends": ["acme"], "plan_only": True}
    path = api.submit(dense, spec=spec)
    until(lambda: api.get(path)["waiting_for"] == "No worker has the backend 'acme'.")
    assert api.wait(api.submit())["status"] == "failed" and api.get(path)["status"] == "queued"

    install_plugin(tmp_path / "site", "1.0")
    able = setup.worker(PYTHONPATH=tmp_path / "site")
    job = api.wait(path)
    assert (job["status"], job["attempts"], job["waiting_for"]) == ("succeeded", 1, None)
    assert job["id"] in able.log and api.wait(api.submit(dense, spec=spec))["cached"]

    install_plugin(tmp_path / "site", "1.1")
    until(lambda: ("acme", "1.1") in [(it["name"], it["version"]) for it in api.get("/v1/backends")["backends"]])
    assert not api.wait(api.submit(dense, spec=spec))["cached"]


@pytest.mark.parametrize("setup", ["embedded"], indirect=True)
def test_the_documented_backup_of_a_running_service_can_be_served(setup, tmp_path):
    api = setup.api()
    path, _ = api.submit(b"model"), program("sqlite3")
    [commands] = re.findall(r"```text\n([^`]*\.backup[^`]*)```", (ROOT / "docs/service.md").read_text())
    subprocess.run(["bash", "-ec", commands], cwd=setup.folder, check=True)
    with Server(tmp_path / "restored", "--no-worker", KILN_DATA=setup.folder / "backup") as restored:
        assert (job := restored.get(path)) == api.get(path)
        assert restored.http.head(f"/v1/files/{job['uploads']['model']}").status_code == 200
