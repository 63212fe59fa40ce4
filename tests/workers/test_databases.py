"""The databases as operators have them: behind a pooler, after a failover, old, and busy."""

import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import event, make_url, text

from tests.app.harness import PATIENCE, ROOT, lacking, until
from tests.service.servers import Postgres
from tests.workers.orders import claim, finish, submit
from workers.errors import InvalidSettings
from workers.records import OUTAGES, Blob, Database


def on(*kinds):
    return pytest.mark.parametrize("database_url", kinds, indirect=True)


def administer(url, *statements):
    with psycopg.connect(url, dbname="postgres", autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


@on("pgbouncer")
def test_jobs_go_through_a_pooler_once_each(open_service):
    services = [open_service(), open_service()]

    def work(service):
        submit(service)
        while lease := claim(service):
            assert lease.renew() and finish(service, lease)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, services * 6))
    jobs, _ = services[0].jobs("tenant").page(50)
    assert [(job.status, job.attempts) for job in jobs] == [("succeeded", 1)] * 12


@on("pgbouncer")
def test_a_pooler_gives_the_time_limits_to_every_transaction_and_to_no_other_client(database, database_url):
    limits = "SELECT current_setting('statement_timeout'), current_setting('idle_in_transaction_session_timeout')"
    with database.transaction() as one, database.transaction() as other:
        assert [session.execute(text(limits)).one() for session in (one, other)] == [("30s", "10s")] * 2
    with psycopg.connect(database_url) as one, psycopg.connect(database_url) as other:
        assert [client.execute(limits).fetchone() for client in (one, other)] == [("0", "0")] * 2


@on("postgresql")
def test_a_read_only_primary_is_reported_and_left_for_its_successor(service, jobs, database_url):
    """The setting holds for a connection from its start to its end, as a server's role does in a failover."""
    name, job = make_url(database_url).database, submit(service)
    administer(database_url, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    service.database.engine.dispose()
    assert service.failing() == ["database"]
    with pytest.raises(OUTAGES):
        submit(service)
    assert jobs.get(job.id).status == "queued"

    administer(database_url, f"ALTER DATABASE {name} RESET default_transaction_read_only")
    with pytest.raises(OUTAGES):
        submit(service)
    assert (submit(service).status, service.failing()) == ("queued", [])


@on("postgresql")
def test_of_several_hosts_the_one_that_takes_writes_is_chosen(database_url):
    url = make_url(database_url)
    with Postgres() as standby:
        administer(
            standby.settings()["KILN_DATABASE_URL"],
            f"CREATE DATABASE {url.database}",
            f"ALTER DATABASE {url.database} SET default_transaction_read_only = on",
        )
        hosts = f"host=127.0.0.1:{standby.port}&host=127.0.0.1:{url.port}"
        database = Database(f"postgresql://{url.username}:{url.password}@/{url.database}?{hosts}")
        with database.transaction() as session:
            assert session.scalar(text("SELECT inet_server_port()")) == url.port
        database.engine.dispose()


def test_requests_that_wait_for_a_lock_leave_the_connections_to_the_others(service, jobs, open_service):
    job, requests = submit(service), 40  # That is how many threads the API has.
    arrived = threading.Semaphore(0)

    def request(_):
        arrived.release()
        return service.deliveries.secret("tenant")

    with ThreadPoolExecutor(requests) as pool:
        with open_service().database.locking("tenant"):
            answers = pool.map(request, range(requests))
            assert all(arrived.acquire(timeout=PATIENCE) for _ in range(requests))
            until(service.database.engine.pool.checkedout)
            assert jobs.get(job.id).status == "queued"
            assert service.database.engine.pool.checkedout() <= 3
        assert len(set(answers)) == 1


@on("sqlite")
def test_a_job_may_have_more_files_than_an_old_sqlite_takes_parameters(service):
    limit = sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER
    event.listen(service.database.engine, "checkout", lambda connection, *_: connection.setlimit(limit, 999))
    ledger, blobs = service.files("tenant").ledger, [Blob(f"{number:064x}", 1) for number in range(1000)]
    ledger.confirm(ledger.hold(blobs, None))
    with service.database.locking("tenant") as (session, _):
        ledger.name_in_job(session, blobs)
    assert len(ledger.renew([*(blob.sha256 for blob in blobs), "') OR ('1"])) == 1000


def test_the_records_work_on_sqlite_3_26(tmp_path):
    """That is the version of RHEL 8. It lacks functions that this Python would link to and the service never calls."""
    if not (libraries := ROOT / "build/old-sqlite/lib").exists():
        lacking("SQLite 3.26 in build/old-sqlite, as .ci/run installs it")
    script = (
        "import os, sys; flags = sys.getdlopenflags(); sys.setdlopenflags(os.RTLD_LAZY); import sqlite3; "
        "sys.setdlopenflags(flags); assert sqlite3.sqlite_version == '3.26.0'; import pytest; sys.exit(pytest.main())"
    )
    files = [f"tests/workers/test_{name}.py" for name in ("files", "leases", "listing", "records", "webhooks")]
    chosen = "sqlite and not together and not race and not racing and not pauses"
    done = subprocess.run(
        [sys.executable, "-c", script, *files, "-q", "--tb=line", "-k", chosen, f"--basetemp={tmp_path}/inner"],
        cwd=ROOT,
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_sqlite_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 24, 0))
    with pytest.raises(InvalidSettings, match=r"needs 3\.25 or later"):
        Database(f"sqlite:///{tmp_path}/jobs.db")
