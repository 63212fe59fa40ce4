"""Opening the job database, and bringing its schema up to date."""

import fcntl
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, Engine, create_engine, event, func, select
from sqlalchemy.orm import Session, sessionmaker

from workers.errors import InvalidSettings
from workers.records.tables import Job

_MIGRATION_LOCK = int.from_bytes(b"kiln")


class Database:
    def __init__(self, url: str) -> None:
        _migrate(url)
        self.engine = create_engine(url, pool_pre_ping=True)
        if self.engine.dialect.name == "sqlite":
            event.listen(self.engine, "connect", _configure_sqlite)
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)

    def transaction(self) -> AbstractContextManager[Session]:
        """Commits at the end of the block. Rows that it loaded stay readable afterwards."""
        return self._sessions.begin()

    def check(self) -> None:
        """Raises unless the jobs can be read."""
        with self.transaction() as session:
            session.execute(select(Job.id).limit(1))


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA busy_timeout = 30000")


def _migrate(url: str) -> None:
    # An engine of its own leaves SQLite's foreign keys off. With them on, rebuilding `jobs` would empty its children.
    engine = create_engine(url)
    config = Config()
    config.set_main_option("script_location", "workers.records:migrations")
    try:
        with _exclusive_transaction(engine) as config.attributes["connection"]:
            command.upgrade(config, "head")
    except CommandError as error:
        raise InvalidSettings(f"The job database was written by a newer Tensorkiln. Upgrade it. ({error})") from None
    finally:
        engine.dispose()


@contextmanager
def _exclusive_transaction(engine: Engine) -> Iterator[Connection]:
    """Processes that start together migrate in turn, and a migration that fails changes nothing."""
    if engine.dialect.name != "sqlite":
        with engine.begin() as connection:
            connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            yield connection
        return
    # SQLite does not wait its turn to change the journal mode, hence the lock file.
    with Path(f"{engine.url.database}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with engine.begin() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # The driver opens no transaction for DDL.
            yield connection
