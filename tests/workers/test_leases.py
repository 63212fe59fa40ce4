"""A job ends exactly once, whatever its workers do."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from workers.records import JobFile, Leases, Role
from workers.status import Status


@pytest.fixture
def leases(database):
    return Leases(database, timedelta(hours=1), max_attempts=2)


@pytest.fixture
def lapsing(database):
    """Its leases have run out as soon as they are taken."""
    return Leases(database, timedelta(seconds=-1), max_attempts=2)


def finish(lease, name="libmodel.so"):
    return lease.finish(
        [JobFile(role=Role.ARTIFACT, name=name, sha256="0" * 64, size=1)], error=None, verification=None
    )


def test_jobs_are_claimed_oldest_first(jobs, leases):
    ids = [jobs.create({}, [], {}).id for _ in range(3)]
    assert [leases.claim("worker").job.id for _ in ids] == ids
    assert leases.claim("worker") is None


def test_racing_workers_claim_each_job_once(jobs, leases):
    ids = [jobs.create({}, [], {}).id for _ in range(30)]
    with ThreadPoolExecutor(8) as pool:
        claimed = [lease.job.id for lease in pool.map(leases.claim, ["worker"] * 60) if lease]
    assert sorted(claimed) == sorted(ids)


def test_a_live_lease_is_not_swept(jobs, leases):
    job = jobs.create({}, [], {})
    lease = leases.claim("worker")
    leases.expire()
    assert leases.held() == [(job.id, 1)]
    assert finish(lease) and not finish(lease, "again")


def test_a_worker_that_lost_its_lease_can_change_nothing(jobs, leases, lapsing):
    job = jobs.create({}, [], {})
    frozen = lapsing.claim("frozen")
    leases.expire()
    successor = leases.claim("successor")

    assert not any(
        [frozen.renew(), frozen.advance("stale", 0.5), frozen.log([("INFO", "stale")]), finish(frozen, "stale")]
    )
    assert finish(successor)
    job = jobs.get(job.id)
    assert (job.status, job.attempts, list(job.files_of(Role.ARTIFACT))) == (Status.SUCCEEDED, 2, ["libmodel.so"])
    assert "stale" not in [line.message for line in jobs.logs(job.id)]


def test_a_job_that_loses_every_worker_fails(jobs, lapsing):
    job = jobs.create({}, [], {})
    while lapsing.claim("doomed"):
        lapsing.expire()
    job = jobs.get(job.id)
    assert (job.status, job.attempts, job.error["code"]) == (Status.FAILED, 2, "worker_lost")


@pytest.mark.parametrize("stop", ["cancel", "delete"])
def test_a_stopped_job_cannot_be_finished_or_claimed(jobs, leases, stop):
    running, queued = jobs.create({}, [], {}), jobs.create({}, [], {})
    lease = leases.claim("worker")
    for job in (running, queued):
        getattr(jobs, stop)(job.id)
    assert (lease.renew(), finish(lease), leases.claim("worker")) == (False, False, None)


def test_any_text_can_be_logged(jobs, leases):
    job = jobs.create({}, [], {})
    leases.claim("worker").log([("INFO", "node '\0\ud800'")])
    assert jobs.logs(job.id)[-1].message == r"node '\0\ud800'"
