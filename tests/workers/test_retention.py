"""How long jobs and their files are kept, and whose setting decides that."""

from datetime import timedelta

from sqlalchemy import select, update

from tests.workers.orders import claim, finish, submit
from workers import housekeeping
from workers.archive import names_in
from workers.housekeeping import apply_retention
from workers.records import tables

AT_ONCE = 1e-12


def ended(service, days_ago=0):
    job = submit(service)
    finish(service, claim(service))
    with service.database.transaction() as session:
        then = tables.now() - timedelta(days=days_ago)
        session.execute(update(tables.Job).where(tables.Job.id == job.id).values(finished_at=then))
    return job.id


def left(service):
    return [job.id for job in service.jobs("tenant").page(10)[0]]


def let_pass(service, seconds):
    with service.database.transaction() as session:
        for row in session.scalars(select(tables.Retention)):
            row.counts_until -= timedelta(seconds=seconds)


def test_by_default_a_job_is_kept_for_good(service):
    id = ended(service, days_ago=5000)
    apply_retention(service)
    assert left(service) == [id]


def test_retention_takes_only_jobs_that_have_ended_and_owe_nothing(open_service):
    service = open_service(retention_days=AT_ONCE, webhook_hosts=("hooks.invalid",))
    _, owing = submit(service), submit(service, webhook="https://hooks.invalid/")
    finish(service, claim(service)), finish(service, claim(service))
    running, queued = submit(service), submit(service)
    claim(service)
    apply_retention(service)
    assert left(service) == [queued.id, running.id, owing.id]


def test_the_longest_of_the_workers_settings_applies(open_service):
    year, week = open_service(retention_days=365), open_service(retention_days=7)
    _, recent = ended(year, days_ago=400), ended(year, days_ago=100)
    apply_retention(year)
    apply_retention(week)
    assert left(week) == [recent]

    apply_retention(open_service())
    ancient = ended(year, days_ago=400)
    apply_retention(year)
    assert left(year) == [ancient, recent]


def test_a_longer_setting_counts_until_the_others_have_run_for_ten_leases_without_it(service, open_service, caplog):
    housekeeping._warn_once.cache_clear()
    week, id = open_service(retention_days=7, lease_seconds=30), ended(service, days_ago=100)
    apply_retention(open_service(retention_days=123))
    let_pass(service, 86400)  # The whole service is down.
    for _ in range(12):
        apply_retention(week)
        let_pass(service, 20)
    assert left(service) == [id]
    assert "KILN_RETENTION_DAYS does not apply for now, because another worker has it at 123" in caplog.text
    for _ in range(5):
        apply_retention(week)
        let_pass(service, 20)
    assert left(service) == []


def test_files_outlive_their_job_by_the_longest_setting(open_service, tmp_path):
    careful, hasty = (open_service(retention_days=1, keep_files_seconds=seconds) for seconds in (86400, -1))
    apply_retention(careful)
    ended(hasty, days_ago=2)
    apply_retention(hasty)
    assert (left(hasty), len(names_in(tmp_path / "files"))) == ([], 2)


def test_no_process_shortens_the_time_that_another_has_given_a_file(service, open_service, tmp_path):
    hasty = open_service(keep_files_seconds=-1)
    for job in submit(service, b"model"), submit(hasty, b"model"):
        hasty.jobs("tenant").delete(job.id)
    apply_retention(hasty)
    assert len(names_in(tmp_path / "files")) == 1
