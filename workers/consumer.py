"""Celery's consumer, with a loop in which the worker says which queues it listens to, and in what order.

Celery's own loop takes from a fixed set of queues in turn, and fetches ahead of its pool. Here the queues come and go
with tenants and targets, the first that has a task must be served first, and a task stays in the broker until a thread
is free for it.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from celery import bootsteps
from celery.events import EventDispatcher
from celery.worker import consumer, state
from kombu.entity import Queue

_BUSY_SECONDS = 0.02


class Taker(Protocol):
    def accepts_another(self, received: int) -> bool:
        """Whether the worker takes a further task, when it holds so many."""

    def queues(self) -> Sequence[str]:
        """The queues to take the next task from. The first that has one is served."""

    def take(self, id: str) -> str:
        """Does the job with this id, on a thread of the pool, and says how that ended."""


def queue_named(name: str, channel: Any = None) -> Queue:
    """Redis and SQLite make a queue when it is first used. Declaring one would only leave a binding behind."""
    return Queue(name, channel=channel, no_declare=True)  # type: ignore[no-untyped-call]


class Events(EventDispatcher):  # type: ignore[misc]
    def send(self, *arguments: Any, retry: bool = False, **fields: Any) -> None:
        """A heartbeat would wait for a broker that is down, with a lock held that a stopping worker needs."""
        super().send(*arguments, **fields)


class Consumer(consumer.Consumer):  # type: ignore[misc]
    """The controller's options give it the `taker`, and the `patience` in seconds after which that is asked again."""

    def loop(self, *_: Any) -> None:
        taker, patience, tasks = (
            self.controller.options["taker"],
            self.controller.options["patience"],
            self.task_consumer,
        )
        tasks.on_message = self.create_task_handler()
        self.on_ready()
        while self.blueprint.state == bootsteps.RUN and self.connection:
            received = len(state.reserved_requests)
            if received >= self.pool.num_processes or not taker.accepts_another(received):
                time.sleep(_BUSY_SECONDS)
            elif names := taker.queues():
                tasks.cancel()  # Both transports try the queues in the order in which they were subscribed to.
                tasks.queues = [queue_named(name, tasks.channel) for name in names]
                tasks.consume()
                with suppress(TimeoutError):
                    self.connection.drain_events(timeout=patience)
            else:
                time.sleep(patience)
