"""A queue has one task for each job that waits in it, whatever has happened to the broker or the jobs."""

import base64
import json
import sqlite3
from contextlib import closing

import pytest

from tests.workers.orders import claim, submit
from workers.records import Lane

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def tasks(tmp_path):
    """Gives the ids in the broker's tasks, in order."""

    def tasks():
        with closing(sqlite3.connect(tmp_path / "queue.db")) as broker:
            messages = broker.execute("SELECT payload FROM kombu_message WHERE visible ORDER BY id").fetchall()
        return [json.loads(base64.b64decode(json.loads(payload)["body"]))[0][0] for (payload,) in messages]

    return tasks


def test_lost_tasks_are_sent_again_in_the_jobs_order_by_any_process(service, open_service, tasks):
    first, second = submit(service), submit(service)
    assert tasks() == [first.id, second.id]
    service.queue.purge(Lane.of(first).queue)
    third, other = submit(service), open_service()
    other.dispatcher.sweep()
    assert tasks() == [third.id], "One look cannot tell a lost task from one that is on its way."
    for _ in range(3):
        other.dispatcher.sweep()
        assert tasks() == [first.id, second.id, third.id]


def test_the_tasks_of_jobs_that_no_longer_wait_go_away(service, jobs, tasks):
    running, cancelled, deleted, _ = (
        submit(service, b"same"),
        submit(service),
        submit(service),
        submit(service, b"same"),
    )
    kept, elsewhere = submit(service), submit(service, spec={"target": "riscv64", "measure": True})
    assert claim(service).job.id == running.id
    jobs.cancel(cancelled.id), jobs.delete(deleted.id), jobs.delete(elsewhere.id)
    service.dispatcher.sweep(), service.dispatcher.sweep()
    assert tasks() == [kept.id]


def test_a_job_that_waited_for_an_equal_one_gets_a_task_if_that_is_cancelled(service, jobs, tasks):
    leader, follower = submit(service, b"same"), submit(service, b"same")
    claim(service)
    service.queue.purge(Lane.of(leader).queue)
    jobs.cancel(leader.id)
    service.dispatcher.sweep(), service.dispatcher.sweep()
    assert tasks() == [follower.id]
