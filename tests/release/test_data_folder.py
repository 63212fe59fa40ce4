"""Today's service opens the database and the file store that the release wrote."""

import sqlite3
from contextlib import closing

import pytest

from tests.release import released
from tests.release.released import REPEATED, TOKENS
from workers.records import Database

ENDED = {"compiled": "default", "cached": "default", "cancelled": "default", "planned": "search", "failed": "search"}


def assert_includes(today, before):
    """An answer may have gained fields, and must have kept all that it had."""
    assert {name: today.get(name) for name in before} == before


@pytest.mark.parametrize("tenant", TOKENS)
def test_a_token_still_lists_its_tenants_jobs_and_no_others(upgraded, tenant):
    api, before = upgraded.using(TOKENS[tenant]), released.answers(tenant)
    listed = api.get("/v1/jobs", label="case")["jobs"]
    assert [job["id"] for job in listed] == [job["id"] for job in before["jobs"]]
    assert api.get("/v1/webhook-secret") == before["webhook"]
    assert upgraded.http.get("/v1/jobs").status_code == 401


@pytest.mark.parametrize(("case", "tenant"), ENDED.items())
def test_a_job_is_shown_and_served_as_it_was(upgraded, case, tenant):
    api, before = upgraded.using(TOKENS[tenant]), released.job(case)
    path = f"/v1/jobs/{before['id']}"
    assert_includes(api.get(path), before)
    assert api.http.get(f"{path}/logs").text == released.answers(tenant)["logs"][before["id"]]
    files = released.kept_files(before)
    assert ("placement.json" in files) == (case != "cancelled")
    assert {name: api.http.get(f"{path}/artifacts/{name}").content for name in files} == files


def test_a_repeated_request_still_gets_its_job(upgraded):
    path = upgraded.using(TOKENS["default"]).submit(released.model(), **REPEATED)
    assert path == f"/v1/jobs/{released.job('cached')['id']}"


def test_a_job_that_was_queued_is_compiled(upgraded):
    assert released.job("queued")["status"] == "queued"
    job = upgraded.using(TOKENS["search"]).wait(f"/v1/jobs/{released.job('queued')['id']}")
    assert (job["status"], job["verification"]["status"]) == ("succeeded", "passed")


def test_an_upgraded_database_has_the_schema_of_a_new_one(tmp_path):
    def schema(folder):
        folder.mkdir(exist_ok=True)
        Database(f"sqlite:///{folder}/jobs.db").engine.dispose()
        with closing(sqlite3.connect(folder / "jobs.db")) as database:
            statements = database.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL").fetchall()
        # SQLite quotes the name of a table that it has rebuilt, and may reorder its constraints.
        return {name: {line.strip(" \t,") for line in sql.replace('"', "").splitlines()} for name, sql in statements}

    released.write_data_folder(tmp_path / "old")
    assert schema(tmp_path / "old") == schema(tmp_path / "new")
