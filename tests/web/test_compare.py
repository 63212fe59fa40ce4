"""Measured jobs, alone and side by side."""

import json

import pytest
from playwright.sync_api import expect

from tests.app.models import HOST
from tests.web.looking import card, column
from tests.web.using import follow, id_of, visit


@pytest.fixture(scope="module")
def jobs(working, dense):
    """A tenant, a job of its that was measured, and one that was not."""
    tenant = working.new_token()
    paths = [tenant.submit(dense, spec={"target": HOST, "measure": it}) for it in ({"threads": 1}, False)]
    assert [tenant.wait(path)["status"] for path in paths] == ["succeeded"] * 2
    return tenant, *paths


def test_a_job_shows_its_latency_and_each_kernels_time(page, jobs):
    tenant, measured, _ = jobs
    benchmark = tenant.get(f"{measured}/artifacts/benchmark.json")
    visit(page, tenant, measured)
    expect(card(page, "Speed")).to_contain_text(f"{benchmark['hardware']['cpu']}, 1 thread")
    expect(card(page, "Kernels").get_by_role("columnheader", name="Measured time")).to_be_visible()


def test_ticked_jobs_are_compared_in_a_table_and_in_plots(page, jobs):
    tenant, measured, plain = jobs
    benchmark = tenant.get(f"{measured}/artifacts/benchmark.json")

    def with_reports(route):
        """The second job is made to look like a quantised one, with figures that the test knows."""
        job = route.fetch().json()
        job["artifacts"] += [{"name": name, "size": 1} for name in ("benchmark.json", "accuracy.json")]
        route.fulfill(json=job)

    page.route(f"**{plain}", with_reports)
    for path, name, report in (
        (measured, "benchmark", benchmark | {"latency_ms": 30}),
        (plain, "benchmark", benchmark | {"latency_ms": 12, "threads": 2}),
        (plain, "accuracy", {"similarity": 0.9934, "inputs": "seeded"}),
    ):
        page.route(f"**{path}/artifacts/{name}.json", lambda route, _, it=report: route.fulfill(body=json.dumps(it)))

    visit(page, tenant, "/jobs")
    for path in measured, plain:
        page.get_by_label(f"Compare job {id_of(path)}").check()
    follow(page, "Compare 2 jobs")
    table = card(page, "Jobs")
    expect(table).to_contain_text("different hardware, or numbers of threads")
    assert column(table, 5) == ["30 ms\n2.50×", "12 ms\nleast"]  # noqa: RUF001
    assert column(table, 9) == ["verified", "0.9934\non seeded inputs, verified"]
    assert all("KB" in cell for cell in column(table, 7))
    points = page.get_by_role("img", name="Similarity against latency").locator("circle")
    slow, quick = (point.bounding_box() for point in points.all())
    assert quick["x"] < slow["x"] and quick["y"] > slow["y"]


def test_jobs_that_were_not_measured_are_compared_by_size(page, jobs):
    tenant, _, plain = jobs
    failed = tenant.wait(tenant.submit())
    visit(page, tenant, f"/compare/{id_of(plain)},{failed['id']}")
    expect(page.get_by_role("img", name="Similarity against size").locator("circle")).to_have_count(1)
    assert column(card(page, "Jobs"), 10) == ["not measured"] * 2
