"""Gives each waiting job a task in the broker, and repairs a queue that has come to differ from the jobs' rows.

A queue falls short when the broker was down or flushed, or when a worker took a task and died before claiming the job.
It has too many when a job is cancelled, deleted or given an equal job's result. Either way it is filled afresh, in the
jobs' order. A repeated task does no harm, since only one claim can win.
"""

import logging
from datetime import datetime

from workers.errors import Unavailable
from workers.queue import Queue
from workers.records import Database, Job, Lane, backlog

log = logging.getLogger(__name__)

SWEEP_SECONDS = 1


class Dispatcher:
    def __init__(self, database: Database, queue: Queue) -> None:
        self._database, self._queue = database, queue
        self._used: set[Lane] = set()  # Their queues may hold tasks, even if no job waits in them any more.
        self._faults: dict[Lane, tuple[int, datetime | None]] = {}

    def send(self, job: Job) -> None:
        """Publishes the job's task. If the broker is down, the job is still safe in its row, where a sweep finds it."""
        self._used.add(lane := Lane.of(job))
        try:
            self._queue.publish(lane.queue, [job.id])
        except Unavailable as error:
            log.warning("The job must wait for the broker. %s", error.detail, extra={"job": job.id})

    def sweep(self) -> None:
        """Refills each queue whose length is wrong in the same way as at the last sweep. Any process may do this.

        A task on its way into a queue or out of it makes the length differ too, but only for a moment.
        """
        with self._database.transaction() as session:
            waiting = backlog.lanes_in_fair_order(session)
        self._used.update(waiting)
        lanes, earlier, self._faults = list(self._used), self._faults, {}
        for lane, length in zip(lanes, self._queue.lengths([lane.queue for lane in lanes])):
            jobs, since = (waiting[lane].jobs, waiting[lane].since) if lane in waiting else (0, None)
            if length == jobs == 0:
                self._used.discard(lane)
            elif earlier.get(lane) == (length - jobs, since):
                self._refill(lane, length)
            elif length != jobs:
                self._faults[lane] = length - jobs, since

    def _refill(self, lane: Lane, length: int) -> None:
        self._queue.purge(lane.queue)  # This comes first, so a job whose task it removes is among those read next.
        with self._database.transaction() as session:
            ids = backlog.jobs_in(session, lane)
        self._queue.publish(lane.queue, ids)
        log.info("The queue %s had %d tasks for %d jobs, and was filled again.", lane.queue, length, len(ids))
