"""When a result is reused, and when a request is."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from compiler.errors import InvalidModel
from tests.workers.orders import HOUR, claim, finish, offer, submit
from workers.errors import IdempotencyConflict, TooManyJobs
from workers.records import Outcome


@pytest.fixture
def first(service, jobs):
    service.fleet.announce("worker", offer(), HOUR)
    job = submit(service, b"model", spec={"dims": {"a": 1, "b": 2}})
    finish(service, claim(service))
    return jobs.get(job.id)


def test_the_same_request_gets_the_stored_result_at_once(service, jobs, first):
    again = submit(service, b"model", spec={"dims": {"b": 2, "a": 1}, "policy": "priority"}, labels={"other": "label"})
    assert (again.status, again.cached, again.attempts, first.cached) == ("succeeded", True, 0, False)
    jobs.delete(first.id)
    assert Outcome.of(jobs.get(again.id)) == Outcome.of(first)


def test_any_difference_is_compiled_afresh(service, first):
    same = {"model": b"model", "spec": {"dims": {"a": 1, "b": 2}}}
    changes = [
        {"model": b"other"},
        {"spec": {"dims": {"a": 1, "b": 3}}},
        {"data": [("w.bin", io.BytesIO(b"1"))]},
        {"data": [("w.bin", io.BytesIO(b"2"))]},
        {"data": [("v.bin", io.BytesIO(b"2"))]},
        {"samples": io.BytesIO(b"2")},
        {"tenant": "stranger"},
    ]
    for change in changes:
        job, lease = submit(service, **same | change), claim(service)
        assert job.id == lease.job.id, change
        finish(service, lease)


def test_only_the_build_that_made_a_result_reuses_it(service, jobs, first):
    service.fleet.announce("worker", offer(build="newer"), HOUR)
    job = submit(service, b"model", spec=first.spec)
    assert job.status == "queued"
    assert claim(service, build="build") is None and jobs.get(job.id).cached
    assert submit(service, b"model", spec=first.spec).id == claim(service, build="newer").job.id


@pytest.mark.parametrize("error", [None, InvalidModel("No.")])
def test_equal_jobs_in_flight_share_one_compile(service, jobs, error):
    leader, follower = submit(service, b"model"), submit(service, b"model")
    lease = claim(service)
    assert claim(service) is None and leader.id in jobs.obstacles([follower])[follower.id]
    finish(service, lease, error=error)
    assert jobs.get(follower.id).cached and Outcome.of(jobs.get(follower.id)) == Outcome.of(jobs.get(leader.id))
    submit(service, b"model")
    assert (claim(service) is None) == (error is None), "A later job gets a success, but not a failure."


def test_a_job_that_waits_for_a_cancelled_one_is_compiled(service, jobs):
    leader, follower = submit(service, b"model"), submit(service, b"model")
    claim(service)
    jobs.cancel(leader.id)
    assert claim(service).job.id == follower.id


def test_racing_requests_under_one_key_make_one_job(open_service):
    service = open_service(max_queued_jobs=1)
    with ThreadPoolExecutor(8) as pool:
        [id] = set(pool.map(lambda _: submit(service, b"model", key="key").id, range(16)))
    assert submit(service, b"model", key="key", tenant="stranger").id != id
    for change in {"model": b"other"}, {"labels": {"a": "b"}}, {"spec": {"name": "net"}}:
        with pytest.raises(IdempotencyConflict, match=id):
            submit(service, **{"model": b"model", "key": "key"} | change)


def test_racing_requests_do_not_pass_the_quota(open_service):
    service = open_service(max_queued_jobs=3)
    with ThreadPoolExecutor(8) as pool:
        errors = [type(it.exception()) for it in [pool.submit(submit, service) for _ in range(12)]]
    assert (errors.count(type(None)), errors.count(TooManyJobs)) == (3, 9)


def test_a_measurement_is_taken_again(service, first):
    for _ in range(2):
        job, lease = submit(service, b"model", spec={"measure": True}), claim(service)
        assert lease.job.id == job.id and finish(service, lease)


def test_an_emulated_result_is_not_reused_once_a_worker_has_the_hardware(service):
    service.fleet.announce("x86", offer(), HOUR)
    again = partial(submit, service, b"model", spec={"target": "aarch64"})
    again()
    finish(service, claim(service))
    assert again().cached
    service.fleet.announce("arm", offer(build="arm", cpu="graviton3"), HOUR)
    assert again().status == "queued"
