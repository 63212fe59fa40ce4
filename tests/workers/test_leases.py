"""A job ends exactly once, whatever its workers do, and goes to the right worker at the right turn."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from compiler.errors import InvalidModel
from tests.workers.orders import HOUR, claim, finish, leases_of, offer, submit
from workers.errors import JobEnded, WorkerLost
from workers.records import Role, leases
from workers.status import Status

LAPSED = timedelta(seconds=-1)


def test_jobs_are_claimed_oldest_first(service):
    ids = [submit(service).id for _ in range(3)]
    assert [claim(service).job.id for _ in ids] == ids
    assert claim(service) is None


def test_racing_workers_claim_each_job_once_and_equal_jobs_once_in_all(service):
    ids = [submit(service, tenant=f"t{number % 3}").id for number in range(20)]
    twins = [submit(service, b"same").id for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        claimed = [lease.job.id for lease in pool.map(claim, [service] * 40) if lease]
    assert sorted(claimed) == sorted([*ids, twins[0]])


def test_a_race_to_end_a_job_has_one_winner(service, jobs):
    def cancel(id):
        try:
            return bool(jobs.cancel(id))
        except JobEnded:
            return False

    with ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            id, lease = submit(service).id, claim(service)
            racers = [pool.submit(finish, service, lease), pool.submit(finish, service, lease), pool.submit(cancel, id)]
            assert sum(racer.result() for racer in racers) == 1
            assert sum(line.message in ("Succeeded.", "Cancelled.") for line in jobs.logs(id)) == 1


def test_a_live_lease_is_not_swept(service):
    job, lease = submit(service), claim(service)
    assert (leases_of(service).expire(), leases_of(service).held()) == ([], [(job.id, 1)])
    assert finish(service, lease) and not finish(service, lease, b"again")


def test_a_worker_that_lost_its_lease_can_change_nothing(service, jobs):
    job, frozen = submit(service), claim(service, term=LAPSED)
    assert [each.id for each in leases_of(service).expire()] == [job.id]
    successor = claim(service)

    tries = [frozen.renew(), frozen.report("stale", 0.5, [("INFO", "stale")]), frozen.release("stale", WorkerLost(""))]
    assert not any([*tries, finish(service, frozen, b"stale")])
    assert finish(service, successor, b"fresh")
    job = jobs.get(job.id)
    assert (job.status, job.attempts) == (Status.SUCCEEDED, 2)
    assert [service.files("tenant").read(it.sha256) for it in job.files_of(Role.ARTIFACT).values()] == [b"fresh"]
    assert not any("stale" in line.message for line in jobs.logs(job.id))


def test_a_job_that_loses_every_worker_fails(service, jobs):
    job = submit(service)
    while claim(service, term=LAPSED):
        leases_of(service).expire()
    job = jobs.get(job.id)
    assert (job.status, job.attempts, job.error["code"]) == (Status.FAILED, 2, "worker_lost")


@pytest.mark.parametrize("stop", ["cancel", "delete"])
def test_a_stopped_job_cannot_be_finished_or_claimed(service, jobs, stop):
    running, queued = submit(service), submit(service)
    lease = claim(service)
    for job in (running, queued):
        getattr(jobs, stop)(job.id)
    assert (lease.renew(), finish(service, lease), claim(service)) == (False, False, None)


def test_any_text_can_be_recorded(service, jobs):
    job = submit(service, spec={"backends": ["\0"]})
    lease = claim(service, "\0")
    lease.report("import", 0, [("INFO", "node '\0\ud800'")])
    assert jobs.logs(job.id)[-1].message == r"node '\0\ud800'"
    assert finish(service, lease, error=InvalidModel("node '\0\ud800'"))
    assert jobs.get(job.id).error["detail"] == "node '\0\ud800'"


def test_a_backlog_does_not_starve_another_tenant(service):
    for tenant in "aaaaaabbc":
        submit(service, tenant=tenant)
    order = ""
    while lease := claim(service):
        order += lease.job.tenant
        finish(service, lease)
    assert order == "abcabaaaa"


def test_a_free_worker_goes_to_the_tenant_with_the_fewest_running(service):
    for tenant in "aaabbb":
        submit(service, tenant=tenant)
    slow, quick = claim(service), claim(service)
    finish(service, quick)
    assert (slow.job.tenant, claim(service).job.tenant) == ("a", "b")


def test_a_job_waits_for_a_worker_with_its_backend_and_says_so(service, jobs):
    special, plain = submit(service, spec={"backends": ["acme", "native"]}), submit(service)
    assert jobs.obstacles([plain]) == {plain.id: "No worker is ready."}
    service.fleet.announce("plain", offer(), HOUR)
    assert jobs.obstacles([special, plain]) == {special.id: "No worker has the backend 'acme'.", plain.id: None}
    assert (claim(service).job.id, claim(service)) == (plain.id, None)
    assert claim(service, "acme").job.id == special.id


def test_the_wait_ends_only_if_no_worker_has_the_backend(service):
    job = submit(service, spec={"backends": ["acme"]})
    service.fleet.announce("busy", offer("acme"), HOUR)
    assert claim(service, wait=timedelta()) is None
    service.fleet.announce("busy", offer("acme"), timedelta())
    assert claim(service, wait=timedelta()).job.id == job.id


def test_a_task_for_a_job_that_the_worker_cannot_do_claims_nothing(service):
    job = submit(service, spec={"target": "aarch64", "measure": True})
    assert leases_of(service).claim(job.id, "worker", offer()) is None
    assert leases_of(service).claim(job.id, "worker", offer(cpu="graviton3")).job.id == job.id


def test_a_job_prefers_a_worker_that_can_run_it_but_only_for_a_while(service, monkeypatch):
    first, second, third = (submit(service, spec={"target": "aarch64"}) for _ in range(3))
    assert claim(service).job.id == first.id
    service.fleet.announce("arm", offer(cpu="graviton3"), HOUR)
    assert (claim(service), claim(service, cpu="graviton3").job.id) == (None, second.id)
    monkeypatch.setattr(leases, "PREFERENCE", timedelta())
    assert claim(service).job.id == third.id
