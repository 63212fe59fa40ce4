"""The database: its schema, and the wall between tenants."""

import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from workers.errors import InvalidSettings, NotFound
from workers.records import Database, JobFile, Jobs, Role
from workers.records.tables import Base


def test_the_migrations_build_the_tables(database):
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_processes_may_open_a_new_database_together(tmp_path):
    script = "import sys; from workers.records import Database; Database(sys.argv[1]).check()"
    processes = [subprocess.Popen([sys.executable, "-c", script, f"sqlite:///{tmp_path}/jobs.db"]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4


def test_a_database_from_a_later_release_is_refused(database):
    with database.transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InvalidSettings, match="newer Tensorkiln"):
        Database(str(database.engine.url))


@pytest.mark.parametrize("action", ["get", "status", "logs", "cancel", "delete"])
def test_a_tenant_cannot_reach_the_jobs_of_another(database, jobs, action):
    job = jobs.create({}, [], {"team": "search"})
    stranger = Jobs(database, "stranger")
    with pytest.raises(NotFound):
        getattr(stranger, action)(job.id)
    assert stranger.page(10, labels=["team"]) == ([], None)
    assert jobs.status(job.id) == "queued"


def test_deleting_a_job_leaves_no_row(database, jobs):
    model = JobFile(role=Role.MODEL, name="model.onnx", sha256="0" * 64, size=3 << 30)
    jobs.delete(jobs.create({}, [model], {"team": "search"}).id)
    with database.transaction() as session:
        assert {session.scalar(select(func.count()).select_from(table)) for table in Base.metadata.sorted_tables} == {0}
