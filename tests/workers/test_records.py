"""The database: its schema, and its migrations."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import NullPool, create_engine, func, select, text

from app.api.views import describe
from tests.workers.orders import claim, finish, submit
from workers.archive import names_in
from workers.errors import InvalidSettings
from workers.housekeeping import apply_retention
from workers.needs import Needs
from workers.records import Database
from workers.records.tables import Base

CONFIG = Config()
CONFIG.set_main_option("script_location", "workers.records:migrations")
REVISIONS = [script.revision for script in ScriptDirectory.from_config(CONFIG).walk_revisions()]
EVERY_DATABASE = pytest.mark.parametrize("database_url", ["sqlite", "postgresql", "pgbouncer"], indirect=True)


def write_at(revision, url, files):
    """What the release of that revision stored: the rows in `revisions/`, and the files that they name."""
    with create_engine(url, poolclass=NullPool).begin() as connection:
        CONFIG.attributes["connection"] = connection
        command.upgrade(CONFIG, revision)
        rows = (Path(__file__).parent / f"revisions/{revision}.sql").read_text()
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SET TIME ZONE 'UTC'")
        for statement in filter(str.strip, rows.split(";\n")):
            connection.exec_driver_sql(statement)
    write_files(files, b"model", b"library")


def write_files(files, *contents):
    for content in contents:
        digest = hashlib.sha256(content).hexdigest()
        (files / "sha256" / digest[:2]).mkdir(parents=True)
        (files / "sha256" / digest[:2] / digest).write_bytes(content)


@pytest.mark.parametrize("revision", REVISIONS)
def test_what_a_revision_stored_opens_whole(revision, database_url, tmp_path, open_service):
    write_at(revision, database_url, tmp_path / "files")
    service = open_service(keep_files_seconds=-1)
    with service.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
    apply_retention(service)

    jobs, files = service.jobs("default"), service.files("default")
    [job], _ = jobs.page(10, labels=["team=search"])
    seen = describe(jobs, job, prefix="")
    assert (seen.id, seen.status, seen.attempts, seen.cached) == ("aaaaaaaaaaaaaaaa", "succeeded", 1, False)
    assert (seen.finished_at.isoformat(), seen.verification) == ("2026-01-05T10:00:09+00:00", {"status": "passed"})
    assert [files.read(digest) for digest in (seen.uploads.model, seen.artifacts[0].sha256)] == [b"model", b"library"]
    assert [line.message for line in jobs.logs(job.id)] == ["Succeeded."]
    assert files.ledger.stored_bytes() == len(b"modellibrary")
    assert service.tokens.identify("kiln_kept").tenant == "default"

    lease = claim(service)
    assert lease.job.id == "bbbbbbbbbbbbbbbb" and finish(service, lease)
    jobs.delete_all([job.id, lease.job.id])
    apply_retention(service)
    assert files.ledger.stored_bytes() == 0 and names_in(tmp_path / "files") == []


@EVERY_DATABASE
def test_revision_0002_keeps_each_tenants_files_and_its_removals_are_finished(database_url, tmp_path, open_service):
    kept, doomed = (hashlib.sha256(content).hexdigest() for content in (b"kept", b"doomed"))
    write_at("0002", database_url, tmp_path / "files")
    with create_engine(database_url, poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("INSERT INTO tenants (name, stored_bytes) VALUES ('search', 10)")
        connection.exec_driver_sql(
            "INSERT INTO files (tenant, sha256, size, is_awaited, removing_until) VALUES "
            f"('search', '{kept}', 4, false, NULL), ('search', '{doomed}', 6, false, '2026-01-05 10:00:00.000000')"
        )
    write_files(folder := tmp_path / "files/tenants/search", b"kept", b"doomed")
    apply_retention(service := open_service())
    files = service.files("search")
    assert (files.read(kept), list(files.find([kept, doomed])), files.ledger.stored_bytes()) == (b"kept", [kept], 4)
    assert names_in(folder) == [f"sha256/{kept[:2]}/{kept}"]


def test_a_queued_job_keeps_its_needs(database_url, tmp_path, open_service):
    write_at("0002", database_url, tmp_path / "files")
    with create_engine(database_url, poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("""UPDATE jobs SET needs = '[["backend", "acme"], ["kind of device", "cuda"]]'""")
    assert claim(open_service(), "acme").job.needs == Needs(backends=["acme"], device_kinds=["cuda"]).text


def test_jobs_without_a_digest_do_not_share_a_result(database_url, tmp_path, open_service):
    write_at("0002", database_url, tmp_path / "files")
    with create_engine(database_url, poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("UPDATE jobs SET request = NULL")
    assert claim(open_service(), build="build").job.id == "bbbbbbbbbbbbbbbb"


@EVERY_DATABASE
def test_processes_may_migrate_together(database_url, tmp_path):
    write_at("0002", database_url, tmp_path)
    script = (
        "import sys; from workers.records import Database; print(flush=True); input(); Database(sys.argv[1]).check()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script, database_url], bufsize=0, **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0] * 3


def test_a_database_from_a_later_release_is_refused(database, database_url):
    with database.transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InvalidSettings, match="newer Tensorkiln"):
        Database(database_url)


def test_deleting_a_job_leaves_none_of_its_rows(open_service):
    service = open_service(webhook_hosts=("hooks.invalid",))
    job = submit(service, labels={"team": "search"}, webhook="https://hooks.invalid/")
    finish(service, claim(service))

    def counts():
        tables = [table for table in Base.metadata.sorted_tables if table.name.startswith("job")]
        with service.database.transaction() as session:
            return [session.scalar(select(func.count()).select_from(table)) for table in tables]

    assert all(counts())
    service.jobs("tenant").delete(job.id)
    assert not any(counts())
