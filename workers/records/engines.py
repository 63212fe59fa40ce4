"""How the service connects to SQLite and to PostgreSQL.

Nothing here outlasts a transaction on a PostgreSQL server: no prepared statement, setting or lock. A pooler such as
pgbouncer may therefore give each transaction another server connection.
"""

import sqlite3
from typing import Any

from sqlalchemy import URL, BindParameter, Connection, Engine, create_engine, event, make_url
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from workers.errors import InvalidSettings

# A thread waits this long for its turn. In a burst of requests, many threads of its process may be ahead of it.
TURN_SECONDS = 60

# This release brought window functions, which are the newest SQL that the service uses.
_OLDEST_SQLITE = (3, 25)

# A server that has vanished would otherwise be waited for as long as TCP allows.
_POSTGRESQL_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "20000"}
_READ_ONLY_SQLSTATE = "25006"


def plain_engine(text: str) -> Engine:
    """An engine for migrations. It has no time limits, and SQLite's foreign keys are off."""
    url = make_url(text)
    options = {"pool_pre_ping": True, "pool_timeout": TURN_SECONDS, "hide_parameters": True}
    match url.get_backend_name():
        case "postgresql":
            return create_engine(_with_defaults(url), connect_args={"prepare_threshold": None}, **options)
        case "sqlite" if sqlite3.sqlite_version_info >= _OLDEST_SQLITE:
            return create_engine(url, connect_args={"timeout": 30}, **options)
        case "sqlite":
            raise InvalidSettings(
                f"This Python has SQLite {sqlite3.sqlite_version}, and the service needs "
                f"{'.'.join(map(str, _OLDEST_SQLITE))} or later. Use another Python, or set KILN_DATABASE_URL to a "
                "PostgreSQL database."
            )
    raise InvalidSettings("KILN_DATABASE_URL must begin with postgresql:// or sqlite://.")


def service_engine(text: str) -> Engine:
    engine = plain_engine(text)
    if engine.dialect.name == "sqlite":
        event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
    else:
        event.listen(engine, "begin", _limit_transaction)
    event.listen(engine, "handle_error", _reconnect_if_read_only)
    return engine


def _with_defaults(url: URL) -> URL:
    # Of several hosts, libpq would take the first that answers, even if that is a standby.
    has_several_hosts = "," in ",".join(url.normalized_query.get("host", ()))
    choice = {"target_session_attrs": "read-write"} if has_several_hosts else {}
    return url.set(query=_POSTGRESQL_DEFAULTS | choice | dict(url.query))


def _limit_transaction(connection: Connection) -> None:
    """Limits how long the transaction may be idle, and how long a statement may run.

    No transaction waits for anything but the database, so an idle one belongs to a frozen process. The server ends it,
    which frees its locks.
    """
    connection.exec_driver_sql(
        "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), "
        "set_config('statement_timeout', '30s', true)"
    )


def _reconnect_if_read_only(context: ExceptionContext) -> None:
    """After a failover, open connections still lead to the old primary, and only new ones reach its successor."""
    error = context.original_exception
    if isinstance(error, sqlite3.Error):
        context.is_disconnect |= getattr(error, "sqlite_errorname", "").startswith("SQLITE_READONLY")
    else:
        context.is_disconnect |= getattr(error, "sqlstate", None) == _READ_ONLY_SQLSTATE


@compiles(BindParameter, "sqlite")
def _spell_out_lists(parameter: BindParameter[Any], compiler: SQLCompiler, **options: Any) -> str:
    """SQLite before 3.32 takes 999 parameters, and a job may have 10,000 files. So IN gets quoted literals."""
    if parameter.expanding:
        options["literal_execute"] = True
    return str(compiler.visit_bindparam(parameter, **options))  # type: ignore[no-untyped-call]
