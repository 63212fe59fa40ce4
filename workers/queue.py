"""The Celery queue. Its one message says "there is work" and names no job, so it may be lost or repeated."""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path

from celery import Celery
from kombu.transport.sqlalchemy import Transport as SqlTransport
from redis import SSLConnection
from sqlalchemy import NullPool, delete

from workers.errors import InvalidSettings

log = logging.getLogger(__name__)

_WAKE = "tensorkiln.wake"

# The default is a second. It is set on the class because a transport option would be handed on to `create_engine`,
# which refuses it.
SqlTransport.polling_interval = 0.1


class Queue:
    def __init__(self, url: str) -> None:
        self._celery = Celery("tensorkiln", set_as_current=False)
        self._celery.conf.update(
            broker_read_url=url,  # Unlike `broker_url`, these two do not yield to another program's CELERY_BROKER_URL.
            broker_write_url=url,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,  # Redis answers with errors while it is full, or a replica.
            task_default_queue="tensorkiln",
            task_acks_late=False,
            task_ignore_result=True,
            task_publish_retry=False,
            worker_enable_remote_control=False,
        )
        if url.startswith(("redis://", "rediss://")):
            # A busy worker leaves the message to an idle one.
            self._celery.conf.worker_disable_prefetch = True
            self._celery.conf.broker_transport_options = {"socket_connect_timeout": 2, "socket_timeout": 5}
            if url.startswith("rediss://"):
                self._verify_certificates()
        elif url.startswith("sqla+sqlite://"):
            # Celery acknowledges here only between two-second polls, so any limit would hold messages back.
            self._celery.conf.worker_prefetch_multiplier = 0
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

    def wake(self) -> None:
        """Wakes a worker. If the broker is down, the job is still safe in its row, where a sweep finds it."""
        try:
            with self._celery.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
                self._celery.send_task(_WAKE, connection=connection, ignore_result=True)
        except Exception as error:  # Each transport raises its own kinds.
            log.warning("The broker cannot be reached, so jobs start a little later: %s", error)

    def consume(self, on_wake: Callable[[], None], threads: int) -> int:
        """Calls `on_wake` for each message, until `SystemExit`. Then waits for those calls and gives an exit code."""
        self._celery.task(on_wake, name=_WAKE, shared=False)
        self._celery.set_default()  # The pool's threads look the task up in the default app.
        # Unlike `celery worker`, a bare controller leaves signals, logging and `sys.path` alone.
        controller = self._celery.WorkController(
            pool_cls="threads", concurrency=threads, without_heartbeat=True, without_mingle=True, without_gossip=True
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
        with self._celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            self._celery.amqp.queues["tensorkiln"](connection.default_channel).declare()
