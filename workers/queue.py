"""Celery, which carries each job to a worker as a task that holds the job's id. A task may be lost or repeated."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from celery import Celery
from celery.loaders.base import BaseLoader
from kombu.transport.sqlalchemy import Transport as SqlTransport
from redis import SSLConnection
from sqlalchemy import NullPool, delete

from workers.consumer import Consumer, Events, Taker, queue_named
from workers.errors import InvalidSettings, Unavailable

_TASK = "tensorkiln.compile"


class _Loader(BaseLoader):  # type: ignore[misc]
    """Celery's own loader is imported with the current folder first on the path, and obeys CELERY_CONFIG_MODULE."""

    def read_configuration(self, env: str = "") -> None:
        return None


class Queue:
    """A worker goes on listening to an emptied queue for `memory_seconds`.

    While it is idle, it looks for new queues whenever `_patience` seconds have passed without a task."""

    def __init__(self, url: str) -> None:
        # The only fixup is Django's, which would import the settings of a project that has DJANGO_SETTINGS_MODULE set.
        self._celery = Celery("tensorkiln", set_as_current=False, loader=_Loader, fixups=[])
        self._celery.conf.update(
            broker_read_url=url,  # Unlike `broker_url`, these two do not yield to another program's CELERY_BROKER_URL.
            broker_write_url=url,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,  # Redis answers with errors while it is full, or a replica.
            task_default_queue="tensorkiln.any",
            task_acks_late=False,  # The broker would repeat a task that outlasts its timeout. The lease covers it.
            task_ignore_result=True,
            task_publish_retry=False,
            worker_enable_remote_control=False,
            worker_prefetch_multiplier=0,  # The consumer's loop limits what is fetched.
            worker_enable_prefetch_count_reduction=False,
        )
        # Events need a broker that can broadcast.
        self._has_events = url.startswith(("redis://", "rediss://"))
        if self._has_events:
            # One blocking read waits on any number of queues, so listening to more of them costs nothing.
            self.memory_seconds, self._patience = 3600.0, 0.5
            options = {"socket_connect_timeout": 2, "socket_timeout": 5, "queue_order_strategy": "priority"}
            self._celery.conf.update(
                broker_transport_options=options, task_send_sent_event=True, worker_send_task_events=True
            )
            if url.startswith("rediss://"):
                self._verify_certificates()
        elif url.startswith("sqla+sqlite://"):
            # Each queue would be polled with a write lock, so only those that have jobs are listened to.
            self.memory_seconds, self._patience = 0.0, 0.05
            # A closed channel keeps its session until it is collected, which would drain a pool.
            self._celery.conf.broker_transport_options = {"poolclass": NullPool}
        else:
            raise InvalidSettings("KILN_BROKER_URL must begin with redis://, rediss:// or sqla+sqlite://.")

    def _verify_certificates(self) -> None:
        """Makes Celery verify the broker's certificate. Without any TLS option, it would accept every certificate.

        Options in the URL's query replace the one given here. redis-py's defaults then apply, and they check both the
        chain and the host's name.
        """
        self._celery.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED}
        try:
            options = SSLConnection(**self._celery.connection_for_write().ssl)  # This does not connect.
            for file in filter(None, [options.ca_certs, options.certfile, options.keyfile]):
                Path(file).open("rb").close()
        except (KeyError, TypeError, ValueError, OSError) as error:
            raise InvalidSettings(
                f"KILN_BROKER_URL has an option that cannot be used: {error}. To name a private CA, end it with "
                "`?ssl_ca_certs=/path/to/ca.pem`."
            ) from None

    def publish(self, queue: str, ids: Sequence[str]) -> None:
        """Appends a task for each of the jobs. This and the next two raise `Unavailable` if the broker is down."""
        with self._connection() as connection:
            for id in ids:
                self._celery.send_task(_TASK, [id], queue=queue_named(queue), connection=connection, ignore_result=True)

    def lengths(self, queues: Sequence[str]) -> list[int]:
        if not queues:
            return []
        with self._connection() as connection:
            return [connection.default_channel.queue_declare(name).message_count for name in queues]

    def purge(self, queue: str) -> None:
        with self._connection() as connection:
            connection.default_channel.queue_purge(queue)

    def consume(self, taker: Taker, name: str, threads: int) -> int:
        """Runs tasks on a pool of `threads` until `SystemExit`. Then waits for those tasks, and gives an exit code."""

        def take(id: str) -> str:  # Celery takes a function, and no bound method.
            return taker.take(id)

        self._celery.task(take, name=_TASK, shared=False)
        self._celery.set_default()  # The pool's threads look the task up in the default app.
        self._celery.events.dispatcher_cls = Events
        # Unlike `celery worker`, a bare controller leaves signals, logging and `sys.path` alone.
        controller = self._celery.WorkController(
            hostname=f"tensorkiln@{name}",
            pool_cls="threads",
            concurrency=threads,
            consumer_cls=Consumer,
            use_eventloop=False,
            taker=taker,
            patience=self._patience,
            without_heartbeat=not self._has_events,
            without_mingle=True,
            without_gossip=True,
        )
        controller.start()
        return int(controller.exitcode or 0)

    def prune(self) -> None:
        """Deletes the consumed messages, which the SQLite transport only marks as such."""
        with self._celery.connection_for_write() as connection:
            if isinstance(connection.transport, SqlTransport):
                channel = connection.default_channel
                channel.session.execute(delete(channel.message_cls).where(~channel.message_cls.visible))
                channel.session.commit()

    def check(self) -> None:
        """Raises unless the broker answers."""
        self.lengths([self._celery.conf.task_default_queue])

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            with self._celery.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
                yield connection
        except Exception as error:  # Each transport raises its own kinds.
            raise Unavailable(f"The broker cannot be used: {error}") from error
