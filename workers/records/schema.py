"""Brings the database's schema up to date."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, Engine, func, select

from workers.errors import InvalidSettings
from workers.records.engines import plain_engine

_MIGRATION_LOCK = int.from_bytes(b"kiln")


def migrate(url: str) -> None:
    # With SQLite's foreign keys on, rebuilding `jobs` would empty the tables that refer to it.
    engine = plain_engine(url)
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
